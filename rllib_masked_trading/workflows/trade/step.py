"""One step: read the closed bars, book the fills, reconcile, decide and send the orders."""

import hashlib
import math
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from time import monotonic, time_ns

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers.interface import Broker, Setup
from rllib_masked_trading.live.brokers.kinds import open_broker
from rllib_masked_trading.live.brokers.paper import Rehearsal
from rllib_masked_trading.live.clock import interval_of
from rllib_masked_trading.policy.request.last_bar import read_time
from rllib_masked_trading.workflows.trade import carrying, checks, planning, reading
from rllib_masked_trading.workflows.trade.booking import Bookkeeper
from rllib_masked_trading.workflows.trade.deciders import Decider, Json, PolicySource, open_decider
from rllib_masked_trading.workflows.trade.feed import Feed
from rllib_masked_trading.workflows.trade.journal import OPEN, Close, Entry, Head, Journal
from rllib_masked_trading.workflows.trade.link import Link, guarded
from rllib_masked_trading.workflows.trade.result import Traded
from rllib_masked_trading.workflows.trade.router import Router
from rllib_masked_trading.workflows.trade.settings import TradeSettings

BUSY_SECONDS = 15  # to the next step, while an order or a stop waits for a fill


class Step:
    def __init__(
        self, source: PolicySource, broker: str | Broker, folder: Path, settings: TradeSettings
    ) -> None:
        self._source, self._broker, self._folder, self._settings = source, broker, folder, settings
        self._notes: list[str] = []
        self._splitting: dict[str, float] = {}  # the ratios of splits that come after the last bar
        self._booked = self._next_close = 0

    def run(self, journal: Journal, elapsed: int = 0) -> Traded:
        """`elapsed` microseconds have passed since `--now`."""
        settings, stored, began = self._settings, journal.head(), monotonic()
        if not stored and settings.flatten:
            raise UserError(f"{self._folder} has no book to flatten; check --state")
        decider = None if stored else open_decider(self._source, settings.allow_imports)
        self._open(journal, stored, decider.about if decider else {}, elapsed)
        if not self._on_paper:
            self._router.sync()
        try:
            self._catch_up(decider or open_decider(self._source, settings.allow_imports))
        except UserError as error:  # an exit needs neither bars nor a policy
            if not settings.flatten or self._on_paper:
                raise
            self._notes.append(f"no more bars were booked: {error}")
            self._open(journal, journal.head(), {}, elapsed)  # less what was rolled back
            self._booked = 0
        if not self._booked:
            self._within_a_bar()
        router = self._router
        with journal.together() if self._on_paper else nullcontext():
            self._send()
        if router.capped:
            raise UserError(
                f"{router.capped[0]}, so {len(router.capped)} order(s) were held back and "
                f"{len(router.sent)} sent. To send them, raise the cap and call again"
            )
        left = (self._next_close - router.now) / 1e6 - (monotonic() - began)
        left = min(left, BUSY_SECONDS) if router.is_waiting else left
        return Traded.of(router, self._booked, self._notes, left)

    def _open(self, journal: Journal, head: Head | None, about: Json, elapsed: int) -> None:
        """With no `head`, `about` describes the policy that starts one."""
        settings, given = self._settings, self._broker
        if head:
            interval, zone, symbols = head.interval, head.timezone, tuple(head.names)
        else:
            first = next(iter(settings.symbols or ()), None)
            interval, zone = interval_of(about, first), about["timezone"]
            symbols = tuple(settings.symbols or about.get("universe", ()))
        setup = Setup(timedelta(microseconds=interval), settings.live, self._folder, zone, symbols)
        broker = given if isinstance(given, Broker) else guarded("open", open_broker, given, setup)
        name = given if isinstance(given, str) else type(given).__name__
        checks.check_money(broker.real_money, name, head, settings)
        now = time_ns() // 1000
        if settings.now is not None:
            now = read_time(settings.now, "--now", zone) + elapsed
        link = Link(broker, Rehearsal(setup, broker) if settings.dry_run else broker)
        self._on_paper = link.on_paper
        if not head:
            place = "" if self._on_paper else str(self._folder.resolve())
            mark, cash = hashlib.sha256(place.encode()).hexdigest()[:16], about["account"]["cash"]
            head = Head(mark, name, broker.real_money, interval, zone, settings.cash or cash)
            if not settings.accept_positions:
                checks.check_cash(head.cash, link.cash())
        self._journal, self._head = journal, head
        self._router = Router(journal, link, head, settings, now)

    def _catch_up(self, decider: Decider) -> None:
        head, settings, router, about = self._head, self._settings, self._router, decider.about
        checks.check_policy(head, about)
        feed = reading.read_feed(decider, router)
        head.interval = feed.clock.interval
        times = checks.new_times(feed, head, settings, router.now)
        self._next_close = feed.clock.next_close(feed.times[-1])
        actions, self._splitting = carrying.corporate_actions(feed, router.link, head, times)
        if not times:
            return
        if not self._on_paper:
            moved = {symbol for time in times for symbol in feed.present(time)}
            router.cancel([entry for entry in router.entries if _has_expired(entry, moved)])
        self._notes += carrying.carry_over(head, feed, actions)
        keeper = Bookkeeper(router, feed, times[0], self._notes)
        for time in times:
            with self._journal.together():
                close = keeper.book(time, actions.get(time, {}), time == times[-1])
                self._decide(keeper, decider, feed, close, time == times[-1])
            self._booked += 1

    def _decide(
        self, keeper: Bookkeeper, decider: Decider, feed: Feed, close: Close, is_last: bool
    ) -> None:
        """At a bar that has just been booked. Only paper can still trade one that is past."""
        head, settings, router = self._head, self._settings, self._router
        if is_last:
            keeper.accept(self._differences())
            head.flat = (head.flat or settings.flatten) and not settings.resume
        stated: Json = {"universe": feed.listed(head.bar)} if head.symbols else {}
        if settings.allow_gaps:
            stated["complete_context"] = list(decider.about.get("context", ()))
        decided = keeper.decide(decider, stated)
        head.day, head.caps = planning.caps(feed.about, head)
        if not head.flat and (is_last or self._on_paper):
            planning.plan(router, decided)
        close.warnings = "\n".join(decided.warnings)
        self._journal.add(close)
        self._journal.save_head(head)
        if is_last:
            self._notes += decided.warnings
        elif self._on_paper:
            self._send()
            self._notes += [f"{iso_time(head.bar)}: {line}" for line in router.capped]
            router.sent = []

    def _within_a_bar(self) -> None:
        """No bar is new, so the positions are only checked."""
        head, settings, differences = self._head, self._settings, self._differences()
        with self._journal.together():
            self._router.accept(differences)
            if head.flat != (flat := (head.flat or settings.flatten) and not settings.resume):
                head.flat = flat
                head.ordered |= dict.fromkeys(head.names if flat else (), 0.0)
                self._journal.save_head(head)
        if settings.cash not in (None, head.cash):
            self._notes.append("--cash takes effect in a call that books a bar; give it then")

    def _differences(self) -> dict[str, float]:
        found = self._router.differences(self._splitting)
        self._notes += [f"took {more:+.10g} {symbol} as found" for symbol, more in found.items()]
        return found

    def _send(self) -> None:
        """Paper has no caps unless it is given some, so that it stays the backtest."""
        order, turnover = (math.inf, math.inf) if self._on_paper else self._head.caps
        caps = self._settings.max_order or order, self._settings.max_turnover or turnover
        if self._head.flat:
            self._router.flatten()
        self._router.dispatch(self._splitting, caps)


def _has_expired(entry: Entry, moved: set[str]) -> bool:
    """At a new bar of the names that `moved`, or what is left of it would be ordered twice. A stop
    rests until it begins to fill."""
    if entry.has_ended or (entry.stop_price and not entry.filled):
        return False
    return entry.symbol in moved or entry.state != OPEN
