"""The latest bars of one name of a kept book, as the kernel's records and terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import MEMBERSHIP, Bars, iso_time
from rllib_masked_trading.data.jumps import Jump, find_jumps
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.clock import interval_of
from rllib_masked_trading.live.entries import CorporateAction
from rllib_masked_trading.market import rates
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.costs import set_rate, terms_at
from rllib_masked_trading.market.kernel.records import Bar, Terms
from rllib_masked_trading.market.kernel.terms import make_terms
from rllib_masked_trading.market.rules.blocking import UNIVERSE
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.settings.book import BookSettings
from rllib_masked_trading.market.tape import make_tape
from rllib_masked_trading.policy.request import inputs, names
from rllib_masked_trading.policy.request.bar_checks import CLOSE
from rllib_masked_trading.policy.request.bar_window import Window, WindowReader


class NextBar(NamedTuple):
    bar: Bar
    terms: Terms  # from the last close to this one
    group: str | None
    recent: list[Window]  # each of the latest bars, as many as impact and volatility need
    cash_in_lieu: float | None = None
    jump: Jump | None = None  # that looks like a split of which nothing was said


class Series:
    """Only `advance` changes it."""

    def __init__(
        self,
        about: Mapping[str, Any],
        settings: AccountSettings,
        book: BookSettings | None,
        symbol: str,
        bars: Sequence[Mapping[str, Any]],
    ) -> None:
        self.symbol = symbol or (str(bars[-1]["symbol"]) if "symbol" in bars[-1] else None)
        inputs.check_symbol(self.symbol, settings)
        self._about, self._book = about, book
        self.settings, self.rules = settings, RuleSettings.parse(about["rules"])
        self.interval = interval_of(about, self.symbol)
        self._table = make_terms(settings, self.rules, 1.0)
        own, limited = settings.of(self.symbol), bool(book and book.max_volatility)
        self._reader = WindowReader.of_account(
            settings,
            self.rules,
            about.get("futures_columns", {}),
            timezone=about["timezone"],
            needed=("close", "volume") if own.impact else ("close",),
            own=tuple(dict.fromkeys(settings.columns.values())),
            outside_range=about["outside_range"],
            calendar=about.get("calendar"),
        )
        self._sized_by = 1 + settings.volatility_bars * (own.is_sized or limited)
        # One more for the book's risk, while the last is still open.
        self._kept = max(self._sized_by + limited, 1 + settings.impact_bars * bool(own.impact))
        self._recent = [self._read(each) for each in bars[-self._kept :]]
        self.bar: Any = self._last_of(self._joined(self._recent[-1:]))  # its latest BAR record
        self.terms = self._at_rate()
        self._group = self._place(self.bar, bars[-1])
        known = about.get("symbols_with_volume", ())
        self._has_volume = bool(self.bar.volume or (self.symbol in known if self.symbol else known))

    @property
    def contract(self) -> str:
        """That of a future's latest bar."""
        return self._recent[-1].contract

    @property
    def history(self) -> Bars:
        return self._joined(self._recent)

    def check_sized(self) -> None:
        if len(self._recent) < self._sized_by:
            raise UserError(
                f"an order needs the volatility of the last {self._sized_by} bars, and "
                f"{self.symbol or 'this account'} has had {len(self._recent)}. Start it with them: "
                "as `earlier` in a LiveAccount, or as a list for each name in a LiveBook"
            )

    def read_next(self, bar: Mapping[str, Any], action: CorporateAction, is_held: bool) -> NextBar:
        recent, last = [*self._recent, self._read(bar)], self.bar
        pair = self._joined(recent[-2:])
        # A backtest knows from all its bars whether a volume of 0 can mean a suspension.
        volume = np.array([self._has_volume and pd.notna(bar.get("volume")), pair.volume[1]])
        record = self._last_of(replace(pair, volume=volume))
        if record.time <= last.time:
            raise UserError(
                f"the bar of {iso_time(record.time)} is not after that of "
                f"{iso_time(last.time)}; give each bar once, when it has closed"
            )
        terms = action.applied_to(self._terms_after(recent, len(recent) - 2), last.close)
        told = action.split is not None or action.dividend
        is_explained = told or self._about.get("real_jumps") or terms.future
        jumps = find_jumps(pair) if is_held and not is_explained else []
        if told and self._sized_by > 1:
            restated = (last.close - terms.dividend) / terms.split
            factor = restated / record.close * pair.close[1] / pair.close[0]
            recent[:-1] = [self._adjusted(each, factor) for each in recent[:-1]]
        group = self._place(record, bar)
        return NextBar(record, terms, group, recent[-self._kept :], action.cash_in_lieu, *jumps)

    def staying(self) -> NextBar:
        """A step of its book in which it reads no new bar."""
        terms = self._terms_after(self._recent, len(self._recent) - 1)
        return NextBar(self.bar.copy(), terms, self._group, self._recent)

    def advance(self, step: NextBar) -> None:
        self._group, self._recent = step.group, step.recent
        self.terms = self._at_rate()
        if not step.bar.absent:
            self.bar = step.bar
            self._has_volume |= bool(step.bar.volume)

    def _at_rate(self) -> Terms:
        terms = self._table[rates.own_terms(self.settings, [self.symbol])[0]].copy()
        set_rate(terms, self._recent[-1].fx_rate)
        return terms

    def _adjusted(self, bar: Window, factor: float) -> Window:
        """So that a split or a dividend that came after it is no return."""
        values = bar.values.copy()
        values[-1 if self.settings.traded_prices else slice(CLOSE + 1)] *= factor
        return bar._replace(values=values)

    def _place(self, record: Bar, bar: Mapping[str, Any]) -> str | None:
        """Note in the `record` of a `bar` whether it is out of the universe. Returns its group."""
        if not (self._book and self.symbol):
            return None
        member = names.is_member(self.symbol, [bar], MEMBERSHIP in self._about["columns"])
        record.leave |= UNIVERSE * (not member)
        return names.group_of(self.symbol, [bar], self._book)

    def _read(self, bar: Mapping[str, Any]) -> Window:
        funding = self.settings.funding_column or ""
        if funding in bar and pd.isna(bar[funding]) is True:
            bar = {**bar, funding: 0}
        return self._reader.read([bar], self.symbol, self.interval)

    def _joined(self, recent: list[Window]) -> Bars:
        return self._reader.join(recent, as_one=self.symbol or "")

    def _last_of(self, bars: Bars) -> Bar:
        intervals = np.array([self.interval])
        return make_tape(bars, self.rules, intervals, self.settings.traded_prices)[-1]

    def _terms_after(self, recent: list[Window], row: int) -> Terms:
        varying = rates.make_rates(self._joined(recent), self.settings, self._table)
        return terms_at(self._table, varying, row, np.empty(1, records.TERMS), 0)
