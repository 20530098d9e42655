"""Entering each closed bar in the live portfolio, and in the backtest that runs beside it."""

from collections.abc import Mapping

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers.interface import Action
from rllib_masked_trading.live.last_bar import Clock
from rllib_masked_trading.market.orders import Fill, Order
from rllib_masked_trading.workflows.trade.carrying import Levels
from rllib_masked_trading.workflows.trade.deciders import Decider, Json
from rllib_masked_trading.workflows.trade.feed import Feed
from rllib_masked_trading.workflows.trade.gap import Move, Side, split_gap
from rllib_masked_trading.workflows.trade.journal import OPEN, SKIPPED, Close, Entry, Head, Journal
from rllib_masked_trading.workflows.trade.portfolio import Decided, Fills, Portfolio
from rllib_masked_trading.workflows.trade.router import ACCEPTED, Router
from rllib_masked_trading.workflows.trade.settings import NotYetError

Actions = Mapping[str, Action]
# Exits that a backtest makes within a bar. If the broker did not, they follow its close.
_THEN_DUE, _TAKE_PROFIT = ("stop_loss", "trailing_stop", "max_hold_bars"), "take_profit"


class Bookkeeper:
    """Until the two differ, the live portfolio stands for the backtest too."""

    def __init__(
        self,
        journal: Journal,
        router: Router,
        head: Head,
        feed: Feed,
        clock: Clock,
        levels: Levels,
        new: Portfolio | None,
        on_paper: bool,
        notes: list[str],
    ) -> None:
        self._journal, self._router, self._head, self._feed = journal, router, head, feed
        self._clock, self._levels, self._on_paper, self._notes = clock, levels, on_paper, notes
        self.live = new or Portfolio.resume(feed, head.portfolio)
        self._backtest: Portfolio | None = None
        self._in_profit: list[str] = []  # the names that reached their take-profit in the last bar
        if head.backtest:
            try:
                self._backtest = Portfolio.resume(feed, head.backtest)
            except UserError as error:
                self._restart_backtest(error)

    def book(self, time: int, actions: Actions, is_last: bool, cash: float | None) -> Close:
        """Move both to the close of `time`. A fill that came later still counts if it `is_last`,
        since the decision must know of it. `cash` is all that is now paid in, if that was said."""
        head, live, present = self._head, self.live, self._feed.present(time)
        own = [entry for entry in self._router.entries if entry.symbol in present]
        targets = dict(head.ordered)
        if self._on_paper:  # an order that was held back fills nothing
            unsent = (e.symbol for e in own if e.state != OPEN and not e.has_ended)
            targets |= {symbol: live.positions[symbol].target for symbol in unsent}
        if not self._backtest and (targets != live.targets or not self._on_paper):
            self._backtest = Portfolio.resume(self._feed, live.stored)
        deposit, head.cash = (cash or head.cash) - head.cash, cash or head.cash
        for portfolio in filter(None, (live, self._backtest) if deposit else ()):
            portfolio.deposit(deposit)

        held = live.quantities
        if self._on_paper:
            fills = on_paper = live.paper_fills(time, targets, actions)
            self._answer(own, fills)
            ended = [entry for entry in self._router.entries if entry.symbol in present]
        else:
            until = self._clock.closes(time)
            ended = [e for e in own if e.has_ended and (is_last or (e.time or 0) <= until)]
            fills = self._fills(ended, held)
            made = {s: f.target for s, each in fills.items() for f in each if not f.stop}
            on_paper = live.paper_fills(time, made, actions)
            self._add_missed_exits(fills, on_paper, held)
        live.update(time, targets, actions, fills)
        for entry in ended:
            if entry.reason == ACCEPTED:
                live.reconcile({entry.symbol: entry.filled})
        self._router.mark_booked(ended, time)

        close = Close(time, head.policy, live.equity, live.equity, deposit)
        if backtest := self._backtest:
            wanted = backtest.targets
            apart = [s for s in wanted if wanted[s] != head.ordered.get(s, wanted[s])]
            other = Side(backtest.quantities, backtest.paper_fills(time, wanted, actions))
            backtest.update(time, wanted, actions, other.fills)
            moves = {symbol: self._move(symbol, time) for symbol in present if symbol in held}
            parts = split_gap(Side(held, fills), other, on_paper, moves, {*apart, *head.apart})
            close, head.apart = (
                Close(time, head.policy, live.equity, backtest.equity, deposit, *parts),
                apart,
            )
        return close

    def note(self, time: int) -> None:
        """In the head, what the router needs to know of each name until the next bar."""
        head, names = self._head, {}
        for symbol, position in self.live.positions.items():
            closes = self._feed.closes(symbol, time)
            names[symbol] = {
                "time": int(self._feed.until(symbol, time)[-1]),
                "closes": closes,
                "quantity": position.state["quantity"],
                "value": closes[-1] * position.unit,  # of one share
                "stops": [position.stop_price, None],  # now, and after its order
            }
        head.bar, head.equity, head.names = time, self.live.equity, names

    def accept(self, differences: Mapping[str, float], time: int) -> None:
        self.live.reconcile(differences)
        self.note(time)
        for symbol, found in differences.items():
            entry = self._router.record(symbol, found, 0.0, ACCEPTED, state="filled", filled=found)
            self._router.mark_booked([entry], time)

    def decide(self, decider: Decider, time: int, stated: Json) -> Decided:
        decided = self.live.decide(decider, time, stated)
        if self._backtest:
            try:
                self._backtest.decide(decider, time, stated)
            except NotYetError:
                raise
            except UserError as error:
                self._restart_backtest(error)
        return decided

    def with_exits(self, decided: Decided) -> Decided:
        """A take-profit that the last bar reached replaces an order that would stay in."""
        orders, batches = dict(decided.orders), decided.batches
        for symbol in self._in_profit:
            if (held := self._head.names[symbol]["quantity"]) * orders[symbol].target > 0:
                orders[symbol] = Order.of(symbol, -held, 0.0, _TAKE_PROFIT)
                batches = [{s: q for s, q in batch.items() if s != symbol} for batch in batches]
                batches[0][symbol], self._head.ordered[symbol] = -held, 0.0
        return Decided(orders, batches, decided.warnings)

    def store(self) -> None:
        self._head.portfolio = self.live.stored
        self._head.backtest = self._backtest.stored if self._backtest else None

    def _restart_backtest(self, error: UserError) -> None:
        """It is there to compare with, and must never keep the live book from trading."""
        self._backtest = None
        self._notes.append(f"the backtest starts again from the live book: {error}")

    def _answer(self, entries: list[Entry], fills: Fills) -> None:
        """On paper, a backtest's fills end the orders, and its own exits are recorded as orders."""
        left = {symbol: [fill for fill in own if fill.quantity] for symbol, own in fills.items()}
        for entry in entries:
            own = left.get(entry.symbol, [])
            if entry.state == OPEN and own and own[0].reason in ("order", entry.reason):
                self._journal.change(entry, **_filled(own.pop(0)))
            elif not entry.has_ended:
                self._journal.change(entry, state="cancelled" if entry.state == OPEN else SKIPPED)
        for symbol, own in left.items():
            for fill in own:
                self._router.record(
                    symbol, fill.quantity, fill.target, fill.reason, **_filled(fill)
                )

    def _fills(self, entries: list[Entry], held: Mapping[str, float]) -> Fills:
        """An exit counts as whole if it leaves only dust: the broker's, and that of rounding."""
        fills: Fills = {}
        held = dict(held)
        for entry in entries:
            symbol, quantity = entry.symbol, entry.filled
            if quantity and entry.reason != ACCEPTED:
                closes = entry.reduces and entry.target * held[symbol] <= 0
                if closes and not self._router.tradable(symbol, (held[symbol] + quantity) / 2):
                    quantity = -held[symbol]
                held[symbol] += quantity
                order = Order.of(
                    symbol, quantity, self._levels.nearest(symbol, entry.target), entry.reason
                )
                fills.setdefault(symbol, []).append(order.fill(entry.price, entry.fee))
        return fills

    def _add_missed_exits(self, fills: Fills, on_paper: Fills, held: Mapping[str, float]) -> None:
        self._in_profit = []
        for symbol, (*_, last) in on_paper.items():
            left = held.get(symbol, 0.0) + sum(fill.quantity for fill in fills.get(symbol, ()))
            exited = any(fill.stop for fill in fills.get(symbol, ()))
            if left * last.quantity < 0 and not exited:
                if last.reason in _THEN_DUE:
                    fills.setdefault(symbol, []).append(Fill(0, 0, 0.0, stop=last.stop))
                elif last.reason == _TAKE_PROFIT:
                    self._in_profit.append(symbol)

    def _move(self, symbol: str, time: int) -> Move:
        close, unit = self._feed.closes(symbol, time)[-1], self.live.positions[symbol].unit
        return Move(self._feed.gain(symbol, time), close, unit)


def _filled(fill: Fill) -> Json:
    return {"state": "filled", "filled": fill.quantity, "price": fill.price, "fee": fill.fee}
