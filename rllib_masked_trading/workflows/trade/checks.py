"""What keeps a step from trading: real money unasked, the wrong state, a stale or missing bar."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from rllib_masked_trading.data.bars import duration, iso_time, same_interval
from rllib_masked_trading.data.clock import read_duration
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.clock import Clock, interval_of
from rllib_masked_trading.policy.saved.spacing import LONG
from rllib_masked_trading.workflows.trade.deciders import Json
from rllib_masked_trading.workflows.trade.feed import Feed
from rllib_masked_trading.workflows.trade.journal import Head
from rllib_masked_trading.workflows.trade.portfolio import BOOK
from rllib_masked_trading.workflows.trade.settings import NotYetError, TradeSettings

CORRECTION = 0.05  # the most by which a feed may quietly change a close that was booked
_ALLOW = "If the market had none, pass --allow-gaps"
_NAME_IT = "or name its holidays with a calendar, such as --set data.calendar=XNYS"


def check_money(is_real: bool, broker: str, head: Head | None, settings: TradeSettings) -> None:
    if is_real and not settings.live:
        raise UserError(f"{broker} trades real money, which needs --live")
    if is_real and settings.now is not None:
        raise UserError("--now would trade real money on past bars; leave it out")
    if is_real and not (head or settings.cash):
        raise UserError("say how much real money this book may trade with, as --cash")
    if head and (head.broker, head.real_money) != (broker, is_real):
        money = "real money" if head.real_money else "no real money"
        raise UserError(
            f"this state trades through {head.broker}, with {money}; give another broker or "
            "account a --state of its own"
        )


def check_cash(wanted: float, there: float | None) -> None:
    if there is not None and there < wanted:
        raise UserError(
            f"the book would start with {wanted:,.2f}, and the broker has {there:,.2f}; give what "
            "it may trade with as --cash"
        )


def check_policy(head: Head, about: Json) -> None:
    """That it can take over the state, if there is one."""
    if not head.portfolio:
        return
    advice = "--flatten this state with its own policy, and start another"
    if (BOOK in head.portfolio["books"]) != ("book" in about):
        raise UserError(f"a book and separate accounts cannot take over from each other; {advice}")
    if not same_interval(interval_of(about, min(head.names)), head.interval):
        raise UserError(f"this policy has bars of another length; {advice}")


def new_times(feed: Feed, head: Head, settings: TradeSettings, now: int) -> list[int]:
    """Of the bars that have closed since the head's; for a new one, the last."""
    if not feed.times:
        raise NotYetError(f"no bar has closed by {iso_time(now)}")
    last, is_new = feed.times[-1], not head.portfolio
    if not is_new and last < head.bar:
        raise NotYetError(
            f"the state was last updated at the bar of {iso_time(head.bar)}, and the last that is "
            f"given and has closed is of {iso_time(last)}; check the bars and the clock"
        )
    times = [last] if is_new else [time for time in feed.times if time > head.bar]
    if not settings.flatten:
        _check_fresh(last, feed.clock, now, settings.max_bar_age)
    if times and not (settings.allow_gaps or settings.flatten):
        seen = feed.times[-feed.about["lookback"] :] if is_new else [head.bar, *times]
        _check_steps(seen, feed.clock)
        _check_names(feed)
        _check_unchanged(feed, head.names)
    return times


def _check_fresh(last: int, clock: Clock, now: int, max_age: str | None) -> None:
    age = now - clock.closes(last)
    if max_age and age > read_duration(max_age):
        raise NotYetError(
            f"the last bar, of {iso_time(last)}, is stale: it closed {duration(age)} ago, and "
            f"--max-bar-age is {max_age}"
        )
    if not max_age and now >= (due := clock.next_close(last)):
        raise NotYetError(
            f"the last bar, of {iso_time(last)}, is stale: another should have closed at "
            f"{iso_time(due)}. Bring the bars up to date, or trade past ones on paper with --now"
        )


def _check_steps(times: list[int], clock: Clock) -> None:
    for before, time in pairwise(times):
        if time - before > LONG * clock.interval and clock.skips(before, time):
            advice = _ALLOW if clock.calendars else f"{_ALLOW}, {_NAME_IT}"
            raise NotYetError(
                f"a bar is missing between {iso_time(before)} and {iso_time(time)}. {advice}"
            )


def _check_unchanged(feed: Feed, names: Mapping[str, Json]) -> None:
    """That these are the bars that were booked, and not another symbol's or another feed's."""
    for symbol, own in names.items():
        time, were = own["time"], own["closes"]
        if not feed.has(symbol, time) or feed.restated(symbol, time, were):
            continue
        if abs((now := feed.closes(symbol, time)[-1]) / were[-1] - 1) > CORRECTION:
            raise UserError(
                f"the close of {symbol} at {iso_time(time)} was {were[-1]:g} when it was booked, "
                f"and now reads {now:g}. If that is right, pass --allow-gaps"
            )


def _check_names(feed: Feed) -> None:
    """A name may lack the last bar if that is no surprise: it lacked the one before, or has had
    gaps, or left the policy's data. Otherwise its bar is more likely late."""
    if len(feed.times) < 2:
        return
    times, (before, last) = np.array(feed.times), feed.times[-2:]
    universe = set(feed.about.get("universe", ()))
    late, known = [], not universe.isdisjoint(feed.present(last))
    for symbol in sorted({*feed.present(before)} - {*feed.present(last)}):
        own = feed.until(symbol, last)
        unbroken = len(own) == (times[:-1] >= own[0]).sum()
        if unbroken and (symbol in universe or not known):
            late.append(symbol)
    if late:
        raise NotYetError(f"the bar of {iso_time(last)} is missing for {listing(late)}. {_ALLOW}")
