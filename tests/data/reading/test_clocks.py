"""Series on different clocks are put on one, or refused with the setting that does it."""

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import UserError, load_bars
from rllib_masked_trading.data.clock import check_zone
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.reading.targets import read_targets
from rllib_masked_trading.data.settings import DataSettings

HOURS = pd.date_range("2024-01-01", periods=72, freq="h")
CHINA, NEW_YORK = ("09:30-11:30", "13:00-15:00"), ("09:30-16:00",)


def prices(times, heading="timestamp"):
    return pd.DataFrame({heading: times, "close": 100 + np.arange(len(times)) / 100})


def starts(sessions, minutes):
    times = [
        pd.date_range(*(f"{day} {t}" for t in own.split("-")), freq=f"{minutes}min")[:-1]
        for day in ("2024-01-02", "2024-01-03", "2024-01-04")
        for own in sessions
    ]
    return times[0].append(times[1:])


def read(source, context, **settings):
    return read_bars(DataSettings(source=source, context={"index": context}, **settings))


def wall(frame):
    return list(frame["timestamp"].dt.tz_localize(None))


@pytest.mark.parametrize(
    ("sessions", "minutes"),
    [
        *((CHINA, minutes) for minutes in (1, 15, 30, 60)),
        *((NEW_YORK, minutes) for minutes in (1, 5, 30)),
        (("09:15-15:30",), 5),
        (("08:00-16:30",), 15),
        (("08:45-13:45",), 15),
    ],
)
def test_the_sessions_show_whether_times_are_starts_or_ends(sessions, minutes):
    true = starts(sessions, minutes)
    ends = true + pd.Timedelta(minutes=minutes)
    assert wall(load_bars(prices(true))) == wall(load_bars(prices(ends))) == list(true)
    assert wall(load_bars(prices(ends), stamped="start")) == list(ends)
    assert wall(load_bars(prices(ends), reader_version=1)) == list(ends)


@pytest.mark.parametrize("session", ["09:30-16:05", "09:35-16:00", "00:05-23:55"])
def test_a_closing_bar_or_a_missing_first_one_is_no_sign_of_ends(session):
    assert wall(load_bars(prices(starts([session], 5)))) == list(starts([session], 5))


@pytest.mark.parametrize("session", ["09:45-15:45", "09:15-15:45"])
def test_quarter_hours_that_may_be_ends_stay_and_are_asked_about_beside_a_context(session):
    true = starts([session], 15)
    assert wall(load_bars(prices(true))) == list(true)
    with pytest.raises(UserError, match=r"data\.stamped"):
        read(prices(true), prices(HOURS))
    assert read(prices(true), prices(HOURS), stamped="start")


@pytest.mark.slow
@pytest.mark.parametrize("missing", [0, 0.02, 0.1])
def test_times_with_no_regular_sessions_are_never_moved(missing):
    rng, symbols = np.random.default_rng(0), []
    for name in range(200):
        count = rng.integers(20, 1500 if missing else 288)
        steps = 1 + (rng.random(count) < missing) * rng.integers(1, 20, count)
        times = HOURS[0] + pd.to_timedelta(5 * (rng.integers(288) + steps.cumsum()), "min")
        symbols.append(prices(times).assign(symbol=f"S{name:03}"))
    bars = pd.concat(symbols)
    assert wall(load_bars(bars)) == list(bars["timestamp"])


def test_ends_are_found_in_spite_of_missing_bars_and_a_short_day():
    true = starts(["09:15-15:30"], 5).delete([7, 8, 100])[:-30]
    assert wall(load_bars(prices(true + pd.Timedelta("5min")))) == list(true)


def test_a_symbol_that_seldom_trades_follows_the_others():
    true = starts(NEW_YORK, 5)
    busy = prices(true + pd.Timedelta("5min")).assign(symbol="A")
    bars = load_bars(pd.concat([busy, busy[3:9].assign(symbol="B")]))
    assert wall(bars) == [*true, *true[3:9]]


def test_a_context_that_carries_its_end_is_known_at_its_end(write):
    ends = (HOURS + pd.Timedelta("1h")).strftime("%Y%m%d %H%M%S")
    ninja = write("".join(f"{end};9;9;9;9;7\n" for end in ends))
    for bars in (read(ninja, prices(HOURS)), read(prices(HOURS), ninja)):
        index = bars.context["index"]
        assert (bars.time == index.bars.time).all() and index.timing.wait == index.timing.step


