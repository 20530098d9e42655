"""One name of a kept book: its latest bars, its account and its open orders."""

import itertools
import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import MEMBERSHIP, Bars, iso_time
from rllib_masked_trading.data.jumps import Jump, find_jumps
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live import broker
from rllib_masked_trading.live.broker import CorporateAction
from rllib_masked_trading.live.last_bar import interval_of
from rllib_masked_trading.market import orders, partial_fills, rates
from rllib_masked_trading.market.book_settings import BookSettings
from rllib_masked_trading.market.kernel import exits, ledger, records
from rllib_masked_trading.market.kernel.carry import pay_roll, revalue
from rllib_masked_trading.market.kernel.costs import set_rate, terms_at
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Terms
from rllib_masked_trading.market.kernel.sessions import new_sessions
from rllib_masked_trading.market.kernel.terms import make_levels, make_terms
from rllib_masked_trading.market.orders import WAITING, WAITING_EXIT, Fill, Order
from rllib_masked_trading.market.rules.blocking import UNIVERSE, note_leaving
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.sim.timeline import stand_in
from rllib_masked_trading.market.tape import make_tape
from rllib_masked_trading.policy.request import inputs, names
from rllib_masked_trading.policy.request.bar_checks import CLOSE
from rllib_masked_trading.policy.request.bar_window import (
    Window,
    WindowReader,
    counts_traded_shares,
)
from rllib_masked_trading.policy.request.extras import Extras
from rllib_masked_trading.policy.request.holdings import SHARED
from rllib_masked_trading.policy.request.reconcile import reconcile


class Booked(NamedTuple):
    account: Account  # not yet marked
    owed: Order | None
    contract: str  # in which a future is held


class NextBar(NamedTuple):
    bar: Bar
    terms: Terms  # from the last close to this one
    group: str | None
    recent: list[Window]  # each of the latest bars, as many as impact and volatility need
    cash_in_lieu: float | None = None
    jump: Jump | None = None  # that looks like a split of which nothing was said


class Move(NamedTuple):
    """A name from its book's last close to the next. The kernel writes in the last four what a
    backtest would make of it."""

    position: "Position"
    last: Bar
    next: NextBar
    target: float
    account: Account
    fills: Fills
    session: Any
    terms: Terms


