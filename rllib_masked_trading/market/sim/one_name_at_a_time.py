"""Books for the Gymnasium envs, where a step is one name's turn and so has an exact mask."""

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.envs.source import Step
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim import joint_mask
from rllib_masked_trading.market.sim.cpu import SKIP, Books, first_illegal, illegal_action
from rllib_masked_trading.market.sim.giving_way import give_way
from rllib_masked_trading.market.sim.plan import narrow, take
from rllib_masked_trading.market.sim.timeline import book_at, room_of, unpack


@compiled(allocates=False)
def _pass_turns(
    arguments: tuple, chosen: np.ndarray, actions: np.ndarray, place: np.ndarray
) -> None:
    """The name at each `place` takes its action; at -1 they line up. On to the next with a bar."""
    market, universe, books = unpack(arguments)
    for i in range(len(chosen)):
        if not chosen[i]:
            continue
        book = book_at(books, i)
        room, names = room_of(book, universe), len(book.turns)
        if place[i] < 0:
            joint_mask.rank_at_random(book)
            joint_mask.line_up(book, market, room)
        else:
            take(book, room, book.turns[place[i]], market.levels[actions[i]].value)
        place[i] += 1
        while place[i] < names and book.bars[book.turns[place[i]]].absent:
            place[i] += 1
        if place[i] < names:
            narrow(book, market, room, book.turns[place[i]])
        else:
            give_way(book, market, room, place, True)


class Turns:
    """Used like lone names' `Books`. The bar passes with its last turn, which has the reward."""

    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.market, self._books = market, Books(market, count, seed)
        self.state = self._books.state
        self._rows = market.new_step(count * market.names)
        self._place, self._envs = np.zeros(count, np.int64), np.arange(count)
        self._no_mask = np.ones_like(self._rows.mask)

    def step(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        if (env := first_illegal(actions, mask)) >= 0:
            raise illegal_action(self.market, env, actions[env], self.blocked_by)
        books, stepped = self._books, actions != SKIP
        _pass_turns(books.arguments, stepped, actions, self._place)
        passed = self._place == books.names
        if passed.any():
            books.step(np.where(passed, 0, SKIP).repeat(books.names), self._no_mask, self._rows)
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
        self._books.restart(ended, self._rows)
        self._begin_turns(ended)
        self._show(out)

    def blocked_by(self, env: int, action: int) -> list[str]:
        return self._books.blocked_by(env * self._books.names + self._choosing()[env], action)

    def standing(self) -> dict[str, np.ndarray]:
        """For an env's `info`. `name` indexes `market.symbols`."""
        state, name = self.state, self._choosing()
        level = state.accounts["level"][self._envs, name]
        return {"equity": state.equity[:, 1], "level": level, "name": name}

    def _begin_turns(self, chosen: np.ndarray) -> None:
        self._place[chosen] = -1
        _pass_turns(self._books.arguments, chosen, self._envs, self._place)

    def _choosing(self) -> np.ndarray:
        return self.state.turns[self._envs, self._place]

    def _show(self, out: Step) -> None:
        name = self._choosing()
        out.observation[:] = self._rows.observation[self._envs * self._books.names + name]
        out.mask[:] = self.state.blocked[self._envs, name] == 0