def test_times_that_may_be_ends_are_refused_where_a_context_would_leak(write):
    lines = "".join(f"{hour:%Y%m%d,%H%M%S},9,9,9,9,7\n" for hour in HOURS)
    finam = write("<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>\n" + lines)
    closes = prices(pd.date_range("2024-01-01 16:00", periods=3))
    hours = {"source": prices(HOURS)}
    for source in (finam, closes):
        assert len(load_bars(source))
        with pytest.raises(UserError, match=r"Set data\.stamped to end"):
            read(source, hours, timezone="Europe/Moscow")
        assert read(source, hours, timezone="Europe/Moscow", stamped="end")


def test_zoneless_times_beside_a_zone_are_refused(write):
    plain, zoned = prices(HOURS), prices(HOURS.tz_localize("UTC"))
    with pytest.raises(UserError, match=r"no zone.* Set data\.timezone"):
        read(plain, zoned)
    with pytest.raises(UserError, match=r"no zone.* Set data\.timezone"):
        read(plain, {"source": plain, "timezone": "Asia/Tokyo"})
    with pytest.raises(UserError, match=r"no zone.* Set data\.context\.index\.timezone"):
        read(zoned, plain)
    write(plain.to_csv(index=False), "A.csv")
    folder = write(zoned.to_csv(index=False), "B.csv").parent
    with pytest.raises(UserError, match=r"A\.csv have no zone.* Set data\.timezone"):
        load_bars(folder)

    assert len(load_bars(folder, timezone="UTC")) and read(plain, zoned, timezone="UTC")
    assert read(zoned, {"source": plain, "timezone": "UTC"})
    assert read(plain, plain) and read(zoned, prices(HOURS, "Gmt time"))
    assert read(zoned, prices(HOURS[::24])) and read(plain, zoned, reader_version=1)


@pytest.mark.parametrize(
    ("zone", "own", "known"),
    [
        ("Asia/Tokyo", {}, "2024-01-02 00:00Z"),
        ("America/New_York", {}, "2024-01-02 05:00Z"),
        ("Asia/Tokyo", {"timezone": "Asia/Tokyo"}, "2024-01-01 15:00Z"),
    ],
)
def test_a_day_of_a_context_is_not_known_while_its_market_may_be_open(zone, own, known):
    days = {"source": prices(HOURS[::24]), **own}
    index = read(prices(HOURS), days, timezone=zone).context["index"]
    assert index.bars.time[0] + index.timing.wait == pd.Timestamp(known).value // 1000


def test_a_monthly_figure_needs_its_delay():
    days, months = (pd.date_range("2024-01-01", "2024-06-01", freq=f) for f in ("D", "MS"))
    with pytest.raises(UserError, match=r"Set data\.context\.index\.delay"):
        read(prices(days), prices(months))
    assert read(prices(days), {"source": prices(months), "delay": 0})
    assert read(prices(days), prices(months), reader_version=1)


def test_targets_that_may_carry_the_ends_of_moved_bars_are_refused():
    true = starts(NEW_YORK, 5)
    source = prices(true + pd.Timedelta("5min"))

    def asked(times, **settings):
        settings = DataSettings(source=source, **settings)
        levels = read_targets(pd.Series(1.0, times), read_bars(settings), [0, 1], settings, 1)
        return list(np.flatnonzero(levels == 1))

    with pytest.raises(UserError, match=r"set data\.stamped to end"):
        asked(true[5:7])
    assert asked(true[5:7], stamped="end") == [5, 6] and asked(true[:2]) == [0, 1]


def test_rules_by_the_clock_need_the_zone_of_the_bars(write):
    def check(source, zone=None, by_hour=True, **settings):
        bars = read_bars(DataSettings(source=source, **settings))
        check_zone(bars, zone, by_hour=by_hour, by_day=True)

    session = starts(NEW_YORK, 30)
    new_york, sydney = (
        prices(session.tz_localize(zone)) for zone in ("America/New_York", "Australia/Sydney")
    )
    for source in (new_york, write(new_york.to_csv(index=False))):
        with pytest.raises(UserError, match=r"(UTC-05:00|New_York), and.* Set rules\.timezone"):
            check(source)
        check(source, "UTC")
        check(source, reader_version=1)
        check(source, by_hour=False)  # its sessions lie within UTC's days
    with pytest.raises(UserError, match=r"Set rules\.timezone"):
        check(sydney, by_hour=False)
    with pytest.raises(UserError, match=r"Set data\.timezone"):
        check(prices(session), "America/New_York")
    check(prices(session))
    check(prices(session), "America/New_York", timezone="UTC")
    check(write(prices(session.tz_localize("UTC")).to_csv(index=False), "utc.csv"))
