"""Books on the CPU: the compiled calls that training, the backtest and the server share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.envs.source import CompiledStep, Source, Step, Windows
from rllib_masked_trading.errors import IllegalActionError
from rllib_masked_trading.market.arrays import Book
from rllib_masked_trading.market.kernel.records import LEVEL
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.rules import hooks
from rllib_masked_trading.market.rules.blocking import MASK_FUNCTION, rule_names
from rllib_masked_trading.market.sim import joint_mask, saved_state, step, timeline
from rllib_masked_trading.market.sim.observation import observe_book
from rllib_masked_trading.market.sim.own_mask import write_own
from rllib_masked_trading.market.sim.timeline import book_at, unpack

SKIP = -1  # as the action of its first name: leave this book as it is


@compiled(allocates=False)
def first_illegal(actions: np.ndarray, mask: np.ndarray) -> int:
    for i in range(len(actions)):
        if actions[i] != SKIP and not mask[i, actions[i]]:
            return i
    return -1


@compiled(allocates=False)
def _advance(
    arguments: tuple, actions: np.ndarray, mask: np.ndarray, out: tuple, restarts: bool
) -> int:
    """Returns the first row whose action is illegal, if any, and then changes nothing."""
    illegal, (count, names) = first_illegal(actions, mask), unpack(arguments)[2].rows.shape
    for i in range(count * (illegal < 0)):
        if actions[i * names] != SKIP:
            step.advance(arguments, i, actions, Step(*out), restarts)
    return illegal


@compiled(allocates=False)
def _restart(arguments: tuple, chosen: np.ndarray, out: tuple) -> None:
    for i in range(len(chosen)):
        if chosen[i]:
            step.restart(arguments, i, Step(*out))


@compiled(allocates=False)
def _seat(arguments: tuple, chosen: np.ndarray, anew: bool) -> None:
    market, universe, books = unpack(arguments)
    for i in range(len(chosen)):
        if chosen[i]:
            book = book_at(books, i)
            if anew:
                timeline.draw_episode(book.episode[0], market.spans, market.episode_length)
                timeline.start(book, market, universe)
            else:
                timeline.resume(book, market, universe)
            write_own(book, market, universe)


@compiled(allocates=False)
def _move(arguments: tuple, chosen: np.ndarray) -> None:
    market, universe, books = unpack(arguments)
    for i in range(len(chosen)):
        if chosen[i]:
            book = book_at(books, i)
            timeline.move(book, market, universe)
            write_own(book, market, universe)


@compiled(allocates=False)
def _observe(arguments: tuple, chosen: np.ndarray, observation: np.ndarray) -> None:
    market, universe, books = unpack(arguments)
    for i in range(len(chosen)):
        if chosen[i]:
            observe_book(book_at(books, i), market, universe, observation, i * books.rows.shape[1])


@compiled(allocates=False)
def _choose(
    arguments: tuple, preference: np.ndarray, greedy: bool, actions: np.ndarray, as_drawn: bool
) -> None:
    market, universe, books = unpack(arguments)
    count, names = books.rows.shape
    for i in range(count):
        book, rows = book_at(books, i), slice(i * names, (i + 1) * names)
        joint_mask.choose(book, market, universe, preference[rows], greedy, actions[rows], as_drawn)


class Books(Source):
    """`count` books, each of a lone name if the market has no universe.

    Each array in or out has a row for each name of each book. A method that takes `chosen` leaves
    the other books as they are.
    """

    def __init__(
        self,
        market: Market,
        count: int,
        seed: np.random.SeedSequence | None = None,
        state: Book | None = None,
    ) -> None:
        self.market, self.names, self.joint = market, market.names, bool(market.universe)
        self.guided, self.unused_inputs = market.guided, market.unused_inputs
        self.state, self.all = state or market.new_books(count, seed), np.ones(count, bool)
        self.arguments = market.arguments(self.state)
        self._calls_python = bool(market.mask_function or market.reward_function)

    def reset(self, out: Step) -> None:
        self.restart(self.all, out)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        self.step(actions, mask, out, restarts=not self._calls_python)
        if self._calls_python:  # the user's functions see an end before its restart
            self.restart((out.terminated | out.truncated)[:: self.names].copy(), out)

    def step(
        self, actions: np.ndarray, mask: np.ndarray, out: Step, restarts: bool = False
    ) -> None:
        """Take `actions`, which were chosen under `mask`. An illegal one changes no book."""
        if (row := _advance(self.arguments, actions, mask, tuple(out), restarts)) >= 0:
            raise illegal_action(self.market, row, actions[row], self.blocked_by)
        if self._calls_python:
            stepped = actions[:: self.names] != SKIP
            self.apply_mask_function(stepped, out.mask)
            self._apply_reward_function(stepped, out.reward)

    def restart(self, chosen: np.ndarray, out: Step) -> None:
        """Start new episodes, moving what `out` showed of the old ones to its `final_*`."""
        _restart(self.arguments, chosen, tuple(out))
        self.apply_mask_function(chosen, out.mask)

    def choose(
        self,
        preference: np.ndarray,
        greedy: bool,
        actions: np.ndarray,
        mask: np.ndarray | None = None,
    ) -> None:
        """What blocked each name's actions at its turn is then in `state.blocked`. A learner gives
        a `mask`, and gets the actions as they were drawn: see `give_way`."""
        _choose(self.arguments, preference, greedy, actions, mask is not None)
        if mask is not None:
            mask[:] = self.state.blocked.reshape(mask.shape) == 0

    def compiled_step(self) -> CompiledStep | None:
        if self._calls_python:
            return None
        choose, locate = (step.choose, None) if self.joint else (None, step.locate)
        return CompiledStep(step.advance, choose, locate)

    def windows(self) -> Windows | None:
        return self.market.windows()

    def locate(self, rows: np.ndarray) -> None:
        rows[:] = self.state.rows[:, 0]

    def get_state(self) -> dict[str, Any]:
        return saved_state.store_books(self.state, self.joint)

    def set_state(self, state: dict[str, Any]) -> None:
        saved_state.restore_books(state, self.state)
        self.resume()

    def blocked_by(self, row: int, action: int) -> list[str]:
        """The names of the rules that block `action` in `row` now."""
        return rule_names(self.state.blocked[row // self.names, row % self.names, action])

    def standing(self) -> dict[str, np.ndarray]:
        """For the `info` of lone names' envs. Not copied."""
        return {"equity": self.state.equity[:, 1], "level": self.state.accounts["level"][:, 0]}

    # The parts of a step, for those who decide and need no reward.

    def start(self, chosen: np.ndarray) -> None:
        """New episodes, flat."""
        _seat(self.arguments, chosen, True)
        self.apply_mask_function(chosen)

    def resume(self) -> None:
        """Go on from the episodes, rows, accounts and targets that were written into `state`."""
        _seat(self.arguments, self.all, False)
        self.apply_mask_function(self.all)

    def move(self, chosen: np.ndarray) -> None:
        """To the next close, with the orders that the names have chosen."""
        _move(self.arguments, chosen)
        self.apply_mask_function(chosen)

    def observe(self, chosen: np.ndarray, observation: np.ndarray) -> None:
        _observe(self.arguments, chosen, observation)

    def apply_mask_function(self, chosen: np.ndarray, mask: np.ndarray | None = None) -> None:
        if (function := self.market.mask_function) and chosen.any():
            present, closes = self._present(chosen)
            levels = self.market.levels
            if self.market.has_spare_levels:  # it is asked about every number that any name has
                own = self.state.levels["value"][present]
                values, places = np.unique(own, return_inverse=True)
                levels = np.zeros(len(values), LEVEL)
                levels["value"] = values
            vetoes = hooks.vetoes(function, closes, levels)
            if self.market.has_spare_levels:
                vetoes = np.take_along_axis(vetoes, places.reshape(own.shape), 1)
            self.state.own[present] |= MASK_FUNCTION * vetoes
            if mask is not None:
                mask[present.ravel()] &= ~vetoes

    def _apply_reward_function(self, chosen: np.ndarray, reward: np.ndarray) -> None:
        if (function := self.market.reward_function) and chosen.any():
            present, closes = self._present(chosen)
            reward[present.ravel()] = hooks.reshaped(function, reward[present.ravel()], closes)

    def _present(self, chosen: np.ndarray) -> tuple[np.ndarray, hooks.Closes]:
        """Which names of these books have a bar now, and what the user's functions see of them."""
        present = chosen[:, None] & ~self.state.bars["absent"]
        return present, self.market.closes(self.state, present)


def illegal_action(
    market: Market, env: int, action: int, why: Callable[[int, int], list[str]]
) -> IllegalActionError:
    return IllegalActionError(
        f"action {action} (level {market.levels['value'][action]:g}) in env {env} is blocked by "
        f"{', '.join(why(env, action))}; choose among the actions that action_mask allows"
    )
