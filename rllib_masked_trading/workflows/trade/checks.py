"""Refusing to trade on a stale bar, or past one that is missing."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from rllib_masked_trading.data.bars import duration, iso_time
from rllib_masked_trading.data.clock import read_duration
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.last_bar import Clock
from rllib_masked_trading.policy.request.interval import LONG
from rllib_masked_trading.workflows.trade.deciders import Json
from rllib_masked_trading.workflows.trade.feed import Feed
from rllib_masked_trading.workflows.trade.settings import NotYetError

CORRECTION = 0.05  # the most by which a feed may quietly change a close that was booked
_ALLOW = "If the market had none, pass --allow-gaps"


def check_fresh(last: int, clock: Clock, now: int, max_age: str | None) -> None:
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


def check_steps(times: list[int], clock: Clock) -> None:
    for before, time in pairwise(times):
        if time - before > LONG * clock.interval and clock.skips(before, time):
            raise NotYetError(
                f"a bar is missing between {iso_time(before)} and {iso_time(time)}. {_ALLOW}"
            )


def check_unchanged(feed: Feed, names: Mapping[str, Json]) -> None:
    """That these are the bars that were booked, and not another symbol's or another feed's."""
    for symbol, own in names.items():
        time, were = own["time"], own["closes"]
        if time not in feed.until(symbol, time)[-1:] or feed.restated(symbol, time, were):
            continue
        if abs((now := feed.closes(symbol, time)[-1]) / were[-1] - 1) > CORRECTION:
            raise UserError(
                f"the close of {symbol} at {iso_time(time)} was {were[-1]:g} when it was booked, "
                f"and now reads {now:g}. If that is right, pass --allow-gaps"
            )


def check_names(feed: Feed, about: Json) -> None:
    """A name may lack the last bar if that is no surprise: it lacked the one before, or has had
    gaps, or left the policy's data. Otherwise its bar is more likely late."""
    if len(feed.times) < 2:
        return
    times, (before, last) = np.array(feed.times), feed.times[-2:]
    universe = set(about.get("universe", ()))
    late, known = [], not universe.isdisjoint(feed.present(last))
    for symbol in sorted({*feed.present(before)} - {*feed.present(last)}):
        own = feed.until(symbol, last)
        unbroken = len(own) == (times[:-1] >= own[0]).sum()
        if unbroken and (symbol in universe or not known):
            late.append(symbol)
    if late:
        raise NotYetError(f"the bar of {iso_time(last)} is missing for {listing(late)}. {_ALLOW}")
