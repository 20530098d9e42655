"""What a policy holds and has decided: one book, or an account for each symbol."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.live.book import KeptBook
from rllib_masked_trading.live.brokers.interface import Action
from rllib_masked_trading.live.position import Position
from rllib_masked_trading.market.orders import Fill, Order
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.policy.request.last_bar import read_time
from rllib_masked_trading.workflows.trade.deciders import Decider, Json
from rllib_masked_trading.workflows.trade.feed import Feed
from rllib_masked_trading.workflows.trade.settings import NotYetError

BOOK = ""  # the key of a book, where accounts have their symbols
Fills = dict[str, list[Fill]]


class Decided(NamedTuple):
    orders: dict[str, Order]  # of each name that has a bar, if only a hold
    batches: list[dict[str, float]]
    warnings: list[str]


class Portfolio:
    def __init__(self, feed: Feed, stored: Mapping[str, Any]) -> None:
        self._feed, self.targets = feed, dict[str, float](stored["targets"])
        self._memory: Json = dict(stored["memory"])  # a recurrent policy's, by book
        self._books = {key: _resumed(feed, key, state) for key, state in stored["books"].items()}

    @classmethod
    def start(cls, feed: Feed, time: int, cash: float) -> Self:
        """Flat at the close of `time`. Accounts share the `cash` equally, as in a backtest."""
        new = cls(feed, {"books": {}, "targets": {}, "memory": {}})
        for key in (keys := [BOOK] if "book" in feed.about else feed.present(time)):
            bars = {s: feed.kept(s, time) for s in ([key] if key else feed.listed(time))}
            new._books[key] = KeptBook(feed.about, bars, cash=cash / len(keys))
        return new

    @property
    def stored(self) -> Json:
        books = {key: book.state for key, book in self._books.items()}
        return copy.deepcopy({"books": books, "targets": self.targets, "memory": self._memory})

    @property
    def equity(self) -> float:
        return math.fsum(book.equity for book in self._books.values())

    @property
    def positions(self) -> dict[str, Position]:
        return {symbol: book[symbol] for book in self._books.values() for symbol in book.symbols}

    @property
    def quantities(self) -> dict[str, float]:
        return {symbol: own.quantity for symbol, own in self.positions.items()}

    def deposit(self, amount: float) -> None:
        """Or withdraw. Accounts share it as they share the equity."""
        equity = self.equity
        for book in self._books.values():
            part = abs(amount) * book.equity / equity if equity > 0 else abs(amount)
            (book.deposit if amount > 0 else book.withdraw)(part)

    def paper_fills(
        self, time: int, targets: Mapping[str, float], actions: Mapping[str, Action]
    ) -> Fills:
        fills: Fills = {}
        for book, bars, own, told in self._moves(time, targets, actions):
            fills |= book.paper_fills(bars, own, **told)
        return fills

    def update(
        self, time: int, targets: Mapping[str, float], actions: Mapping[str, Action], fills: Fills
    ) -> None:
        for book, bars, own, told in self._moves(time, targets, actions):
            made = {symbol: fills[symbol] for symbol in {*bars, *book.symbols} & fills.keys()}
            book.update(bars, own, made, previous=book.funds["last_bar"], **told)

    def reconcile(self, differences: Mapping[str, float]) -> None:
        held = self.quantities
        for symbol, found in differences.items():
            closed = math.isclose(held[symbol], -found)
            held[symbol] = 0.0 if closed else held[symbol] + found
        for book in self._books.values():
            if differences.keys() & set(book.symbols):
                book.reconcile({symbol: held[symbol] for symbol in book.symbols})

    def decide(self, decider: Decider, time: int, stated: Json) -> Decided:
        """`stated` has the request's `universe` and `complete_context`, if any."""
        feed, held = self._feed, [s for s, quantity in self.quantities.items() if quantity]
        windows = feed.windows(time, held)
        shared = stated | {"context": feed.contexts(time, windows) or None}
        if BOOK in self._books:
            request = {"bars": windows, "book": self._books[BOOK].state}
            answer = decider.book(request | shared | {"state": self._memory.get(BOOK) or "new"})
            decisions, batches = answer["decisions"], answer["batches"]
            self._memory = {BOOK: answer["state"]}
        else:
            shared.pop("universe", None)
            decisions = self._each_alone(decider, windows, feed.present(time), shared)
            self._memory |= {symbol: made["state"] for symbol, made in decisions.items()}
            batches = None
        orders = {symbol: _order(made["order"]) for symbol, made in decisions.items()}
        waiting = {} if BOOK in self._books else self.targets  # for their own symbols' next bars
        self.targets = waiting | {symbol: made["target"] for symbol, made in decisions.items()}
        warnings = [f"{s}: {line}" for s, made in decisions.items() for line in made["warnings"]]
        return Decided(orders, batches or [{s: o.signed for s, o in orders.items()}], warnings)

    def _each_alone(
        self, decider: Decider, windows: Json, present: Collection[str], shared: Json
    ) -> dict[str, Json]:
        """A rank needs the other symbols too, which come with no account."""
        deciding = [symbol for symbol in self._books if symbol in present]
        asked, requests = list(windows) if "ranked_symbols" in decider.about else deciding, []
        for symbol in asked:
            requests.append(shared | {"symbol": symbol, "bars": windows[symbol], "state": "new"})
            if symbol in deciding:
                book = self._books[symbol]
                requests[-1]["account"] = book.funds | book[symbol].state
                requests[-1]["state"] = self._memory.get(symbol) or "new"
        results = dict(zip(asked, decider.accounts(requests) if asked else [], strict=True))
        for symbol in deciding:
            if "detail" in results[symbol]:
                raise InputError(symbol, results[symbol]["detail"])
        return {symbol: results[symbol] for symbol in deciding}

    def _moves(
        self, time: int, targets: Mapping[str, float], actions: Mapping[str, Action]
    ) -> Iterator[tuple[KeptBook, Json, dict[str, float], Json]]:
        """Each book that has a bar at `time`, and what its `update` takes."""
        present = self._feed.present(time)
        for key, book in self._books.items():
            if bars := {s: self._feed.kept(s, time, 1)[0] for s in present if key in (BOOK, s)}:
                own = {symbol: targets[symbol] for symbol in book.symbols if symbol in targets}
                acts = {symbol: actions[symbol] for symbol in bars if symbol in actions}
                splits = {symbol: action.split for symbol, action in acts.items()}
                paid = {symbol: action.dividend for symbol, action in acts.items()}
                yield book, bars, own, {"split": splits, "dividend": paid}


def _resumed(feed: Feed, key: str, state: Mapping[str, Any]) -> KeptBook:
    time, bars = read_time(state["last_bar"], "last_bar", "UTC"), {}
    for symbol in {*state["present"], *([] if key else feed.listed(time))}:
        booked = symbol in state["present"]
        if booked and not feed.has(symbol, time):
            if not key and symbol not in feed.symbols:
                continue  # the book and the request say whether it may be left out
            raise NotYetError(
                f"the bars of {symbol} lack that of {iso_time(time)}, at which the state was last "
                "updated; give them from before then"
            )
        bars[symbol] = feed.kept(symbol, time - (not booked))  # less one that came late
    return KeptBook(feed.about, bars, state)


def _order(fields: Json) -> Order:
    return replace(Order(**fields), roll=tuple(map(_order, fields["roll"])))
