"""Orders on their way to a broker. Each is in the journal before it is sent, and is looked up
before it is sent again, so a step may end at any point."""

import hashlib
import itertools
import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers.interface import RejectedError
from rllib_masked_trading.market.orders import ROLL
from rllib_masked_trading.workflows.trade.journal import (
    OPEN,
    PLANNED,
    SENDING,
    SKIPPED,
    Entry,
    Head,
    Journal,
)
from rllib_masked_trading.workflows.trade.link import Link
from rllib_masked_trading.workflows.trade.settings import NotYetError, TradeSettings

FLATTEN, ACCEPTED, STOP = "flatten", "accepted", "stop_loss"  # reasons of its own
PAUSES = (0.25, 0.5, 1, 2, 4, 8)  # seconds between looks at an order; brokers limit their rate
CANCEL_SECONDS = 5  # that a cancel gets, whatever `wait` is
LOOKS = 3  # at the positions, since an order may fill between its status and them
FAR = 3  # times the closes around it, from which a fill's price is not believed
KEPT = 0.99  # of what an order has filled, at least, once a fee in kind is known
SAME = 1e-6  # the share by which two quantities may differ


def _looks(seconds: float) -> Iterator[int]:
    """Counts from 0: at once, and then ever more slowly until the `seconds` have passed."""
    deadline = time.monotonic() + seconds
    for look in itertools.count():
        yield look
        if (left := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(PAUSES[min(look, len(PAUSES) - 1)], left))


