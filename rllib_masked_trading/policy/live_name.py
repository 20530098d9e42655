"""One name's live ledger, which an account of its own and a book both build on."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market import exits, ledger, rates, records
from rllib_masked_trading.market.costs import terms_at
from rllib_masked_trading.market.records import Account, Bar, Fills, Terms
from rllib_masked_trading.market.rules import note_leaving
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.tape import make_tape
from rllib_masked_trading.policy import inputs
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.window import Window, WindowReader


@dataclass(frozen=True)
class Fill:
    """One execution, as a broker reports it."""

    quantity: float
    """Positive for a purchase, negative for a sale."""
    price: float
    target: float
    """The level that the order was for: the decision's `target`, or 0 for any exit."""
    fee: float = 0.0
    stop: bool = False
    """Whether a stop-loss or trailing stop sent the order, which starts the cooldown."""

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, (self.quantity, self.price, self.fee))) or self.price <= 0:
            raise UserError(f"{self} needs finite numbers and a positive price")


class Next(NamedTuple):
    bar: Bar
    terms: Terms  # from the last close to this one
    recent: list[Window]  # each of the latest bars, as many as impact is estimated from


def describe(policy: Policy | Mapping[str, Any], state: object, cash: object) -> Mapping[str, Any]:
    about = policy.describe() if isinstance(policy, Policy) else policy
    if "account" not in about:
        raise UserError("give a trading Policy, or the JSON of its server's GET /v1/policy")
    if state is not None and cash is not None:
        raise UserError("give `state` or `cash`, not both: a state has its own cash")
    return about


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
        symbol = symbol or (str(bar["symbol"]) if "symbol" in bar else None)
        inputs.check_symbol(symbol, settings)
        self._symbol, self._table = symbol, records.make_terms(settings, self._rules, 1.0)
        self._terms = self._table[rates.own_terms(settings, [symbol])[0]]
        seconds = about.get("symbol_intervals", {}).get(symbol, about["interval_seconds"])
        self._interval = np.array([round(seconds * 1e6)])
        self._reader = WindowReader(
            timezone=about["timezone"],
            needed=("close", "volume") if self._terms.impact else ("close",),
            own=tuple(dict.fromkeys(settings.columns.values())),
            outside_range=about["outside_range"],
            costs=tuple(settings.columns.items()),
        )
        self._kept = 1 + settings.impact_bars * bool(self._terms.impact)
        self._recent = [self._read(each) for each in [*earlier, bar][-self._kept :]]
        self.last: Any = self._tape(self._recent[-1])[0]  # a BAR record
        self.record: Any = np.zeros(1, records.ACCOUNT)[0]
        ledger.reset_account(self.record, settings.cash)

    @property
    def state(self) -> dict[str, float]:
        """The `account` to send with the bars. It is plain JSON: save it to survive a restart."""
        shown = rates.in_contracts(np.array([self.record]), self._terms.multiplier)[0]
        return {name: shown[name].item() for name in records.ACCOUNT_FIELDS}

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

    def take_over(self, account: Any) -> None:
        """A caller's ACCOUNT row, which counts contracts."""
        accounts = np.array([account], records.ACCOUNT)
        own = self._table[rates.own_terms(self._settings, [self._symbol])]
        rates.take_in_units(accounts, own, records.no_rates(), np.zeros(1, np.int64))
        self.record = accounts[0]

    def next(self, bar: Mapping[str, Any]) -> Next:
        recent = [*self._recent, self._read(bar)]
        record = self._tape(recent[-1])[0]
        if record.time <= self.last.time:
            raise UserError(
                f"the bar of {iso_time(record.time)} is not after that of "
                f"{iso_time(self.last.time)}; give each bar once, when it has closed"
            )
        return Next(record, self._terms_after(recent, len(recent) - 2), recent[-self._kept :])

    def staying(self, record: Bar) -> Next:
        """A step of its book in which it has no new bar."""
        return Next(record, self._terms_after(self._recent, len(self._recent) - 1), self._recent)

    def after(
        self, step: Next, last: Bar, fills: list[Fill], paper: Account, longs: float, names: int
    ) -> Account:
        """Its account after `fills`, not yet marked. `paper` is that of a backtest."""
        account, bar = self.record.copy(), step.bar
        ledger.open_bar(account, last, bar)
        ledger.accrue(account, last, bar, longs, names, step.terms, no_fills())
        # The partial fills of one order are one trade.
        for _, parts in itertools.groupby(fills, lambda f: (f.target, f.stop, f.quantity > 0)):
            self._book(account, list(parts))
        # An exit falls due when the exchange would have refused it to a backtest.
        if paper.quantity * account.quantity > 0:
            account.exit_due = account.exit_due or paper.exit_due
        if not bar.absent:
            ledger.count_close(account, bar)
            note_leaving(account, bar.leave)
        return account

    def move_to(self, step: Next, account: Account) -> None:
        self.record, self._recent = account, step.recent
        self.last = self.last if step.bar.absent else step.bar

    def as_fills(self, made: Fills, target: float, bar: Bar) -> list[Fill]:
        """What a broker would report of them."""
        fills, level = [], float(self.record.level)
        stands = not (made.unfilled or bar.absent) and self.equity > 0
        if made.order_quantity or (stands and target not in (level, 0)):  # or the lots already fit
            quantity, price = float(made.order_quantity), float(made.order_price or bar.open)
            fills.append(
                Fill(quantity, price, level if made.cut else target, float(made.order_fee))
            )
        if made.exit != exits.NO_EXIT:
            quantity, price, fee = map(float, (made.exit_quantity, made.exit_price, made.exit_fee))
            fills.append(Fill(quantity, price, 0.0, fee, bool(made.exit <= exits.TRAILING_STOP)))
        return [replace(f, quantity=f.quantity / float(self._terms.multiplier)) for f in fills]

    def check_level(self, target: float) -> None:
        if target not in self._positions:
            raise UserError(f"target {target!r} is not among the positions {list(self._positions)}")

    def _book(self, account: Account, parts: list[Fill]) -> None:
        target, traded = parts[0].target, sum(part.quantity for part in parts)
        self.check_level(target)
        quantity = account.quantity + traded * (multiplier := self._terms.multiplier)
        if multiplier != 1:
            quantity = float(rates.whole_if_near(quantity, self._terms.lot_size))
        if abs(quantity) < ledger.ROUNDING * abs(traded) * multiplier:  # 0.3 - 0.1 - 0.2 is flat
            quantity = 0.0
        # An exit or a flip that is filled only in part leaves the old level, to be ordered again.
        level = target if quantity * target > 0 else account.level
        if quantity and quantity * level <= 0:
            raise UserError(
                f"fills for level {target:g} would leave a quantity of {quantity:g}; a purchase "
                "has a positive quantity and a sale a negative one"
            )
        fee = sum(part.fee for part in parts)
        stop = exits.STOP_LOSS if parts[0].stop else account.exit_due if not quantity else 0
        if traded:
            bars_held, reduced = account.bars_held, abs(quantity) < abs(account.quantity)
            cut = self._rules.max_real_leverage and reduced and target == account.level
            price = sum(part.quantity / traded * part.price for part in parts)
            ledger.book_fill(account, quantity, price, fee, level)
            account.bars_held = bars_held if cut else account.bars_held
        else:
            account.level, account.cash = level if quantity else 0.0, account.cash - fee
        if stop:
            exits.start_cooldown(account, stop, self._terms)

    def _read(self, bar: Mapping[str, Any]) -> Window:
        funding = self._settings.funding_column or ""
        blank = funding in bar and pd.isna(bar[funding]) is True
        return self._reader.read([{**bar, funding: 0} if blank else bar])

    def _tape(self, window: Window) -> np.ndarray:
        return make_tape(self._reader.join([window]), self._rules, self._interval)

    def _terms_after(self, recent: list[Window], row: int) -> Terms:
        whole = np.array([0, len(recent)])
        bars = replace(self._reader.join(recent), symbols=(self._symbol or "",), offsets=whole)
        varying = rates.make_rates(bars, self._settings, self._table)
        return terms_at(self._table, varying, row, np.empty(1, records.TERMS), 0)


def no_fills() -> Fills:
    return np.zeros(1, records.FILLS)[0]


def check_cash(cash: float | None) -> None:
    if cash is not None and not math.isfinite(cash):
        raise UserError(f"cash must be a finite number, not {cash}")
