"""Everything that a simulator needs, in a few arrays that Ray can share without copying."""

import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from operator import attrgetter
from typing import Any, Self

import numpy as np

from rllib_masked_trading.data.bars import symbol_intervals
from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.envs.source import Step, Windows, new_step
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.market import upgrades
from rllib_masked_trading.market.arrays import Book, MarketArrays, Universe, observation_size
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.records import read_only
from rllib_masked_trading.market.kernel.sessions import new_sessions
from rllib_masked_trading.market.kernel.terms import make_levels, make_terms
from rllib_masked_trading.market.rates import check_symbols, check_volume, futures_held, make_rates
from rllib_masked_trading.market.risk import past_returns
from rllib_masked_trading.market.rules.hooks import Closes, Hook
from rllib_masked_trading.market.rules.limits import MODULUS
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.sizing import typical_weight, with_bars_per_year
from rllib_masked_trading.market.tape import check_tape, find_delistings, make_tape
from rllib_masked_trading.market.universe import (
    check_book,
    make_universe,
    mark_membership,
    with_risk_model,
)

EPISODE_LENGTH = 256
NO_OUTLOOK, NO_VALUES = read_only(np.zeros(0, records.OUTLOOK)), read_only(np.zeros((0, 2, 0)))
_arrays_of = attrgetter(*MarketArrays._fields)


