"""Everything that a simulator needs, in a few arrays that Ray can share without copying."""

from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Self

import numpy as np

from rllib_masked_trading.data.bars import symbol_intervals
from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.sessions import new_sessions
from rllib_masked_trading.market.rates import check_symbols, check_volume, make_rates
from rllib_masked_trading.market.rules.hooks import Closes, Hook
from rllib_masked_trading.market.rules.limits import MODULUS
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.sim import saved_state
from rllib_masked_trading.market.sim.account_step import MarketArrays, State, Step
from rllib_masked_trading.market.sim.book_observation import book_features
from rllib_masked_trading.market.sim.observation import account_features
from rllib_masked_trading.market.sim.timeline import Book, Universe
from rllib_masked_trading.market.tape import check_tape, find_delistings, make_tape
from rllib_masked_trading.market.universe import check_book, make_universe, mark_membership

EPISODE_LENGTH = 256


@dataclass(frozen=True)
class Market:
    tape: np.ndarray
    features: np.ndarray
    spans: np.ndarray
    levels: np.ndarray
    terms: np.ndarray
    window: int
    episode_length: int  # 0 runs each episode through a whole span
    horizon: int  # of the forecaster's label; 0 for none
    reward_scale: float
    mask_function: Hook | None
    reward_function: Hook | None
    columns: dict[str, np.ndarray]  # for those two functions
    universe: Universe | None = None  # of a book, whose one span is then of `universe.times`
    symbols: tuple[str, ...] = ()  # a book's names
    rates: np.ndarray = field(default_factory=records.no_rates)

    @classmethod
    def build(
        cls,
        settings: MarketSettings,
        dataset: Dataset,
        split: str = "train",
        episode_length: int = EPISODE_LENGTH,
        horizon: int = 0,
    ) -> Self:
        account, rules, reward = settings.account, settings.rules, settings.reward
        bars, spans = dataset.bars, _spans(dataset, split)
        intervals = symbol_intervals(bars)
        tape = make_tape(bars, rules, intervals, account.traded_prices)
        check_tape(tape, rules, intervals)
        check_volume(bars, account)
        check_symbols(bars, account, settings.data.symbols)
        tape["delisted"][find_delistings(bars, intervals, dataset.periods[split], account).row] = 1
        universe, periods = None, dataset.periods[split]
        if book := settings.book:
            check_book(bars, book, account.positions, in_turn=True)
            mark_membership(tape, bars)
            universe = make_universe(bars, periods, intervals, book, account)
            spans = whole_timeline(universe)
        penalty = reward.drawdown_penalty
        terms = records.make_terms(account, rules, dataset.volatility, penalty, len(spans))
        return cls(
            tape=tape,
            features=dataset.features,
            spans=spans,
            levels=records.make_levels(account, rules),
            terms=terms,
            rates=make_rates(bars, account, terms),
            window=dataset.spec.window,
            episode_length=episode_length,
            horizon=horizon,
            reward_scale=reward.scale or 1 / (dataset.volatility * account.leverage),
            mask_function=_imported(rules.mask_function, "rules.mask_function"),
            reward_function=_imported(reward.function, "reward.function"),
            columns=bars.columns if rules.mask_function or reward.function else {},
            universe=universe,
            symbols=tuple(compress(bars.symbols, periods[:, 0] >= 0)) if book else (),
        )

    @classmethod
    def of_book(
        cls,
        tape: np.ndarray,
        features: np.ndarray,
        levels: np.ndarray,
        terms: np.ndarray,
        universe: Universe,
        mask_function: Hook | None,
        columns: dict[str, np.ndarray],
        rates: np.ndarray | None = None,
    ) -> Self:
        """For deciding, not learning: one episode through the whole timeline, with no reward."""
        return cls(
            *(tape, features, whole_timeline(universe), levels, terms),
            window=0,
            episode_length=0,
            horizon=0,
            reward_scale=1,
            mask_function=mask_function,
            reward_function=None,
            columns=columns,
            rates=records.no_rates() if rates is None else rates,
            universe=universe,
        )

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # RLlib copies configs many times over, and nothing writes to a market

    def __setstate__(self, state: dict[str, Any]) -> None:
        tape, terms = (
            saved_state.upgrade_tape(state["tape"]),
            saved_state.upgrade_terms(state["terms"]),
        )
        rates = saved_state.upgrade_rates(state.get("rates", records.no_rates()), terms)
        self.__dict__.update(state, tape=tape, terms=terms, rates=rates)

    @property
    def observation_size(self) -> int:
        return observation_size(
            self.window, self.features.shape[1], self.terms, bool(self.universe)
        )

    @property
    def names(self) -> int:
        """Of a book. An account of its own has one."""
        return len(self.universe.names) if self.universe else 1

    def arrays(self) -> MarketArrays:
        return MarketArrays(
            tape=records.read_only(self.tape),
            features=records.read_only(self.features),
            spans=records.read_only(self.spans),
            levels=records.read_only(self.levels),
            terms=records.read_only(self.terms),
            rates=records.read_only(self.rates),
            episode_length=self.episode_length,
            horizon=self.horizon,
        )

    def book_arrays(self) -> Universe:
        assert self.universe
        parts = self.universe
        return Universe._make(p if isinstance(p, int) else records.read_only(p) for p in parts)

    def new_books(self, count: int, seed: np.random.SeedSequence) -> Book:
        assert self.universe
        names, actions = (count, self.names), (count, self.names, len(self.levels))
        return Book(
            episode=self.new_episodes(count, seed).reshape(count, 1),
            accounts=np.zeros(names, records.ACCOUNT),
            rows=np.zeros(names, np.int64),
            targets=np.zeros(names),
            fills=np.zeros(names, records.FILLS),
            sessions=np.tile(new_sessions(self.names, self.universe.session), (count, 1)),
            bars=np.zeros(names, records.BAR),
            lasts=np.zeros(names, records.BAR),
            equity=np.zeros((count, 2)),
            own=np.zeros(actions, np.int64),
            blocked=np.zeros(actions, np.int64),
            turns=np.zeros(names, np.int64),
            claims=np.zeros(names, records.CLAIM),
            total=np.zeros((count, 1), records.TOTAL),
            groups=np.zeros((count, len(self.universe.caps), 2)),
            moments=np.zeros((count, self.features.shape[1], 2)),
            terms=np.tile(self.terms[:1], names if len(self.rates) else (count, 1)),
        )

    def new_state(self, count: int, seed: np.random.SeedSequence) -> State:
        return State(
            accounts=np.zeros(count, records.ACCOUNT),
            episodes=self.new_episodes(count, seed),
            fills=np.zeros(count, records.FILLS),
            terms=np.zeros(count if len(self.rates) else 1, records.TERMS),
        )

    def closes(self, accounts: np.ndarray, rows: np.ndarray) -> Closes:
        return Closes(accounts, rows, self.tape, self.columns, self.terms, self.rates)

    def new_episodes(self, count: int, seed: np.random.SeedSequence) -> np.ndarray:
        episodes = np.zeros(count, records.EPISODE)
        episodes["random"] = np.random.default_rng(seed).integers(1, MODULUS, count)
        return episodes

    def new_step(self, count: int) -> Step:
        """Arrays for a step, with rewards in full precision."""
        observations, masks = (count, self.observation_size), (count, len(self.levels))
        return Step(
            observation=np.zeros(observations, np.float32),
            mask=np.zeros(masks, bool),
            label=np.zeros(count, np.float32),
            reward=np.zeros(count),
            raw_reward=np.zeros(count),
            terminated=np.zeros(count, bool),
            truncated=np.zeros(count, bool),
            final_observation=np.zeros(observations, np.float32),
            final_mask=np.zeros(masks, bool),
        )


def observation_size(window: int, width: int, terms: np.ndarray, in_book: bool) -> int:
    return window * width + account_features(terms[0]) + (book_features(width) if in_book else 0)


def whole_timeline(universe: Universe) -> np.ndarray:
    return np.array([(0, len(universe.times) - 1, 0)], records.SPAN)


def _imported(path: str | None, setting: str) -> Hook | None:
    return import_function(path, setting) if path else None


def _spans(dataset: Dataset, split: str) -> np.ndarray:
    if split not in dataset.periods:
        raise UserError(f"split must be one of {', '.join(dataset.periods)}, not {split!r}")
    rows = dataset.periods[split]
    rows = rows[rows[:, 0] >= 0]
    if not len(rows):
        raise UserError(f"the {split} period has no bars to trade; change data.split")
    spans = np.zeros(len(rows), records.SPAN)
    spans["first"], spans["last"] = rows.T
    starts = spans["last"] - spans["first"]
    spans["before"] = np.cumsum(starts) - starts
    return spans
