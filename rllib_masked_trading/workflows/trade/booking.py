"""Entering each closed bar in the live portfolio, and in the backtest that runs beside it."""

from collections.abc import Mapping
from dataclasses import replace

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers.interface import Action
from rllib_masked_trading.market.orders import Fill, Order
from rllib_masked_trading.workflows.trade import fills as reported
from rllib_masked_trading.workflows.trade.deciders import Decider, Json
from rllib_masked_trading.workflows.trade.feed import Feed
from rllib_masked_trading.workflows.trade.gap import Move, Side, split_gap
from rllib_masked_trading.workflows.trade.journal import OPEN, Close
from rllib_masked_trading.workflows.trade.portfolio import Decided, Fills, Portfolio
from rllib_masked_trading.workflows.trade.router import ACCEPTED, Router
from rllib_masked_trading.workflows.trade.settings import NotYetError

Actions = Mapping[str, Action]


class Bookkeeper:
    """It keeps the head up to date. Until the two differ, the live portfolio stands for the
    backtest too."""

    def __init__(self, router: Router, feed: Feed, first: int, notes: list[str]) -> None:
        """A new state starts at the bar of `first`."""
        self._router, self._feed, self._notes = router, feed, notes
        head = self._head = router.head
        self._on_paper = router.link.on_paper
        if head.portfolio:
            self._live = Portfolio(feed, head.portfolio)
        else:
            self._live = Portfolio.start(feed, first, head.cash)
        self._backtest: Portfolio | None = None
        self._in_profit: list[str] = []  # the names that reached their take-profit in the last bar
        if head.backtest:
            try:
                self._backtest = Portfolio(feed, head.backtest)
            except UserError as error:
                self._restart_backtest(error)

    def book(self, time: int, actions: Actions, is_last: bool) -> Close:
        """Move both to the close of `time`. A fill that came later still counts if it `is_last`,
        since the decision must know of it."""
        head, live = self._head, self._live
        if not head.portfolio:
            self._note(time)
            return Close(time, head.policy, head.equity, head.equity)
        targets = dict(head.ordered)
        if self._on_paper:  # an order that was held back fills nothing
            unsent = (e.symbol for e in self._router.entries if e.state != OPEN and not e.has_ended)
            targets |= {symbol: live.positions[symbol].target for symbol in unsent}
        if not self._backtest and (targets != live.targets or not self._on_paper):
            self._backtest = Portfolio(self._feed, live.stored)
        cash = self._router.settings.cash or head.cash
        deposit, head.cash = cash - head.cash, cash
        for portfolio in filter(None, (live, self._backtest) if deposit else ()):
            portfolio.deposit(deposit)
        held = live.quantities
        fills, on_paper = self._book_live(time, targets, actions, is_last)
        close = Close(time, head.policy, live.equity, live.equity, deposit)
        if backtest := self._backtest:
            wanted, was = backtest.targets, backtest.quantities
            made = backtest.paper_fills(time, wanted, actions)
            backtest.update(time, wanted, actions, made)
            apart = [s for s in wanted if wanted[s] != head.ordered.get(s, wanted[s])]
            moves = {s: self._move(s, time) for s in self._feed.present(time) if s in held}
            ours, usual, theirs = (self._compared(own, time) for own in (fills, on_paper, made))
            parts = split_gap(Side(held, ours), Side(was, theirs), usual, moves, apart + head.apart)
            close.prices, close.fees, close.decisions = parts
            close.backtest_equity, head.apart = backtest.equity, apart
        self._note(time)
        return close

    def accept(self, differences: Mapping[str, float]) -> None:
        """Of the broker's positions from the book's, at the bar that was booked last."""
        if differences:
            self._live.reconcile(differences)
            self._note(self._head.bar)
            self._router.mark_booked(self._router.accept(differences), self._head.bar)

    def decide(self, decider: Decider, stated: Json) -> Decided:
        head = self._head
        decided = self._live.decide(decider, head.bar, stated)
        if self._backtest:
            try:
                self._backtest.decide(decider, head.bar, stated)
            except NotYetError:
                raise
            except UserError as error:
                self._restart_backtest(error)
        head.portfolio = self._live.stored
        head.backtest = self._backtest.stored if self._backtest else None
        head.ordered = self._live.targets | dict.fromkeys(head.names if head.flat else (), 0.0)
        return self._with_take_profits(decided)

    def _book_live(
        self, time: int, targets: Mapping[str, float], actions: Actions, is_last: bool
    ) -> tuple[Fills, Fills]:
        """Returns its fills, and those that a backtest would have given the same orders."""
        live, router, present = self._live, self._router, set(self._feed.present(time))
        if self._on_paper:
            fills = on_paper = live.paper_fills(time, targets, actions)
            reported.answer_on_paper(router, present, fills)
        until = self._feed.clock.closes(time)
        ended = [e for e in router.entries if e.symbol in present and e.has_ended]
        ended = [entry for entry in ended if is_last or (entry.time or 0) <= until]
        if not self._on_paper:
            fills = reported.fills_of(ended, live.quantities, router, self._feed, time)
            made = {s: f.target for s, each in fills.items() for f in each if not f.stop}
            on_paper = live.paper_fills(time, made, actions)
            self._in_profit = reported.add_missed_exits(fills, on_paper, live.quantities)
        live.update(time, targets, actions, fills)
        for entry in ended:
            if entry.reason == ACCEPTED:
                live.reconcile({entry.symbol: entry.filled})
        router.mark_booked(ended, time)
        return fills, on_paper

    def _note(self, time: int) -> None:
        """In the head, what the router needs to know of each name until the next bar."""
        head, names = self._head, {}
        for symbol, position in self._live.positions.items():
            closes = self._feed.closes(symbol, time)
            names[symbol] = {
                "time": int(self._feed.until(symbol, time)[-1]),
                "closes": closes,
                "quantity": position.quantity,
                "value": closes[-1] * position.unit,  # of one share
                "stops": [position.stop_price, None],  # now, and after its order
                "contracts": [position.contract or None, self._feed.contract(symbol, time)],
            }
        head.bar, head.equity, head.names = time, self._live.equity, names

    def _with_take_profits(self, decided: Decided) -> Decided:
        """One that the last bar reached replaces an order that would stay in."""
        orders, batches = dict(decided.orders), decided.batches
        for symbol in self._in_profit:
            if (held := self._head.names[symbol]["quantity"]) * (own := orders[symbol]).target > 0:
                leaving = Order.of(symbol, -held, 0.0, reported.TAKE_PROFIT)
                orders[symbol] = replace(leaving, contract=own.contract, roll=own.roll)
                batches = [{s: q for s, q in batch.items() if s != symbol} for batch in batches]
                batches[0][symbol], self._head.ordered[symbol] = -held, 0.0
        return Decided(orders, batches, decided.warnings)

    def _restart_backtest(self, error: UserError) -> None:
        """It is there to compare with, and must never keep the live book from trading."""
        self._backtest = None
        self._notes.append(f"the backtest starts again from the live book: {error}")

    def _move(self, symbol: str, time: int) -> Move:
        close, unit = self._feed.closes(symbol, time)[-1], self._live.positions[symbol].unit
        return Move(self._feed.gain(symbol, time), close, unit)

    def _compared(self, fills: Fills, time: int) -> Fills:
        """At the prices of that bar's contracts. Both sides are charged the same for a roll."""

        def moved(symbol: str, fill: Fill) -> Fill:
            return replace(fill, price=fill.price + self._feed.basis(symbol, fill.contract, time))

        return {
            s: [moved(s, f) for f in own if f.quantity and not f.roll] for s, own in fills.items()
        }