class Position:
    """Its properties are for users, and mean what `LiveAccount`'s do. Its methods are for its
    book. While that moves on, only `make` changes it, so that an error loses nothing."""

    def __init__(
        self,
        about: Mapping[str, Any],
        settings: AccountSettings,
        book: BookSettings | None,
        symbol: str,
        bars: Sequence[Mapping[str, Any]],
        tolerance: float,
    ) -> None:
        """Flat, at the close of the last of `bars`."""
        self.symbol = symbol or (str(bars[-1]["symbol"]) if "symbol" in bars[-1] else None)
        inputs.check_symbol(self.symbol, settings)
        self._about, self._settings, self._book, self._tolerance = about, settings, book, tolerance
        self._rules = RuleSettings.parse(about["rules"])
        self._levels = make_levels(settings, self._rules)
        self._table = make_terms(settings, self._rules, 1.0)
        self._own_terms = self._table[rates.own_terms(settings, [self.symbol])[0]]
        self._interval = np.array([interval_of(about, self.symbol)])
        self._reader = WindowReader(
            timezone=about["timezone"],
            needed=("close", "volume") if self._own_terms.impact else ("close",),
            own=tuple(dict.fromkeys(settings.columns.values())),
            outside_range=about["outside_range"],
            calendar=about.get("calendar"),
            costs=tuple(settings.columns.items()),
            traded=settings.traded_prices,
            per_share=counts_traded_shares(settings, self._rules),
            extras=Extras.of(settings, about.get("futures_columns", {})),
        )
        own = settings.of(self.symbol)
        limited = bool(book and book.max_volatility)
        self._sized_by = 1 + settings.volatility_bars * (own.is_sized or limited)
        # One more for the book's risk, while the last is still open.
        self._kept = max(self._sized_by + limited, 1 + settings.impact_bars * bool(own.impact))
        self._recent = [self._read(each) for each in bars[-self._kept :]]
        self.terms = self._at_rate(self._recent[-1])
        self.contract = ""  # in which a future is held
        self.own_bar: Any = self._last_of(self._joined(self._recent[-1:]))  # its latest BAR record
        self._group = self._place(self.own_bar, bars[-1])
        # At its book's latest close: a stand-in, if it had none.
        self.bar: Any = self.own_bar.copy()  # type: ignore[attr-defined]
        known = about.get("symbols_with_volume", ())
        self._has_volume = bool(self.bar.volume or (self.symbol in known if self.symbol else known))
        self.session: Any = new_sessions(1, interval_of(about, None))[0]
        self.account: Any = np.zeros(1, records.ACCOUNT)[0]
        self.owed_order: Order | None = None
        self.waiting_order: Order | None = None

    @property
    def state(self) -> dict[str, Any]:
        shown = rates.as_shown(np.array([self.account]), self.terms.multiplier, 0)[0]
        own = {name: shown[name].item() for name in records.ACCOUNT_FIELDS if name not in SHARED}
        own |= {"contract": self.contract} if self.contract else {}
        return own | orders.as_state(self.owed_order) | orders.as_state(self.waiting_order)

    @property
    def equity(self) -> float:
        return float(ledger.equity_at(self.account, self.own_bar.close))

    @property
    def unit(self) -> float:
        """The account's money for one share or contract, and one point of its price."""
        return float(self.terms.multiplier)

    @property
    def target(self) -> float:
        """That of an order that waits, or else its level."""
        return self.waiting_order.target if self.waiting_order else float(self.account.level)

    @property
    def owed(self) -> float:
        return self.owed_order.signed if self.owed_order else 0.0

    @property
    def stop_price(self) -> float | None:
        price, kind = exits.stop_price(self.account, self.terms)
        return float(price) if self.account.quantity and kind != exits.NO_EXIT else None

    @property
    def target_price(self) -> float | None:
        price = float(exits.target_price(self.account, self.terms))
        return price if self._rules.take_profit and price > 0 else None

    @property
    def exit_at_close(self) -> bool:
        due = self.account.bars_in_position + 1 >= self.terms.max_hold_bars
        return bool(self.account.quantity and due)

    @property
    def exit_due(self) -> str | None:
        return exits.EXITS[self.account.exit_due] or None

    def history(self) -> Bars:
        """Its latest bars, for its book's risk."""
        if self.account.quantity:
            self._check_sized()
        return self._joined(self._recent)

    def resume(self, account: Any, state: Mapping[str, Any] | None, session: Any, now: Bar) -> None:
        """From a stored book: its ACCOUNT row, which counts contracts, and its part of `names`
        and of `sessions`."""
        accounts, terms = np.array([account], records.ACCOUNT), np.array([self.terms])
        rates.take_in_units(accounts, terms, records.no_rates(), np.zeros(1, np.int64))
        self.account = accounts[0]
        if state:
            self.owed_order = orders.read_owed(state, self.symbol)
            self.waiting_order = orders.read_waiting(state, self.symbol)
            if state["quantity"]:
                self.contract = state.get("contract", self._recent[-1].contract)
        if session:
            self.session.ends, self.session.day = self.bar.time + self.session.length, self.bar.day
            for field, value in session.items():
                self.session[field] = value
        if self.bar.time < now.time:
            stand_in(self.bar, now)

    def catch_up(self) -> None:
        """Raise what lags in that row, as a decision does. Pool its book first."""
        accounts = np.array([self.account])
        reconcile(accounts, np.array([self.bar]), np.arange(2))
        self.account = accounts[0]

    def enter(self, member: "Position") -> NextBar:
        """Step back to the close before its first bar, in the book of `member`."""
        stand_in(self.bar, member.bar)
        self.account.others = member.equity - member.account.cash
        for field in SHARED:
            self.account[field] = member.account[field]
        return self.staying(self.own_bar)

    def read_next(self, bar: Mapping[str, Any], action: CorporateAction) -> NextBar:
        recent, last = [*self._recent, self._read(bar)], self.own_bar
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
        told = action.split is not None or action.dividend or self._about.get("real_jumps")
        jumps = find_jumps(pair) if self.account.quantity and not (told or terms.future) else []
        if self._sized_by > 1 and (action.split is not None or action.dividend):
            restated = (last.close - terms.dividend) / terms.split
            factor = restated / record.close * pair.close[1] / pair.close[0]
            recent[:-1] = [self._adjusted(each, factor) for each in recent[:-1]]
        group = self._place(record, bar)
        return NextBar(record, terms, group, recent[-self._kept :], action.cash_in_lieu, *jumps)

    def staying(self, record: Bar) -> NextBar:
        """A step of its book in which it reads no new bar."""
        terms = self._terms_after(self._recent, len(self._recent) - 1)
        return NextBar(record, terms, self._group, self._recent)

    def order(self, last: Bar, step: NextBar, target: float, session: Any) -> Move:
        """For the kernel. A hold orders what is owed."""
        waiting, fills = self.waiting_order, broker.no_fills()
        level = self._levels[self._action(target)]
        if target not in (0, self.account.level):
            self._check_sized()
        fills.reduce_only = bool(waiting and waiting.reason == WAITING_EXIT)
        fills.rebalance = partial_fills.resizes(
            self.account, last, level, step.terms, self.owed_order, self._tolerance
        )
        return Move(self, last, step, target, self.account.copy(), fills, session, copy(step.terms))

    def paper_fills(self, move: Move) -> list[Fill]:
        """What a broker would report of the backtest's."""
        made, bar, target, level = move.fills, move.next.bar, move.target, float(self.account.level)
        stands = not (made.unfilled or bar.absent) and self.equity > 0
        size, contract = move.terms.multiplier, move.next.recent[-1].contract or None
        rolled = () if bar.absent or move.last.delisted else self._roll()
        fills = [order.fill(move.last.close) for order in rolled]
        held = self.account.quantity + made.split_quantity
        ends = held * (held + made.order_quantity) <= 0 or made.exit_quantity
        if held and ends and move.terms.rolls and not (rolled or bar.absent or move.last.delisted):
            # The backtest rolled it first, and no later decision will find it there to roll.
            sides = self._roll(move.next.recent[-1].contract)
            prices = move.last.close, move.last.close - move.terms.dividend
            fills = [side.fill(price) for side, price in zip(sides, prices, strict=False)]
        if made.order_quantity or (stands and target not in (level, 0)):  # or the lots already fit
            level = level if made.unfilled else target
            order = Order.of(self.symbol, rates.contracts(made.order_quantity, size), level)
            fills.append(order.fill(made.order_price or bar.open, made.order_fee))
        if made.exit not in (exits.NO_EXIT, exits.CASH_IN_LIEU):
            quantity = rates.contracts(made.exit_quantity, size)
            order = Order.of(self.symbol, quantity, 0.0, exits.EXITS[made.exit])
            fills.append(order.fill(made.exit_price, made.exit_fee))
        return [fill if fill.roll else replace(fill, contract=contract) for fill in fills]

    def after_fills(
        self, move: Move, fills: list[Fill], funds: tuple[float, float], names: int
    ) -> Booked:
        """With the broker's `fills` in place of the backtest's. See `accrue` for the rest."""
        account, owed, last, made = self.account.copy(), self.owed_order, move.last, move.fills
        bar, terms, _, _, cash_in_lieu, jump = move.next
        terms = copy(terms)
        if jump:
            raise UserError(
                f"{jump.symbol or 'the price'} jumps {jump} at {iso_time(bar.time)}, which would "
                f"count as profit or loss; give `split` as {jump.ratio:g} if it is one, or as 1 if "
                "the price did move so"
            )
        ledger.open_bar(account, last, bar)
        ledger.accrue(account, last, bar, funds, names, terms, broker.no_fills())
        revalue(account, last, terms, broker.no_fills())
        if terms.rolls and not last.delisted:
            pay_roll(account, last, terms, broker.no_fills())
        if terms.split != 1 or terms.dividend:
            broker.book_action(account, last, terms, cash_in_lieu)
        close = (last.close - terms.dividend) / terms.split
        landed = made.order_quantity or not (made.unfilled or move.target == account.level)
        on_paper = self.account.quantity + made.split_quantity + made.order_quantity
        ordered_in, contract = self._recent[-1].contract, self.contract
        if broker.has_rolled([fill for fill in fills if fill.roll], self.state["quantity"]):
            contract = ordered_in
        fills = [_restated(fill, ordered_in, terms) for fill in fills if not fill.roll]
        # The partial fills of one order are one trade.
        for key, group in itertools.groupby(fills, lambda f: (f.target, f.stop, f.quantity > 0)):
            self._action(target := key[0])
            parts, before = list(group), account.quantity
            size = on_paper if landed and target and target == move.target else math.nan
            owed = broker.book_order(account, parts, close, size, terms, owed, self._tolerance)
            if before * account.quantity <= 0:
                contract = parts[-1].contract or ordered_in
        # An exit falls due when the exchange would have refused it to a backtest.
        if move.account.quantity * account.quantity > 0:
            account.exit_due = account.exit_due or move.account.exit_due
        if not bar.absent:
            ledger.count_close(account, bar)
            note_leaving(account, bar.leave)
        return Booked(account, owed, contract)

    def at_quantity(self, quantity: float) -> Booked:
        """With the broker's `quantity`."""
        broker.check_number("quantity", math.nan if quantity is None else quantity)
        if quantity and float(quantity) * self.account.quantity <= 0:
            self._check_sized()
        account, close, owed = self.account.copy(), self.own_bar.close, self.owed_order
        terms, tolerance = self.staying(self.own_bar).terms, self._tolerance
        levels = self._settings.positions_of(self.symbol)
        owed = broker.book_difference(
            account, float(quantity), close, levels, self._rules, terms, owed, tolerance
        )
        return Booked(account, owed, self.contract or self._recent[-1].contract)

    def make(self, move: Move, booked: Booked, solvent: bool) -> None:
        """Go to the end of the `move`, with an account that has now been marked."""
        self.bar, _, self._group, self._recent, *_ = move.next
        self.terms = self._at_rate(self._recent[-1])
        self.session, self.waiting_order = move.session, None
        if not self.bar.absent:
            self.own_bar = self.bar
            self._has_volume |= bool(self.bar.volume)
        elif solvent and not move.last.delisted:
            reason = WAITING_EXIT if move.fills.reduce_only else WAITING
            self.waiting_order = Order.of(self.symbol, 0.0, float(move.target), reason)
        self.settle(*booked)

    def settle(self, account: Account, owed: Order | None, contract: str) -> None:
        """Take an account that is marked at its last close, with the orders that still stand."""
        if owed:
            owed, terms = replace(owed, symbol=self.symbol), self.staying(self.own_bar).terms
            owed = partial_fills.still_owed(
                account, self.own_bar.close, terms, owed, self._tolerance
            )
        if self.waiting_order and self.waiting_order.target == account.level:
            self.waiting_order = None
        self.account, self.owed_order = account, owed
        self.contract = contract if account.quantity else ""

    def _roll(self, into: str = "") -> tuple[Order, ...]:
        """That a decision at its last close ordered, or else one `into` that contract."""
        held, hold = self.state["quantity"], Order.of(self.symbol, 0.0, 0.0)
        latest, level = self._recent[-1].contract, float(self.account.level)
        return hold.in_contract(into or latest, held, self.contract or latest, level).roll

    def _at_rate(self, bar: Window) -> Terms:
        terms = self._own_terms.copy()
        set_rate(terms, bar.fx_rate)
        return terms

    def _action(self, target: float) -> int:
        if target not in (positions := self._settings.positions_of(self.symbol)):
            raise UserError(f"target {target!r} is not among the positions {list(positions)}")
        return self._settings.levels.index(target)

    def _check_sized(self) -> None:
        if len(self._recent) < self._sized_by:
            raise UserError(
                f"an order needs the volatility of the last {self._sized_by} bars, and "
                f"{self.symbol or 'this account'} has had {len(self._recent)}. Start it with them: "
                "as `earlier` in a LiveAccount, or as a list for each name in a LiveBook"
            )

    def _adjusted(self, bar: Window, factor: float) -> Window:
        """So that a split or a dividend that came after it is no return."""
        values = bar.values.copy()
        values[-1 if self._settings.traded_prices else slice(CLOSE + 1)] *= factor
        return bar._replace(values=values)

    def _place(self, record: Bar, bar: Mapping[str, Any]) -> str | None:
        """Note in the `record` of a `bar` whether it is out of the universe. Returns its group."""
        if not (self._book and self.symbol):
            return None
        member = names.is_member(self.symbol, [bar], MEMBERSHIP in self._about["columns"])
        record.leave |= UNIVERSE * (not member)
        capped = self._book.max_group is not None
        return names.group_of(self.symbol, [bar], self._book) if capped else None

    def _read(self, bar: Mapping[str, Any]) -> Window:
        funding = self._settings.funding_column or ""
        interval = int(self._interval[0])
        blank = funding in bar and pd.isna(bar[funding]) is True
        return self._reader.read([{**bar, funding: 0} if blank else bar], self.symbol, interval)

    def _joined(self, recent: list[Window]) -> Bars:
        return self._reader.join(recent, as_one=self.symbol or "")

    def _last_of(self, bars: Bars) -> Bar:
        return make_tape(bars, self._rules, self._interval, self._settings.traded_prices)[-1]

    def _terms_after(self, recent: list[Window], row: int) -> Terms:
        varying = rates.make_rates(self._joined(recent), self._settings, self._table)
        return terms_at(self._table, varying, row, np.empty(1, records.TERMS), 0)


def _restated(fill: Fill, ordered_in: str, terms: Terms) -> Fill:
    """A fill in the contract that its bar has just left, at the same price of the new one."""
    left = terms.rolls and ordered_in and fill.contract in (None, ordered_in)
    return replace(fill, price=fill.price - terms.dividend) if left and fill.quantity else fill