class Router:
    def __init__(
        self, journal: Journal, link: Link, head: Head, settings: TradeSettings, now: int
    ) -> None:
        self.journal, self.link, self.head = journal, link, head
        self.settings, self.now = settings, now
        self.entries = journal.entries("booked IS NULL")
        self.sent: list[Entry] = []  # by this call
        self.capped: list[str] = []  # why each order that is held back is
        self.outside: dict[str, float] = {}  # the broker's holdings that are not the book's
        self.excess: dict[str, float] = {}  # by which it holds more: dust, or a split's new shares

    def record(
        self, symbol: str, quantity: float, target: float, reason: str, **rest: Any
    ) -> Entry:
        """The same decision gets the same ids, even if the state has been lost."""
        head, count = self.head, self.journal.count(self.head.bar)
        key = f"{head.id} {head.bar} {count} {symbol} {quantity > 0} {reason}"
        client_id = "mt" + hashlib.sha256(key.encode()).hexdigest()[:18]
        entry = Entry(client_id, head.bar, symbol, quantity, target, reason, self.now, **rest)
        self.journal.add(entry)
        self.entries.append(entry)
        return entry

    def accept(self, differences: Mapping[str, float]) -> list[Entry]:
        """Record what the broker holds beyond the book, as orders that have filled."""
        each = differences.items()
        return [self.record(s, q, 0.0, ACCEPTED, state="filled", filled=q) for s, q in each]

    def mark_booked(self, entries: Iterable[Entry], bar: int) -> None:
        for entry in entries:
            self.journal.change(entry, booked=bar)
        self.entries = [entry for entry in self.entries if entry.booked is None]

    def held(self, symbol: str) -> float:
        """With the fills that the book has yet to enter."""
        parts = [self.head.names[symbol]["quantity"], *(e.filled for e in self._of(symbol))]
        return 0.0 if abs(total := sum(parts)) <= SAME * max(map(abs, parts)) else total

    def tradable(self, symbol: str, quantity: float) -> float:
        close = self.head.names[symbol]["closes"][-1]
        return self.link.tradable(symbol, quantity, close) if quantity else 0.0

    def is_mispriced(self, entry: Entry, *later_closes: float) -> bool:
        """As in pence for pounds. That would change the equity, and so each later order's size."""
        if not (entry.price and (own := self.head.names.get(entry.symbol))):
            return False
        closes = own["closes"][-1], *later_closes
        return not min(closes) / FAR < entry.price < max(closes) * FAR

    def sync(self) -> None:
        for entry in self.entries:
            is_unsure = entry.state in (SENDING, OPEN) or self.is_mispriced(entry)
            lost = is_unsure and not self._look_up(entry)
            if lost and entry.state == SENDING and (wait := self.link.venue.doubt_seconds):
                time.sleep(wait)  # it may still be on its way
                self._look_up(entry)

    def cancel(self, entries: Collection[Entry]) -> None:
        """Returns only when none of them can fill any more."""
        for entry in entries:
            if entry.state == OPEN:
                self.link.cancel(entry)
            elif not entry.has_ended:
                self.journal.change(entry, state=SKIPPED, note="it was not sent in its bar")
        patience = max(self.settings.wait, CANCEL_SECONDS) * (not self.link.venue.keeps_batches)
        for _ in _looks(patience):
            for entry in entries:
                if entry.state == OPEN:
                    self._look_up(entry)
            if not (left := [f"{e.client_id} ({e.symbol})" for e in entries if e.state == OPEN]):
                return
        raise NotYetError(
            f"the broker has not yet said that {', '.join(left[:3])} is filled or cancelled, and "
            "nothing more is ordered until it does"
        )

    def differences(self, splitting: Mapping[str, float]) -> dict[str, float]:
        """The broker's positions less the book's, where no order and no split that has come since
        the last close explains that. Refused, unless the user accepts them."""
        for _ in range(LOOKS):
            if (theirs := self.link.positions()) is None:
                return {}
            self.outside = {s: q for s, q in theirs.items() if s not in self.head.names}
            found = {s: (theirs.get(s, 0.0), self.held(s)) for s in self.head.names}
            found = {s: own for s, own in found.items() if not self._agree(s, *own, splitting)}
            if not found or not any(entry.state in (SENDING, OPEN) for entry in self.entries):
                break
            self.sync()
        if found and not self.settings.accept_positions:
            symbol, (there, here) = min(found.items())
            others = f" (as do {listing(sorted(found)[1:])})" if len(found) > 1 else ""
            raise UserError(
                f"the broker's position in {symbol} differs{others}: it holds {there:.10g} and the "
                f"book {here:.10g}, and no order explains that. To take the broker's, pass "
                "--accept-positions"
            )
        return {symbol: there - here for symbol, (there, here) in found.items()}

    def flatten(self) -> None:
        """Put exits in place of all other orders."""
        self.cancel([e for e in self.entries if e.reason != FLATTEN and not e.has_ended])
        with self.journal.together():
            for symbol, own in self.head.names.items():
                held = self.held(symbol) * all(entry.has_ended for entry in self._of(symbol))
                if quantity := held and self.tradable(symbol, -held - self.excess.get(symbol, 0.0)):
                    value, contract = abs(quantity) * own["value"], self._contract(symbol)
                    rest = {"value": value, "contract": contract}
                    self.record(symbol, quantity, 0.0, FLATTEN, reduces=True, **rest)

    def dispatch(self, splitting: Collection[str], caps: tuple[float, float]) -> None:
        """Send what is ready, and wait a while for the fills that the rest depend on."""
        for look in _looks(self.settings.wait):
            for entry in self._orders() if look else ():
                if entry.state == OPEN:
                    self._look_up(entry)
            self.capped = []
            for entry in sorted(self._orders(), key=lambda entry: (entry.bar, entry.batch)):
                if entry.state in (PLANNED, SENDING) and self._is_ready(entry, splitting, caps):
                    self._send(entry)
            if self.link.venue.has_stops:
                self._rest_stops(splitting)
            if not self.is_waiting:
                return

    @property
    def is_waiting(self) -> bool:
        """Whether an order or a stop is to follow one that is open."""
        broker, orders = self.link.venue, self._orders()
        if broker.keeps_batches or not (sent := [e for e in orders if e.state == OPEN]):
            return False
        guarded = broker.has_stops and any(self.head.names[e.symbol]["stops"][1] for e in sent)
        return guarded or any(e.state == PLANNED and self._awaited(e) for e in orders)

    def _orders(self, symbol: str | None = None) -> list[Entry]:
        entries = self.entries if symbol is None else self._of(symbol)
        return [e for e in entries if e.stop_price is None and e.reason != ACCEPTED]

    def _of(self, symbol: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.symbol == symbol]

    def _contract(self, symbol: str) -> str | None:
        """In which a future is held now."""
        opened = (e.contract for e in reversed(self._of(symbol)) if e.filled and not e.reduces)
        return next(opened, None) or self.head.names[symbol]["contracts"][0]

    def _stops(self, symbol: str) -> list[Entry]:
        return [entry for entry in self._of(symbol) if entry.stop_price is not None]

    def _look_up(self, entry: Entry) -> bool:
        """Whether the broker has it."""
        if found := self.link.status(entry):
            self._update(entry, found)
        elif entry.state == OPEN and entry not in self.sent:
            if not self.settings.accept_positions:
                raise UserError(
                    f"the broker took the order {entry.client_id} for {entry.symbol}, and no "
                    "longer knows it. If this is the right account, pass --accept-positions"
                )
            self.journal.change(entry, state="cancelled", note="the broker no longer knew it")
        return bool(found)

    def _update(self, entry: Entry, found: Mapping[str, Any]) -> None:
        """A fill that is no longer reported, as when a desk begins a new file, would be ordered
        again."""
        if abs(found["filled"]) >= KEPT * abs(entry.filled) or self.settings.accept_positions:
            self.journal.change(entry, **found)
        elif found["state"] != OPEN:
            raise UserError(
                f"the broker had filled {entry.filled:.10g} of the order {entry.client_id} for "
                f"{entry.symbol}, and now says {found['filled']:.10g}. If that is right, pass "
                "--accept-positions"
            )

    def _agree(self, symbol: str, there: float, here: float, splits: Mapping[str, float]) -> bool:
        if math.isclose(there, here, rel_tol=SAME):
            return True
        new_shares = self.head.names[symbol]["quantity"] * (splits.get(symbol, 1) - 1)
        has_split = new_shares and abs(there - here - new_shares) < 1
        if has_split or self.tradable(symbol, there - here) == 0:
            self.excess[symbol] = there - here
            return True
        rests = (e.quantity - e.filled for e in self._orders(symbol) if e.state == OPEN)
        return any(0 < (there - here) / rest <= 1 + SAME for rest in rests if rest)

    def _awaited(self, entry: Entry) -> list[Entry]:
        """Those of its bar that have yet to fill first: of earlier batches, or of its name."""
        if entry.reason == FLATTEN:
            return []
        own = [other for other in self._orders() if other.bar == entry.bar]
        first = own[: own.index(entry)]
        before = [e for e in first if e.batch < entry.batch or e.symbol == entry.symbol]
        return [other for other in before if other.state != "filled"]

    def _is_ready(
        self, entry: Entry, splitting: Collection[str], caps: tuple[float, float]
    ) -> bool:
        awaited = self._awaited(entry)
        if failed := [other for other in awaited if other.has_ended]:
            return self._skip(entry, f"it follows one for {failed[0].symbol}, which did not fill")
        if entry.symbol in splitting and entry.reason != FLATTEN:
            return self._skip(entry, "a split comes first")
        if any(e.state != OPEN or not self.link.venue.keeps_batches for e in awaited):
            return False
        if problem := self._over_a_cap(entry, *caps):
            self.capped.append(problem)
            return False
        self.cancel([stop for stop in self._stops(entry.symbol) if not stop.has_ended])
        own = self._of(entry.symbol)
        unseen = own[own.index(entry) :] if entry.reason == FLATTEN else own  # when it was sized
        if any(e.filled and (e.stop_price or e.reason == ACCEPTED) for e in unseen):
            return self._skip(entry, "its position has changed since the close")
        return True

    def _skip(self, entry: Entry, why: str) -> bool:
        self.journal.change(entry, state=SKIPPED, note=why)
        return False

    def _over_a_cap(self, entry: Entry, order: float, turnover: float) -> str | None:
        if entry.reduces or entry.reason == ROLL:
            return None
        what = f"the order for {entry.symbol}, worth {entry.value:,.2f},"
        if entry.value > order:
            return f"{what} is over the cap of {order:,.2f} (--max-order)"
        if turnover < math.inf:
            today = self.journal.entries("bar >= ? AND stop_price IS NULL", self.head.day)
            if entry.value + sum(e.committed for e in today if e.value) > turnover:
                return f"{what} would pass the day's cap of {turnover:,.2f} (--max-turnover)"
        return None

    def _send(self, entry: Entry) -> None:
        if self._look_up(entry):
            return
        self.journal.change(entry, state=SENDING)
        self.sent.append(entry)
        try:
            self.link.send(entry)
        except RejectedError as error:
            if not self._look_up(entry):  # it may be refusing a second copy of one that was slow
                self.journal.change(entry, state="rejected", note=str(error))
            return
        self.journal.change(entry, state=OPEN)
        self._look_up(entry)

    def _rest_stops(self, splitting: Collection[str]) -> None:
        """One for each position that no order is changing. One that the broker has refused or has
        begun to fill in this bar is left to the next close."""
        for symbol in self.head.names:
            stops, wanted = self._stops(symbol), self._wanted_stop(symbol)
            if symbol in splitting or any(e.filled or e.state == "rejected" for e in stops):
                continue
            standing = [stop for stop in stops if not stop.has_ended]
            same = [stop for stop in standing if wanted and wanted.items() <= vars(stop).items()]
            self.cancel([stop for stop in standing if stop not in same])
            if wanted and not same and not any(stop.filled for stop in stops):
                same = [self.record(symbol, target=0.0, reason=STOP, reduces=True, **wanted)]
            for stop in same:
                if stop.state in (PLANNED, SENDING):
                    self._send(stop)

    def _wanted_stop(self, symbol: str) -> dict[str, Any] | None:
        own, held, orders = self.head.names[symbol], self.held(symbol), self._orders(symbol)
        if self.head.flat or any(entry.state in (SENDING, OPEN) for entry in orders):
            return None
        if self._contract(symbol) != own["contracts"][1]:  # its price is that of the next one
            return None
        price, after = own["stops"]
        bought = [entry for entry in orders if entry.filled * held > 0 and entry.reason != ROLL]
        if held * own["quantity"] <= 0:  # a new position's stop follows the price that it got
            price = after and bought and after * bought[-1].price / own["closes"][-1]
        elif bought:
            price = after or price
        quantity = price and self.tradable(symbol, -held)
        wanted = {"quantity": quantity, "stop_price": price, "contract": own["contracts"][1]}
        return wanted if quantity else None
