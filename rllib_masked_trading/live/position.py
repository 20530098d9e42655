"""One name's live ledger, which an account of its own and a book both build on."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import Bars, iso_time
from rllib_masked_trading.data.jumps import Jump, find_jumps
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live import broker
from rllib_masked_trading.live.broker import CorporateAction, Fill
from rllib_masked_trading.live.last_bar import interval_of
from rllib_masked_trading.live.partial_fills import TOLERANCE, Owed, as_order, still_owed
from rllib_masked_trading.market import rates
from rllib_masked_trading.market.kernel import exits, ledger, records
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Terms
from rllib_masked_trading.market.rules.blocking import note_leaving
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.tape import make_tape
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request import inputs
from rllib_masked_trading.policy.request.bar_window import (
    Window,
    WindowReader,
    counts_traded_shares,
)
from rllib_masked_trading.policy.request.reconcile import reconcile


class Next(NamedTuple):
    bar: Bar
    terms: Terms  # from the last close to this one
    recent: list[Window]  # each of the latest bars, as many as impact is estimated from
    cash_in_lieu: float | None = None
    jump: Jump | None = None  # that looks like a split of which nothing was said


class Paper(NamedTuple):
    """What a backtest makes of a step."""

    target: float
    account: Account
    fills: Fills


def describe(policy: Policy | Mapping[str, Any], state: object, cash: object) -> Mapping[str, Any]:
    about = policy.describe() if isinstance(policy, Policy) else policy
    if "account" not in about:
        raise UserError("give a trading Policy, or the JSON of its server's GET /v1/policy")
    if state is not None and cash is not None:
        raise UserError("give `state` or `cash`, not both: a state has its own cash")
    return about


def read_tolerance(given: float | None, state: Mapping[str, Any] | None) -> float:
    broker.check_number("tolerance", given)
    if given is not None and not 0 <= given < 1:
        raise UserError(f"tolerance is a share of a level's quantity, from 0 to under 1: {given}")
    return float((state or {}).get("tolerance", TOLERANCE) if given is None else given)


class LiveName:
    """Its properties are for users. Its methods are the parts of their `update`."""

    def __init__(
        self,
        about: Mapping[str, Any],
        bar: Mapping[str, Any],
        cash: float | None = None,
        symbol: str | None = None,
        earlier: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        given = {} if cash is None else {"cash": cash}
        settings = AccountSettings.parse({**about["account"], **given})
        self._settings, self._positions = settings, settings.positions
        self._rules = RuleSettings.parse(about["rules"])
        self._levels = records.make_levels(settings, self._rules)
        symbol = symbol or (str(bar["symbol"]) if "symbol" in bar else None)
        inputs.check_symbol(symbol, settings)
        self._symbol, self._table = symbol, records.make_terms(settings, self._rules, 1.0)
        self._terms = self._table[rates.own_terms(settings, [symbol])[0]]
        self._interval = np.array([interval_of(about, symbol)])
        self._reader = WindowReader(
            timezone=about["timezone"],
            needed=("close", "volume") if self._terms.impact else ("close",),
            own=tuple(dict.fromkeys(settings.columns.values())),
            outside_range=about["outside_range"],
            costs=tuple(settings.columns.items()),
            traded=settings.traded_prices,
            per_share=counts_traded_shares(settings, self._rules),
        )
        self._kept = 1 + settings.impact_bars * bool(self._terms.impact)
        self._recent = [self._read(each) for each in [*earlier, bar][-self._kept :]]
        self.last: Any = self._record(self._joined(self._recent[-1:]))  # a BAR record
        known = about.get("symbols_with_volume", ())
        self._has_volume = bool(self.last.volume or (symbol in known if symbol else known))
        self._real_jumps = about.get("real_jumps", False)
        self.record: Any = np.zeros(1, records.ACCOUNT)[0]
        ledger.reset_account(self.record, settings.cash)
        self.unfilled = Owed()

    @property
    def state(self) -> dict[str, Any]:
        shown = rates.in_contracts(np.array([self.record]), self._terms.multiplier)[0]
        state, owed = {name: shown[name].item() for name in records.ACCOUNT_FIELDS}, self.unfilled
        state |= {"owed": owed.quantity, "owed_level": owed.level} if owed.quantity else {}
        return state | ({} if owed.tolerance == TOLERANCE else {"tolerance": owed.tolerance})

    @property
    def owed(self) -> float:
        """What an order that was filled in part still lacks: positive to buy, negative to sell."""
        return self.unfilled.quantity

    @property
    def equity(self) -> float:
        return float(ledger.equity_at(self.record, self.last.close))

    @property
    def stop_price(self) -> float | None:
        """Where the stop order belongs during the next bar."""
        price, kind = exits.stop_price(self.record, self._terms)
        return float(price) if self.record.quantity and kind != exits.NO_EXIT else None

    @property
    def target_price(self) -> float | None:
        """Where the take-profit order belongs during the next bar."""
        price = float(exits.target_price(self.record, self._terms))
        return price if self._rules.take_profit and price > 0 else None

    @property
    def exit_at_close(self) -> bool:
        """Whether `max_hold_bars` ends the present position at the next bar's close."""
        due = self.record.bars_in_position + 1 >= self._terms.max_hold_bars
        return bool(self.record.quantity and due)

    @property
    def exit_due(self) -> str | None:
        """The exit that `flat_during` or `must_exit` calls for, or that a halt, closed hours or T+1
        held up. Make it at the first chance."""
        return exits.EXITS[self.record.exit_due] or None

    def take_over(self, account: Any, owed: Owed) -> None:
        """A caller's ACCOUNT row, which counts contracts."""
        accounts = np.array([account], records.ACCOUNT)
        own = self._table[rates.own_terms(self._settings, [self._symbol])]
        rates.take_in_units(accounts, own, records.no_rates(), np.zeros(1, np.int64))
        self.record, self.unfilled = accounts[0], owed

    def catch_up(self, bar: Bar) -> None:
        """Raise what lags in that row at this close, as a decision does. Pool a book first."""
        accounts = np.array([self.record])
        reconcile(accounts, np.array([bar]), np.arange(2))
        self.record = accounts[0]

    def next(self, bar: Mapping[str, Any], action: CorporateAction) -> Next:
        recent = [*self._recent, self._read(bar)]
        pair = self._joined(recent[-2:])
        # A backtest knows from all its bars whether a volume of 0 can mean a suspension.
        volume = np.array([self._has_volume and pd.notna(bar.get("volume")), pair.volume[1]])
        record = self._record(replace(pair, volume=volume))
        if record.time <= self.last.time:
            raise UserError(
                f"the bar of {iso_time(record.time)} is not after that of "
                f"{iso_time(self.last.time)}; give each bar once, when it has closed"
            )
        terms = action.applied_to(self._terms_after(recent, len(recent) - 2), self.last.close)
        untold = self.record.quantity and action.split is None and not self._real_jumps
        jumps = find_jumps(pair) if untold and not action.dividend else []
        return Next(record, terms, recent[-self._kept :], action.cash_in_lieu, *jumps)

    def staying(self, record: Bar) -> Next:
        """A step of its book in which it has no new bar."""
        return Next(record, self._terms_after(self._recent, len(self._recent) - 1), self._recent)

    def ordering(self, last: Bar, target: float, terms: Terms) -> Account:
        """A copy of its account for a backtest's step, in which a hold orders what is owed."""
        level = self._levels[self._positions.index(target)]
        holds = target == self.record.level
        ordering = as_order(self.record, last, level, terms, self.unfilled) if holds else None
        return self.record.copy() if ordering is None else ordering

    def after(
        self, step: Next, last: Bar, fills: list[Fill], paper: Paper, longs: float, names: int
    ) -> tuple[Account, Owed]:
        """Its account after `fills`, not yet marked, and what they leave owed."""
        account, owed, bar, terms = self.record.copy(), self.unfilled, step.bar, step.terms
        if jump := step.jump:
            raise UserError(
                f"{jump.symbol or 'the price'} jumps {jump} at {iso_time(bar.time)}, which would "
                f"count as profit or loss; give `split` as {jump.ratio:g} if it is one, or as 1 if "
                "the price did move so"
            )
        ledger.open_bar(account, last, bar)
        ledger.accrue(account, last, bar, longs, names, terms, broker.no_fills())
        if terms.split != 1 or terms.dividend:
            broker.book_action(account, last, terms, step.cash_in_lieu)
        close, made = (last.close - terms.dividend) / terms.split, paper.fills
        landed = made.order_quantity or not (made.unfilled or paper.target == account.level)
        on_paper = self.record.quantity + made.split_quantity + made.order_quantity
        # The partial fills of one order are one trade.
        for key, parts in itertools.groupby(fills, lambda f: (f.target, f.stop, f.quantity > 0)):
            self.check_level(target := key[0])
            size = on_paper if landed and target and target == paper.target else math.nan
            owed = broker.book_order(account, list(parts), close, size, terms, owed)
        # An exit falls due when the exchange would have refused it to a backtest.
        if paper.account.quantity * account.quantity > 0:
            account.exit_due = account.exit_due or paper.account.exit_due
        if not bar.absent:
            ledger.count_close(account, bar)
            note_leaving(account, bar.leave)
        return account, owed

    def agreeing(self, quantity: float) -> tuple[Account, Owed]:
        """The same after taking the broker's quantity."""
        broker.check_number("quantity", math.nan if quantity is None else quantity)
        account, close = self.record.copy(), self.last.close
        owed = broker.book_difference(
            account,
            float(quantity),
            close,
            self._positions,
            self._rules,
            self._terms,
            self.unfilled,
        )
        return account, owed

    def move_to(self, step: Next, account: Account, owed: Owed) -> None:
        self._recent, self.last = step.recent, self.last if step.bar.absent else step.bar
        self._has_volume |= bool(self.last.volume)
        self.settle(account, owed)

    def settle(self, account: Account, owed: Owed) -> None:
        """Take an account that is marked at its last close."""
        terms = self.staying(self.last).terms if owed.quantity else self._terms
        self.record, self.unfilled = account, still_owed(account, self.last.close, terms, owed)

    def as_fills(self, made: Fills, target: float, bar: Bar) -> list[Fill]:
        """What a broker would report of them."""
        fills, level = [], float(self.record.level)
        stands = not (made.unfilled or bar.absent) and self.equity > 0
        if made.order_quantity or (stands and target not in (level, 0)):  # or the lots already fit
            quantity, price = float(made.order_quantity), float(made.order_price or bar.open)
            fills.append(
                Fill(quantity, price, level if made.unfilled else target, float(made.order_fee))
            )
        if made.exit not in (exits.NO_EXIT, exits.CASH_IN_LIEU):
            quantity, price, fee = map(float, (made.exit_quantity, made.exit_price, made.exit_fee))
            fills.append(Fill(quantity, price, 0.0, fee, bool(made.exit <= exits.TRAILING_STOP)))
        return [replace(f, quantity=f.quantity / float(self._terms.multiplier)) for f in fills]

    def check_level(self, target: float) -> None:
        if target not in self._positions:
            raise UserError(f"target {target!r} is not among the positions {list(self._positions)}")

    def _read(self, bar: Mapping[str, Any]) -> Window:
        funding = self._settings.funding_column or ""
        blank = funding in bar and pd.isna(bar[funding]) is True
        return self._reader.read([{**bar, funding: 0} if blank else bar])

    def _joined(self, recent: list[Window]) -> Bars:
        whole = np.array([0, len(recent)])
        return replace(self._reader.join(recent), symbols=(self._symbol or "",), offsets=whole)

    def _record(self, bars: Bars) -> Bar:
        """Of the last of them."""
        return make_tape(bars, self._rules, self._interval, self._settings.traded_prices)[-1]

    def _terms_after(self, recent: list[Window], row: int) -> Terms:
        varying = rates.make_rates(self._joined(recent), self._settings, self._table)
        return terms_at(self._table, varying, row, np.empty(1, records.TERMS), 0)