@dataclass(frozen=True)
class Market:
    tape: np.ndarray
    features: np.ndarray
    spans: np.ndarray
    levels: np.ndarray
    terms: np.ndarray
    window: int = 0
    episode_length: int = 0  # 0 runs each episode through a whole span
    horizon: int = 0  # of the forecaster's label; 0 for none
    reward_scale: float = 1
    mask_function: Hook | None = None
    reward_function: Hook | None = None
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # for those two functions
    universe: Universe | None = None  # of a book, whose one span is then of `universe.times`
    symbols: tuple[str, ...] = ()  # a book's names
    rates: np.ndarray = field(default_factory=records.no_rates)
    returns: np.ndarray = field(default_factory=records.no_returns)  # for a lone name's risk
    level_weight: float = 1.0  # that is typical of level 1
    # `guide.building.guided` adds these.
    outlook: np.ndarray = field(default_factory=lambda: NO_OUTLOOK)
    values: np.ndarray = field(default_factory=lambda: NO_VALUES)
    guide_scale: float = 1.0
    unused_inputs: tuple[int, ...] = ()

    @classmethod
    def build(
        cls,
        settings: MarketSettings,
        dataset: Dataset,
        split: str = "train",
        episode_length: int = EPISODE_LENGTH,
        horizon: int = 0,
    ) -> Self:
        bars, spans = dataset.bars, _spans(dataset, split)
        account = with_bars_per_year(settings, bars, dataset.spans["train"])
        rules, reward = settings.rules, settings.reward
        intervals = symbol_intervals(bars)
        tape = make_tape(bars, rules, intervals, account.traded_prices)
        check_tape(bars, tape, rules, intervals)
        check_volume(bars, account)
        check_symbols(bars, account, settings.data.symbols)
        tape["delisted"][find_delistings(bars, intervals, dataset.periods[split], account).row] = 1
        universe, periods = None, dataset.periods[split]
        if book := settings.book:
            check_book(bars, book, account.fixed_weights, in_turn=True)
            mark_membership(tape, bars)
            universe = make_universe(bars, periods, intervals, book, account)
            spans = _one_span(len(universe.times))
        penalty = reward.drawdown_penalty
        terms = make_terms(account, rules, dataset.volatility, penalty, len(spans))
        terms["risk_aversion"], returns = reward.risk_aversion, records.no_returns()
        if reward.risk_aversion and universe:
            universe = universe if universe.slots else with_risk_model(universe, bars, account)
        elif reward.risk_aversion:
            returns = past_returns(bars, account.volatility_bars)
        rates, weight = make_rates(bars, account, terms), 1.0
        if account.is_sized:
            rows = np.concatenate([np.arange(first, last) for first, last in periods])
            weight = typical_weight(rates["level_weight"][rows])
        return cls(
            tape=tape,
            features=dataset.features,
            spans=spans,
            levels=make_levels(account, rules),
            terms=terms,
            rates=rates,
            returns=returns,
            level_weight=weight,
            window=dataset.spec.window,
            episode_length=episode_length,
            horizon=horizon,
            reward_scale=reward.scale or 1 / (dataset.volatility * account.leverage * weight),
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
        universe: Universe | None,
        mask_function: Hook | None,
        columns: dict[str, np.ndarray],
        rates: np.ndarray,
    ) -> Self:
        """For deciding, not learning: one episode through the whole timeline, with no reward."""
        spans = _one_span(len(universe.times if universe else tape))
        arrays = tape, features, spans, levels, terms
        return cls(
            *arrays, mask_function=mask_function, columns=columns, rates=rates, universe=universe
        )

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # RLlib copies configs many times over, and nothing writes to a market

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"universe": self.universe and self.universe._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrades.restore_market(state))

    @property
    def guided(self) -> bool:
        return len(self.outlook) > 0

    @property
    def has_spare_levels(self) -> bool:
        return bool(self.levels["bit"][-1] == records.SPARE)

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
        return MarketArrays._make(_read_only(_arrays_of(self)))

    def book_arrays(self) -> Universe:
        assert self.universe
        return Universe._make(_read_only(self.universe))

    def arguments(self, books: Book) -> tuple:
        """As compiled loops take them: see `timeline.unpack`."""
        universe = _read_only(self.universe) if self.universe else ()
        return _read_only(_arrays_of(self)), universe, tuple(books)

    def windows(self) -> Windows | None:
        """None in a book, where a step need not move a name's window."""
        if self.universe:
            return None
        bars, width = self.features.shape
        checksum = zlib.crc32(np.ascontiguousarray(self.features).data)
        return Windows(self.window * width, width, bars, checksum)

    def new_books(self, count: int, seed: np.random.SeedSequence | None) -> Book:
        """With no `seed`, they can draw no random start or turn."""
        universe, names = self.universe, (count, self.names)
        session, groups = (universe.session, len(universe.caps)) if universe else (0, 1)
        own = np.zeros((*names, len(self.levels)), np.int64)
        own_terms = self.names if len(self.rates) else 1
        own_levels = self.names if self.has_spare_levels else 1
        return Book(
            episode=self.new_episodes(count, seed).reshape(count, 1),
            accounts=np.zeros(names, records.ACCOUNT),
            rows=np.zeros(names, np.int64),
            targets=np.zeros(names),
            fills=np.zeros(names, records.FILLS),
            sessions=new_sessions(self.names, session)[None].repeat(count, 0),
            bars=np.zeros(names, records.BAR),
            lasts=np.zeros(names, records.BAR),
            equity=np.zeros((count, 2)),
            own=own,
            blocked=own.copy() if universe else own,
            turns=np.zeros(names, np.int64),
            claims=np.zeros(names, records.CLAIM),
            tried=np.zeros(names, records.CLAIM),
            total=np.zeros((count, 1 + self.names), records.TOTAL),
            groups=np.zeros((count, groups, 2)),
            past=np.zeros((count, universe.slots if universe else 0, 2)),
            moments=np.zeros((count, self.features.shape[1], 2)),
            terms=self.terms[:1].repeat(count * own_terms).reshape(count, own_terms),
            levels=self.levels[None].repeat(count * own_levels, 0).reshape(count, own_levels, -1),
        )

    def closes(self, books: Book, chosen: np.ndarray) -> Closes:
        """Of the names that are `chosen [N, K]`."""
        held = futures_held(books.accounts, self.tape, self.terms, self.rates, books.rows)
        futures = np.broadcast_to(held.sum(1, keepdims=True), chosen.shape)[chosen]
        arrays = self.tape, self.columns, self.terms, self.rates
        return Closes(books.accounts[chosen], books.rows[chosen], *arrays, futures)

    def new_episodes(self, count: int, seed: np.random.SeedSequence | None) -> np.ndarray:
        episodes = np.zeros(count, records.EPISODE)
        if seed is not None:
            episodes["random"] = np.random.default_rng(seed).integers(1, MODULUS, count)
        return episodes

    def new_step(self, rows: int) -> Step:
        return new_step(rows, self.observation_size, len(self.levels), self.guided)


@lru_cache(16)
def _one_span(rows: int) -> np.ndarray:
    return read_only(np.array([(0, rows - 1, 0)], records.SPAN))


def _read_only(parts: tuple) -> tuple:
    return tuple(
        [read_only(x) if isinstance(x, np.ndarray) and x.flags.writeable else x for x in parts]
    )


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
