"""One step: read the closed bars, book the fills, reconcile, decide and send the orders."""

import hashlib
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from time import monotonic, time_ns
from typing import Any

import numpy as np

from rllib_masked_trading.data.bars import DAY, iso_time, same_interval
from rllib_masked_trading.data.clock import wall_clock
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers.interface import Action, Broker, Setup
from rllib_masked_trading.live.brokers.kinds import open_broker
from rllib_masked_trading.live.brokers.paper import Paper, Rehearsal
from rllib_masked_trading.live.last_bar import Clock, interval_of
from rllib_masked_trading.policy.request.last_bar import read_time
from rllib_masked_trading.workflows.trade import carrying, checks, planning, reading
from rllib_masked_trading.workflows.trade.booking import Bookkeeper
from rllib_masked_trading.workflows.trade.deciders import Decider, Json, PolicySource, open_decider
from rllib_masked_trading.workflows.trade.feed import SPARE, Feed
from rllib_masked_trading.workflows.trade.journal import SENDING, Close, Entry, Head, Journal
from rllib_masked_trading.workflows.trade.link import Link, guarded, microseconds
from rllib_masked_trading.workflows.trade.portfolio import Portfolio, check_kind
from rllib_masked_trading.workflows.trade.router import ACCEPTED, Router
from rllib_masked_trading.workflows.trade.settings import NotYetError, TradeSettings


@dataclass(frozen=True)
class Traded:
    """What a step did. An order has its `symbol`, `side`, `quantity`, `target`, `reason`,
    `stop_price`, `client_id`, `state`, `filled` and `note`."""

    bar: str
    """The last that has closed."""
    equity: float
    """At its close."""
    orders: list[Json]
    """Those that this step sent, in order."""
    open_orders: list[Json]
    """All that are at the broker, or wait to be sent."""
    positions: dict[str, float]
    """At that close."""
    outside: dict[str, float]
    """The broker's other holdings, which are left alone."""
    booked: int
    """How many bars were new."""
    policy: str
    """The fingerprint of the one that decided."""
    notes: list[str]
    seconds_left: float = field(default=0.0, repr=False, compare=False)
    """Until the next bar closes; 0 while an order waits for another's fill."""


