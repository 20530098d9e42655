"""Books for the Gymnasium envs, where a step is one name's turn and so has an exact mask."""

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.rules.blocking import rule_names
from rllib_masked_trading.market.sim import joint_mask
from rllib_masked_trading.market.sim.account_step import MarketArrays, Step
from rllib_masked_trading.market.sim.cpu import SKIP, check_actions
from rllib_masked_trading.market.sim.cpu_books import Books
from rllib_masked_trading.market.sim.timeline import Book, Universe, book_at, room_of


@compiled(allocates=False)
def _pass_turns(
    market: tuple,
    universe: tuple,
    books: tuple,
    chosen: np.ndarray,
    actions: np.ndarray,
    place: np.ndarray,
) -> None:
    """The name at each `place`, if any, takes its action. On to the next that has a bar."""
    arrays = MarketArrays(*market)
    for i in range(len(chosen)):
        if not chosen[i]:
            continue
        book = book_at(Book(*books), i)
        room, names = room_of(book, Universe(*universe)), len(book.turns)
        if place[i] >= 0:
            joint_mask.take(
                book, arrays, room, book.turns[place[i]], arrays.levels[actions[i]].value
            )
        place[i] += 1
        while place[i] < names and book.bars[book.turns[place[i]]].absent:
            place[i] += 1
        if place[i] < names:
            joint_mask.narrow(book, arrays, room, book.turns[place[i]])
        else:
            joint_mask.give_way(book, arrays, room, place, True)


class TurnSimulator:
    """Stands in for `CpuSimulator`. The bar passes with its last turn, which has the reward."""

    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.market, self._books = market, Books(market, count, seed)
        self.episodes = self._books.state.episode[:, 0]
        self._rows = market.new_step(count * market.names)
        self._place, self._envs = np.zeros(count, np.int64), np.arange(count)
        self._no_preference = np.zeros(self._rows.mask.shape)

    def step(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        check_actions(self.market, actions, mask, self.blocked_by)
        books, stepped = self._books, actions != SKIP
        _pass_turns(*books.arguments, stepped, actions, self._place)
        passed = self._place == books.names
        if passed.any():
            books.move(passed)
            books.write_outcomes(passed, self._rows)
            self._begin_turns(passed)
        for name in ("reward", "raw_reward", "terminated", "truncated"):
            whole = getattr(self._rows, name).reshape(len(passed), -1).sum(1)
            getattr(out, name)[stepped] = (whole * passed)[stepped]
        self._show(out)

    def restart(self, ended: np.ndarray, out: Step) -> None:
        out.final_observation[ended], out.final_mask[ended] = (
            out.observation[ended],
            out.mask[ended],
        )
        self._books.start(ended)
        self._begin_turns(ended)
        self._show(out)

    def blocked_by(self, env: int, action: int) -> list[str]:
        return rule_names(self._books.state.blocked[env, self._choosing()[env], action])

    def standing(self) -> dict[str, np.ndarray]:
        """For an env's `info`. `name` indexes `market.symbols`."""
        state, name = self._books.state, self._choosing()
        level = state.accounts["level"][self._envs, name]
        return {"equity": state.equity[:, 1].copy(), "level": level, "name": name}

    def _begin_turns(self, chosen: np.ndarray) -> None:
        books = self._books
        books.observe(chosen, self._rows.observation, self._rows.label)
        books.line_up(chosen, self._no_preference, False)
        self._place[chosen] = -1
        _pass_turns(*books.arguments, chosen, self._envs, self._place)

    def _choosing(self) -> np.ndarray:
        return self._books.state.turns[self._envs, self._place]

    def _show(self, out: Step) -> None:
        name = self._choosing()
        out.observation[:] = self._rows.observation[self._envs * self._books.names + name]
        out.mask[:] = self._books.state.blocked[self._envs, name] == 0
