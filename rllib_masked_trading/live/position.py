"""One name of a kept book: its account and its open orders."""

import itertools
import math
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live import entries
from rllib_masked_trading.live.series import NextBar, Series
from rllib_masked_trading.market import orders, partial_fills, rates
from rllib_masked_trading.market.kernel import exits, ledger, records
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Terms
from rllib_masked_trading.market.kernel.sessions import new_sessions
from rllib_masked_trading.market.kernel.terms import make_levels
from rllib_masked_trading.market.orders import WAITING, WAITING_EXIT, Fill, Order
from rllib_masked_trading.market.rules.blocking import note_leaving
from rllib_masked_trading.market.sim.timeline import stand_in
from rllib_masked_trading.policy.request.holdings import SHARED
from rllib_masked_trading.policy.request.reconcile import reconcile


class Booked(NamedTuple):
    account: Account  # not yet marked
    owed: Order | None
    contract: str  # in which a future is held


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
    book. While that moves on, only `advance` changes it, so that an error loses nothing."""

    def __init__(self, series: Series, tolerance: float) -> None:
        """Flat, at the series' last close."""
        self.series, self.symbol, self._tolerance = series, series.symbol, tolerance
        self._positions = series.settings.positions_of(self.symbol)
        self._levels = make_levels(series.settings, series.rules)
        self.contract = ""  # in which a future is held
        self.bar: Any = series.bar.copy()  # at its book's latest close: a stand-in, if it had none
        self.session: Any = new_sessions(1, series.interval)[0]
        self.account: Any = np.zeros(1, records.ACCOUNT)[0]
        self.owed_order: Order | None = None
        self.waiting_order: Order | None = None

    @property
    def terms(self) -> Terms:
        return self.series.terms

    @property
    def quantity(self) -> float:
        """In shares or contracts."""
        return self.state["quantity"]

    @property
    def state(self) -> dict[str, Any]:
        shown = rates.as_shown(np.array([self.account]), self.terms.multiplier, 0)[0]
        own = {name: shown[name].item() for name in records.ACCOUNT_FIELDS if name not in SHARED}
        own |= {"contract": self.contract} if self.contract else {}
        return own | orders.as_state(self.owed_order) | orders.as_state(self.waiting_order)

    @property
    def equity(self) -> float:
        return float(ledger.equity_at(self.account, self.series.bar.close))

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
        return price if self.series.rules.take_profit and price > 0 else None

    @property
    def exit_at_close(self) -> bool:
        due = self.account.bars_in_position + 1 >= self.terms.max_hold_bars
        return bool(self.account.quantity and due)

    @property
    def exit_due(self) -> str | None:
        return exits.EXITS[self.account.exit_due] or None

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
                self.contract = state.get("contract", self.series.contract)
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
        return self.series.staying()

    def order(self, last: Bar, step: NextBar, target: float, session: Any) -> Move:
        """For the kernel. A hold orders what is owed."""
        waiting, fills = self.waiting_order, entries.no_fills()
        level = self._levels[self._action(target)]
        if target not in (0, self.account.level):
            self.series.check_sized()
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
        entries.book_open(account, last, bar, terms, funds, names, cash_in_lieu)
        close = (last.close - terms.dividend) / terms.split
        landed = made.order_quantity or not (made.unfilled or move.target == account.level)
        on_paper = self.account.quantity + made.split_quantity + made.order_quantity
        ordered_in, contract = self.series.contract, self.contract
        if entries.has_rolled([fill for fill in fills if fill.roll], self.quantity):
            contract = ordered_in
        fills = [_restated(fill, ordered_in, terms) for fill in fills if not fill.roll]
        # The partial fills of one order are one trade.
        for key, group in itertools.groupby(fills, lambda f: (f.target, f.stop, f.quantity > 0)):
            self._action(target := key[0])
            parts, before = list(group), account.quantity
            size = on_paper if landed and target and target == move.target else math.nan
            owed = entries.book_order(account, parts, close, size, terms, owed, self._tolerance)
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
        entries.check_number("quantity", math.nan if quantity is None else quantity)
        if quantity and float(quantity) * self.account.quantity <= 0:
            self.series.check_sized()
        account, series, owed = self.account.copy(), self.series, self.owed_order
        close, terms, levels = series.bar.close, series.staying().terms, self._positions
        owed = entries.book_difference(
            account, float(quantity), close, levels, series.rules, terms, owed, self._tolerance
        )
        return Booked(account, owed, self.contract or series.contract)

    def advance(self, move: Move, booked: Booked, solvent: bool) -> None:
        """Go to the end of the `move`, with an account that has now been marked."""
        self.series.advance(move.next)
        self.bar, self.session, self.waiting_order = move.next.bar, move.session, None
        if self.bar.absent and solvent and not move.last.delisted:
            reason = WAITING_EXIT if move.fills.reduce_only else WAITING
            self.waiting_order = Order.of(self.symbol, 0.0, float(move.target), reason)
        self.settle(*booked)

    def settle(self, account: Account, owed: Order | None, contract: str) -> None:
        """Take an account that is marked at its last close, with the orders that still stand."""
        if owed:
            bar, terms, *_ = self.series.staying()
            owed = partial_fills.still_owed(account, bar.close, terms, owed, self._tolerance)
        if self.waiting_order and self.waiting_order.target == account.level:
            self.waiting_order = None
        self.account, self.owed_order = account, owed
        self.contract = contract if account.quantity else ""

    def _roll(self, into: str = "") -> tuple[Order, ...]:
        """That a decision at its last close ordered, or else one `into` that contract."""
        hold, latest = Order.of(self.symbol, 0.0, 0.0), self.series.contract
        held_in, level = self.contract or latest, float(self.account.level)
        return hold.in_contract(into or latest, self.quantity, held_in, level).roll

    def _action(self, target: float) -> int:
        if target not in self._positions:
            raise UserError(f"target {target!r} is not among the positions {list(self._positions)}")
        return self.series.settings.levels.index(target)


def _restated(fill: Fill, ordered_in: str, terms: Terms) -> Fill:
    """A fill in the contract that its bar has just left, at the same price of the new one."""
    left = terms.rolls and ordered_in and fill.contract in (None, ordered_in)
    return replace(fill, price=fill.price - terms.dividend) if left and fill.quantity else fill