class Step:
    def __init__(
        self, source: PolicySource, broker: str | Broker, folder: Path, settings: TradeSettings
    ) -> None:
        self._source, self._broker, self._folder, self._settings = source, broker, folder, settings
        self._notes: list[str] = []
        self._splitting: dict[str, float] = {}  # the ratios of splits that come after the last bar
        self._booked, self._wake, self._began = 0, 0, monotonic()

    def run(self, journal: Journal, elapsed: int = 0) -> Traded:
        """`elapsed` microseconds have passed since `--now`."""
        settings, stored = self._settings, journal.head()
        if not stored and settings.flatten:
            raise UserError(f"{self._folder} has no book to flatten; check --state")
        decider = None if stored else open_decider(self._source, settings.allow_imports)
        self._open(journal, stored, decider, elapsed)
        head, router = self._head, self._router
        if not self._on_paper:
            router.sync()
        try:
            self._catch_up(
                decider or open_decider(self._source, settings.allow_imports), not stored
            )
        except UserError as error:  # an exit needs neither bars nor a policy
            if not settings.flatten or self._on_paper:
                raise
            self._notes.append(f"no more bars were booked: {error}")
            self._open(journal, journal.head(), None, elapsed)
            head, router, self._booked = self._head, self._router, 0
        if not self._booked:
            self._within_a_bar()
        with journal.together() if self._on_paper else nullcontext():
            if head.flat:
                router.flatten()
            router.dispatch(self._splitting, self._caps())
        if router.capped:
            raise UserError(
                f"{router.capped[0]}, so {len(router.capped)} order(s) were held back and "
                f"{len(router.sent)} sent. To send them, raise the cap and call again"
            )
        return self._result()

    def _open(
        self, journal: Journal, stored: Head | None, decider: Decider | None, elapsed: int
    ) -> None:
        settings, given = self._settings, self._broker
        if stored:
            interval, zone, symbols = stored.interval, stored.timezone, tuple(stored.names)
        else:
            assert decider
            first = None if "book" in decider.about else next(iter(settings.symbols or ()), None)
            interval, zone = interval_of(decider.about, first), decider.about["timezone"]
            symbols = tuple(settings.symbols or decider.about.get("universe", ()))
        setup = Setup(timedelta(microseconds=interval), settings.live, self._folder, zone, symbols)
        broker = given if isinstance(given, Broker) else guarded("open", open_broker, given, setup)
        name = given if isinstance(given, str) else type(given).__name__
        _check_money(broker, name, stored, settings)
        self._on_paper = isinstance(broker, Paper)
        self._has_bars = type(broker).bars is not Broker.bars
        self._link = Link(Rehearsal(broker) if settings.dry_run and not self._on_paper else broker)
        self._now = time_ns() // 1000
        if settings.now is not None:
            self._now = read_time(settings.now, "--now", zone) + elapsed
        if not stored:
            assert decider
            place = "" if self._on_paper else str(self._folder.resolve())
            cash = settings.cash or decider.about["account"]["cash"]
            mark = hashlib.sha256(place.encode()).hexdigest()[:16]
            stored = Head(mark, name, broker.real_money, interval, zone, cash)
            there = None if settings.accept_positions else self._link.cash()
            if there is not None and there < cash:
                raise UserError(
                    f"the book would start with {cash:,.2f}, and the broker has {there:,.2f}; "
                    "give what it may trade with as --cash"
                )
        self._journal, self._head = journal, stored
        self._router = Router(journal, self._link, stored, settings, self._now)

    def _catch_up(self, decider: Decider, is_new: bool) -> None:
        head, settings, router = self._head, self._settings, self._router
        feed, clock = self._read(decider, is_new)
        times = self._new_times(feed, clock, is_new)
        self._wake = clock.next_close(feed.times[-1])
        actions = self._actions(feed, clock, times)
        if not times:
            return
        if not self._on_paper:  # what is left of an order would otherwise be ordered twice
            moved = {symbol for time in times for symbol in feed.present(time)}
            open_ones = [e for e in router.entries if e.symbol in moved and not e.has_ended]
            router.cancel([e for e in open_ones if e.stop_price is None or e.filled])
        keeper = self._bookkeeper(feed, clock, decider, times[0], is_new, actions)
        stated: Json = {}
        if head.symbols:
            stated["universe"] = feed.listed(times[-1])
        if settings.allow_gaps:
            stated["complete_context"] = list(decider.about.get("context", ()))
        for time in times:
            is_last, router.sent = time == times[-1], []
            with self._journal.together():
                close = Close(time, head.policy, head.cash, head.cash)
                if not is_new:
                    close = keeper.book(time, actions.get(time, {}), is_last, settings.cash)
                keeper.note(time)
                if is_last and (differences := router.differences(self._splitting)):
                    self._notes += [f"took {q:+.10g} {s} as found" for s, q in differences.items()]
                    keeper.accept(differences, time)
                decided = keeper.decide(decider, time, stated)
                if is_last:
                    head.flat = (head.flat or settings.flatten) and not settings.resume
                head.ordered = keeper.live.targets | dict.fromkeys(
                    head.names if head.flat else (), 0
                )
                head.day, head.caps = (
                    _day_of(time, feed.about),
                    planning.caps(feed.about, head.equity),
                )
                if head.flat and self._on_paper and not is_last:
                    router.flatten()
                elif not head.flat and (is_last or self._on_paper):
                    planning.plan(router, head, keeper.with_exits(decided), self._on_paper)
                close.warnings = "\n".join(decided.warnings)
                self._journal.add(close)
                keeper.store()
                self._journal.save_head(head)
                if self._on_paper and not is_last:
                    router.dispatch((), self._caps())
                    self._notes += [f"{iso_time(time)}: {line}" for line in router.capped]
            self._booked += 1
        self._notes += decided.warnings

    def _read(self, decider: Decider, is_new: bool) -> tuple[Feed, Clock]:
        head, settings, about = self._head, self._settings, decider.about
        is_book, source = "book" in about, settings.bars
        if not is_new:
            check_kind(head.portfolio, about)
        held = {symbol for symbol, own in head.names.items() if own["quantity"] or not is_book}
        held |= {entry.symbol for entry in self._router.entries}
        if held and not is_book and (more := {*(settings.symbols or ())} - held):
            raise UserError(f"this state has no account for {min(more)}; start another for it")
        head.symbols = sorted({*settings.symbols, *held}) if settings.symbols else head.symbols
        if source is None and self._has_bars:
            symbols = head.symbols or sorted({*about.get("universe", ()), *held})
            if not symbols:
                raise UserError("say what to trade with --symbols, as the broker names it")
            since = self._now - head.interval if is_new else min(head.bar, self._now)
            since = min([since, *(head.names[symbol]["time"] for symbol in held)])
            needed = (about["lookback"] + SPARE) * (1 + 2 * ("ranked_symbols" in about))
            source = reading.download(
                lambda *span: self._link.bars(symbols, *span),
                *(since, self._now, needed, head.interval),
            )
        alone = list(head.names or head.symbols or ())
        name = alone[0] if len(alone) == 1 and not is_book else None
        bars = reading.read_latest(decider, settings, source, head.symbols or (), name)
        clock = Clock.of(about, None if is_book else bars.symbols[0])
        if not (is_new or same_interval(clock.interval, head.interval)):
            raise UserError("this policy has bars of another length than the state; start another")
        if session := settings.session_close or about.get("limits", {}).get("session_close"):
            clock = clock._replace(calendars=(), bell=(session, about["rules"]["timezone"]))
        head.interval = clock.interval
        return Feed(bars, about, clock, self._now, self._on_paper), clock

    def _new_times(self, feed: Feed, clock: Clock, is_new: bool) -> list[int]:
        head, settings = self._head, self._settings
        if not feed.times:
            raise NotYetError(f"no bar has closed by {iso_time(self._now)}")
        if not is_new and feed.times[-1] < head.bar:
            raise NotYetError(
                f"the state stands at the bar of {iso_time(head.bar)}, and the last that is given "
                f"and has closed is of {iso_time(feed.times[-1])}; check the bars and the clock"
            )
        times = feed.times[-1:] if is_new else [time for time in feed.times if time > head.bar]
        if not settings.flatten:
            checks.check_fresh(feed.times[-1], clock, self._now, settings.max_bar_age)
        if times and not (settings.allow_gaps or settings.flatten):
            steps = feed.times[-feed.about["lookback"] :] if is_new else [head.bar, *times]
            checks.check_steps(steps, clock)
            checks.check_names(feed, feed.about)
            checks.check_unchanged(feed, head.names)
        return times

    def _actions(self, feed: Feed, clock: Clock, times: list[int]) -> dict[int, dict[str, Action]]:
        """The broker's, by the bar that opens without them."""
        last = feed.times[-1]
        found: dict[int, dict[str, Action]] = {}
        since = clock.closes(self._head.bar if self._head.names else last)
        for action in self._link.actions(feed.listed(last), since, clock.next_close(last)):
            time, symbol = microseconds(action.time), action.symbol
            own = (t for t in times if t in feed.until(symbol, t)[-1:] and time < clock.closes(t))
            if since <= time < clock.next_close(last):
                if (bar := next(own, None)) is not None:
                    other = found.setdefault(bar, {}).get(symbol, Action(symbol, action.time))
                    both = other.split * action.split, other.dividend + action.dividend
                    found[bar][symbol] = Action(symbol, action.time, *both)
                elif action.split != 1:
                    self._splitting[symbol] = action.split
        return found

    def _bookkeeper(
        self,
        feed: Feed,
        clock: Clock,
        decider: Decider,
        first: int,
        is_new: bool,
        actions: Mapping[int, dict[str, Action]],
    ) -> Bookkeeper:
        head, levels = self._head, carrying.Levels(feed.about)
        portfolios = [own for own in (head.portfolio, head.backtest) if own]
        if head.policy not in ("", decider.about["fingerprint"]):
            self._notes.append(
                f"policy {decider.about['fingerprint']} took over from {head.policy}"
            )
            for stored in portfolios:
                carrying.take_over(stored, levels)
            head.ordered = levels.of(head.ordered)
        head.policy = decider.about["fingerprint"]
        found = {s: feed.restated(s, own["time"], own["closes"]) for s, own in head.names.items()}
        changes = {symbol: change for symbol, change in found.items() if change}
        for stored in portfolios:
            carrying.restate(stored, changes, feed.about)
        for own in actions.values():  # or they would count twice
            for symbol in own.keys() & changes.keys():
                del own[symbol]
        live = Portfolio.start(feed, first, head.cash) if is_new else None
        parts = self._journal, self._router, head, feed, clock, levels
        return Bookkeeper(*parts, live, self._on_paper, self._notes)

    def _within_a_bar(self) -> None:
        """No bar is new, so the positions are only checked."""
        head, settings, router = self._head, self._settings, self._router
        differences = router.differences(self._splitting)
        with self._journal.together():
            for symbol, found in differences.items():
                router.record(symbol, found, 0.0, ACCEPTED, state="filled", filled=found)
                self._notes.append(f"took {found:+.10g} {symbol} as found")
            if head.flat != (flat := (head.flat or settings.flatten) and not settings.resume):
                head.flat = flat
                head.ordered |= dict.fromkeys(head.names if flat else (), 0.0)
                self._journal.save_head(head)
        if settings.cash not in (None, head.cash):
            self._notes.append("--cash takes effect in a call that books a bar; give it then")

    def _caps(self) -> tuple[float, float]:
        """Paper has none unless it is given some, so that it stays the backtest."""
        order, turnover = (math.inf, math.inf) if self._on_paper else self._head.caps
        return self._settings.max_order or order, self._settings.max_turnover or turnover

    def _result(self) -> Traded:
        head, router = self._head, self._router
        failed = [
            e for e in router.entries if e.state in ("rejected", "skipped") and e.bar == head.bar
        ]
        notes = [f"the order for {e.symbol} was {e.state}: {e.note}" for e in failed]
        if head.flat:
            notes.append("the book is closed, and stays flat until --resume")
        busy = router.is_waiting or any(entry.state == SENDING for entry in router.entries)
        left = (self._wake - self._now) / 1e6 - (monotonic() - self._began)
        return Traded(
            bar=iso_time(head.bar),
            equity=head.equity,
            orders=[_shown(entry) for entry in router.sent],
            open_orders=[_shown(entry) for entry in router.entries if not entry.has_ended],
            positions={s: own["quantity"] for s, own in head.names.items() if own["quantity"]},
            outside=router.outside,
            booked=self._booked,
            policy=head.policy,
            notes=self._notes + notes,
            seconds_left=0.0 if busy else left,
        )


def _check_money(broker: Broker, name: str, stored: Head | None, settings: TradeSettings) -> None:
    if broker.real_money and not settings.live:
        raise UserError(f"{name} trades real money, which needs --live")
    if broker.real_money and settings.now is not None:
        raise UserError("--now would trade real money on past bars; leave it out")
    if broker.real_money and not (stored or settings.cash):
        raise UserError("say how much real money this book may trade with, as --cash")
    if stored and (stored.broker, stored.real_money) != (name, broker.real_money):
        money = "real money" if stored.real_money else "no real money"
        raise UserError(
            f"this state trades through {stored.broker}, with {money}; give another broker or "
            "account a --state of its own"
        )


def _day_of(time: int, about: Mapping[str, Any]) -> int:
    return time - int(wall_clock(np.array([time]), about["rules"]["timezone"])[0] % DAY)


def _shown(entry: Entry) -> Json:
    side = {"side": "buy" if entry.quantity > 0 else "sell", "quantity": abs(entry.quantity)}
    keys = ("target", "reason", "stop_price", "client_id", "state", "note")
    rest = {key: getattr(entry, key) for key in keys} | {"filled": abs(entry.filled)}
    return {"symbol": entry.symbol, **side, **rest}
