"""A book's step, shared out among threads as on a GPU, has no race and gives the CPU's results."""

import numpy as np
import pytest

from rllib_masked_trading.compiled import teams
from rllib_masked_trading.envs.source import Step
from rllib_masked_trading.market.arrays import Book
from rllib_masked_trading.market.sim import step
from rllib_masked_trading.market.sim.cpu import Books
from tests.gpu.books import BOOKS, futures, neutral, shares
from tests.gpu.races import Team


def play(market, threads, steps, seed=0):
    """Yields the book after each step."""
    team, rng = Team(threads), np.random.default_rng(seed)
    cpu = Books(market, 1, np.random.SeedSequence(seed))
    cpu.reset(expected := market.new_step(market.names))
    actions, names = np.zeros(market.names, int), Book._fields + Step._fields
    wishes = rng.random(expected.mask.shape)
    for _ in range(steps):
        rng.shuffle(wishes[rng.integers(market.names)])  # the others hold, and so meet their exits
        cpu.choose(wishes, False, actions, expected.mask)
        arrays = [array.copy() for array in (*cpu.state, *expected)]
        watched, split = list(map(team.watch, names, arrays)), len(Book._fields)
        team.run(
            step.advance, market.arguments(watched[:split]), 0, actions, Step(*watched[split:])
        )
        cpu.advance(actions, expected.mask, expected)
        for name, got, wanted in zip(names, arrays, (*cpu.state, *expected), strict=True):
            if got.tobytes() != wanted.tobytes():
                got, wanted = (np.array(array.tolist(), float) for array in (got, wanted))
                rounding = 1e-6 if name in Step._fields else 1e-11  # some are float32
                np.testing.assert_allclose(got, wanted, rounding, 1e-7, err_msg=name)
        yield cpu.state


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["books under limits", "books of futures", "books in distress"])
def test_a_team_steps_a_book_with_no_race_and_as_the_cpu_does(kind):
    assert sum(book.fills["order_quantity"].any() for book in play(BOOKS[kind](), 2, 25)) > 5


@pytest.mark.slow
@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("make", [shares, futures, neutral, BOOKS["books with no limits"]])
def test_a_team_takes_turns_with_no_race_and_as_one_thread_does(make, threads):
    market, rng = make(), np.random.default_rng(0)
    team, cpu = Team(min(threads, market.names)), Books(market, 1, np.random.SeedSequence(0))
    cpu.reset(out := market.new_step(market.names))
    actions, narrowed = np.zeros(market.names, int), 0
    for t in range(30):
        wishes, greedy = rng.random(out.mask.shape), t % 2 == 0
        arrays = [array.copy() for array in (*cpu.state, actions, out.mask)]
        *watched, chosen, mask = map(team.watch, (*Book._fields, "actions", "mask"), arrays)
        team.run(step.choose, market.arguments(watched), 0, wishes, greedy, chosen, mask)
        cpu.choose(wishes, greedy, actions, out.mask)
        assert (chosen.array == actions).all() and (mask.array == out.mask).all()
        for name in ("episode", "targets", "turns", "blocked"):
            assert (arrays[Book._fields.index(name)] == getattr(cpu.state, name)).all(), name
        narrowed += (cpu.state.blocked != cpu.state.own).any()
        cpu.advance(actions, out.mask, out)
    assert (narrowed > 5) == market.universe.limits["has_limits"][0]


def test_the_watch_sees_a_race_and_a_barrier_that_one_thread_skips():
    def races(cells):
        for k in teams.mine(2):
            cells[k] = cells[1 - k]

    def skips():
        if teams.leads(2):
            teams.wait(2)

    team = Team(2)
    with pytest.raises(AssertionError, match="race"):
        team.run(races, team.watch("cells", np.zeros(2)))
    with pytest.raises(AssertionError, match="different lines"):
        Team(2).run(skips)
