"""`data.calendar`. The hours and holidays here are written out from the exchanges' own notices."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

from rllib_masked_trading import LiveAccount, LiveBook, Policy, UserError, load_bars, trade
from rllib_masked_trading.data.calendars import MarketCalendar
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.inspection.template import starter_experiment
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.reading.targets import read_targets
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.evaluation.backtest.run import run_policy, run_targets
from rllib_masked_trading.live.clock import Clock
from rllib_masked_trading.market.settings import MarketSettings
from tests.policies import random_policy

NY, HOUR, DAY = "America/New_York", 3_600_000_000, 86_400_000_000
US_HOLIDAYS = "01-01 01-15 02-19 03-29 05-27 06-19 07-04 09-02 11-28 12-25"
UK_HOLIDAYS = "01-01 03-29 04-01 05-06 05-27 08-26 12-25 12-26"
HALF_DAYS = ["2024-07-03", "2024-11-29", "2024-12-24"]
WORLD = {"BP": "XLON", "IBM": "XNYS"}


def us(time, zone="UTC"):
    return pd.Timestamp(time, tz=zone).value // 1000


def dates(holidays, start="2024-01-01", end="2024-12-31"):
    days = pd.bdate_range(start, end)
    return days[~days.strftime("%m-%d").isin(holidays.split())]


def new_york(start="2024-11-18", end="2024-12-06", minutes=60):
    """The starts of its bars."""
    days = dates(US_HOLIDAYS, start, end).strftime("%Y-%m-%d")
    close = {day: "12:59" if day in HALF_DAYS else "15:59" for day in days}
    each = [pd.date_range(f"{d} 09:30", f"{d} {close[d]}", freq=f"{minutes}min") for d in days]
    return each[0].append(each[1:]).tz_localize(NY)


def bars(times, symbol="IBM"):
    close = 100 * np.exp(np.random.default_rng(len(times)).normal(0, 0.01, len(times)).cumsum())
    prices = {"open": close * 0.999, "high": close * 1.01, "low": close * 0.99, "close": close}
    return pd.DataFrame({"timestamp": times, "symbol": symbol, **prices, "volume": 1e6})


def world():
    return pd.concat([bars(dates(UK_HOLIDAYS), "BP"), bars(dates(US_HOLIDAYS))], ignore_index=True)


def policy_on(frame, calendar, **sections):
    data = {"source": frame, "calendar": calendar, "features": ["returns"], "window": 2}
    return random_policy(sections | {"data": data | sections.get("data", {})})[0]


def traded(policy, frame):
    reading = DataSettings.parse(policy.manifest.data.reading | {"source": frame})
    return run_policy(policy, prepare(reading, spec=policy.manifest.features), "all")


@pytest.mark.parametrize(
    ("name", "stamp", "interval", "closes", "next_closes"),
    [
        ("XNYS", "2024-03-08", DAY, "2024-03-08 21:00", "2024-03-11 20:00"),  # summer time
        ("XNYS", "2024-11-27", DAY, "2024-11-27 21:00", "2024-11-29 18:00"),  # Thanksgiving
        ("XNYS", "2024-11-27 05:00", DAY, "2024-11-27 21:00", "2024-11-29 18:00"),  # its midnight
        ("XNYS", "2024-11-29 17:30", HOUR, "2024-11-29 18:00", "2024-12-02 15:30"),
        ("XNYS", "2024-11-29 17:00", HOUR, "2024-11-29 18:00", "2024-12-02 15:00"),  # on the hour
        ("XNYS", "2024-03-25", 7 * DAY, "2024-03-28 20:00", "2024-04-05 20:00"),  # Good Friday
        ("XNYS", "2024-02-01", 30 * DAY, "2024-02-29 21:00", "2024-03-28 20:00"),
        ("XHKG", "2024-06-03 03:30", HOUR, "2024-06-03 04:00", "2024-06-03 06:00"),  # lunch
        ("XASX", "2024-01-25", DAY, "2024-01-25 05:00", "2024-01-29 05:00"),  # Australia Day
        ("XTKS", "1990-06-01", DAY, "1990-06-01 06:00", "1990-06-04 06:00"),  # before its records
        ("24/7", "2024-06-01 16:00", DAY, "2024-06-02 16:00", "2024-06-03 16:00"),
        ("24/7", "2024-06-01 22:00", 4 * HOUR, "2024-06-02 02:00", "2024-06-02 06:00"),
    ],
)
def test_when_a_bar_and_the_next_close(name, stamp, interval, closes, next_closes):
    clock = Clock(interval, "UTC", None, (MarketCalendar(name),))
    assert (clock.closes(us(stamp)), clock.next_close(us(stamp))) == (us(closes), us(next_closes))


def held(frame, rules, calendar="XNYS"):
    """The New York times of the bars at whose close a target of always long has a position."""
    own = MarketSettings.parse({"data": {"source": frame, "calendar": calendar}, "rules": rules})
    log = run_targets(np.ones(len(frame)), read_bars(own.data), own.account, own.rules).log
    return set(frame["timestamp"][log.account["quantity"] != 0].dt.strftime("%d %H:%M"))


@pytest.mark.slow
def test_a_position_is_closed_before_an_early_close_and_before_a_holiday():
    frame, night = bars(new_york("2024-11-25")), {"flat_during": [["16:00", "09:30"]]}
    long = held(frame, night)
    assert {time for time in long if time[:2] == "29"} == {"29 10:30"}
    assert max(time for time in long if time[:2] == "27") == "27 13:30"
    assert "29 12:30" in held(frame, night | {"timezone": NY}, calendar=None)
    weekend = {"flat_during": [["Fri 20:00", "Sun 22:00"]], "flat_spare_bars": 0}
    easter = bars(dates(US_HOLIDAYS, "2024-03-18", "2024-04-05").tz_localize(NY))
    assert {time[:2] for time in held(easter, weekend)} >= {"21", "27"}
    assert not {time[:2] for time in held(easter, weekend)} & {"22", "28"}
    t_plus_one = {time[:2] for time in held(easter[7:], weekend | {"t_plus_one": True})}
    assert "28" not in t_plus_one and "02" in t_plus_one


def test_bars_that_do_not_fit_are_refused_with_the_setting_that_settles_it():
    regular = new_york()
    extended = bars(regular.union(regular[::7] - pd.Timedelta("2h")))
    with pytest.raises(UserError, match=r"XNYS is closed at 2024-11-18T12:30.*data.off_calendar"):
        load_bars(extended, calendar="XNYS")
    dropped = load_bars(extended, calendar="nyse", off_calendar="drop")
    assert list(dropped["timestamp"]) == list(regular)
    assert len(load_bars(extended, calendar="XNYS", off_calendar="keep")) == len(extended)
    with pytest.raises(UserError, match=f"set data.timezone to {NY}"):
        load_bars(bars(regular.tz_localize(None)), calendar="XNYS")
    with pytest.raises(UserError, match="XLON is closed at 2024-04-01"):
        load_bars(bars(dates(US_HOLIDAYS)), calendar="XLON")
    with pytest.raises(UserError, match="no calendar for 'IBM'"):
        load_bars(world(), calendar={"BP": "XLON"})
    with pytest.raises(UserError, match=r"unknown calendar 'XNYZ'.*XNYS"):
        load_bars(world(), calendar="XNYZ")


def test_the_calendar_tells_ends_from_starts():
    starts = pd.DatetimeIndex([f"2024-06-{d} {h}:00" for d in range(17, 22) for h in range(10, 16)])
    starts = starts.tz_localize("Australia/Sydney")
    for stamps in (starts, starts + pd.Timedelta("1h")):
        assert list(load_bars(bars(stamps), calendar="XASX")["timestamp"]) == list(starts)


@pytest.mark.slow
def test_a_world_book_of_dates_trades_as_one_that_is_stamped_by_hand(tmp_path):
    dated, by_hand = world(), world()
    for symbol, zone, hours in (("BP", "Europe/London", 8), ("IBM", NY, 9.5)):
        own = dated["symbol"] == symbol
        opens = (dated["timestamp"][own] + pd.Timedelta(hours=hours)).dt.tz_localize(zone)
        by_hand.loc[own, "timestamp"] = opens.dt.tz_convert(None)
    by_hand["timestamp"] = by_hand["timestamp"].dt.tz_localize("UTC")
    sections = {"book": {}, "account": {"positions": [-0.5, 0, 0.5]}}
    policy_on(dated, WORLD, **sections).save(tmp_path / "policy")
    policy = Policy.load(tmp_path / "policy")
    ours, theirs = traded(policy, dated), traded(policy_on(by_hand, None, **sections), by_hand)
    assert ours.curve.time.tolist() == theirs.curve.time.tolist()
    assert ours.curve.equity.tolist() == theirs.curve.equity.tolist()
    assert len(set(ours.log.account["quantity"])) > 10

    targets = dated[["timestamp", "symbol"]].assign(target=np.linspace(0, 0.4, len(dated)))
    reading = DataSettings.parse({"source": dated, "calendar": WORLD})
    asked = read_targets(targets, ours.scenario.bars, [0, 1], reading, 1)
    assert asked.tolist() == targets["target"].tolist()

    rows = {s: own.to_dict("records") for s, own in dated.groupby("symbol")}
    book = LiveBook(policy, {symbol: own[:5] for symbol, own in rows.items()})
    decision = policy.act_book({symbol: own[:5] for symbol, own in rows.items()}, book.state)
    assert decision.timestamp == book.state["last_bar"] == "2024-01-08T14:30:00+00:00"
    with pytest.raises(UserError, match="would skip a bar"):
        book.update({"IBM": rows["IBM"][5]}, {})
    book.update({"BP": rows["BP"][5]}, {})
    clock = Clock.of(json.loads(json.dumps(policy.describe())))
    assert policy.describe()["universe"] == ["BP", "IBM"]
    assert clock.closes(us("2024-01-09 08:00")) == us("2024-01-09 16:30")
    assert clock.next_close(us("2024-01-12 14:30")) == us("2024-01-15 16:30")
    assert clock.next_close(us("2024-01-15 08:00")) == us("2024-01-16 16:30")


def test_a_live_bar_is_open_until_the_bell_and_stale_once_trading_goes_on(monkeypatch, tmp_path):
    frame = bars(dates(US_HOLIDAYS))
    policy_on(frame, "XNYS").save(tmp_path / "policy")
    policy = Policy.load(tmp_path / "policy", max_bar_age="10m")

    def ask(now):
        monkeypatch.setattr("time.time_ns", lambda: us(now, NY) * 1000)
        return policy.act(frame[frame["timestamp"] <= "2024-11-29"])

    for now in ("2024-11-29 13:00", "2024-12-02 09:39"):
        assert ask(now).timestamp == "2024-11-29T00:00:00+00:00"
    for now, why in (
        ("2024-11-29 12:59", "does not close until 2024-11-29T18:00"),
        ("2024-12-02 09:41", "max_bar_age is 10m"),
        ("2024-12-02 16:00", "another closed at 2024-12-02T21:00"),
    ):
        with pytest.raises(UserError, match=why):
            ask(now)


def test_a_kept_account_knows_a_new_holiday_from_a_missing_bar():
    policy = policy_on(bars(dates(US_HOLIDAYS)), "XNYS")
    rows = bars(pd.to_datetime(["2025-01-08", "2025-01-10", "2025-01-14"])).to_dict("records")
    account = LiveAccount(policy, rows[0])
    account.update(rows[1])  # the 9th was a day of mourning
    with pytest.raises(UserError, match="would skip a bar"):
        account.update(rows[2])


@pytest.mark.slow
def test_a_short_sample_gets_the_calendars_year():
    frame, year = bars(new_york(minutes=30)), 249 * 13 + 3 * 7
    sized = {"target_volatility": 0.1, "volatility_bars": 20}
    policy = policy_on(frame, "XNYS", account=sized)
    assert policy.manifest.account.bars_per_year == pytest.approx(year)
    assert traded(policy, frame).curve.bars_per_year == pytest.approx(year)


def test_a_short_last_bar_sees_no_context_from_after_the_bell():
    times = pd.date_range("2024-11-15", "2024-12-07", freq="30min", tz=NY)
    clock = pd.DataFrame({"timestamp": times, "close": np.arange(len(times)) + 1.0})
    data = {"context": {"clock": clock}, "features": [{"name": "level", "of": "clock"}]}
    data |= {"source": bars(new_york()), "calendar": "XNYS"}
    dataset = random_policy({"data": data})[1]
    seen = times[dataset.spec.joins(dataset.bars)["clock"].rows]
    assert seen[new_york() == pd.Timestamp("2024-11-29 12:30", tz=NY)].strftime("%H:%M") == "12:30"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frame", "proposed"),
    [
        (bars(dates(US_HOLIDAYS)), {"calendar": "XNYS"}),
        (world(), {"calendar": WORLD}),
        (bars(new_york().tz_localize(None)), {"calendar": "XNYS", "timezone": NY}),
        (bars(pd.date_range("2024-01-01", "2024-03-01")), {"calendar": "24/7"}),
        (bars(pd.bdate_range("2024-10-01", "2024-10-25")), {}),  # with no holiday, any would do
        (bars(pd.date_range("2024-10-01", "2024-10-04", freq="h", tz="UTC")), {}),  # no weekend
    ],
)
def test_init_proposes_the_calendars_that_fit(tmp_path, frame, proposed):
    frame.to_csv(tmp_path / "bars.csv", index=False)
    data = yaml.safe_load(starter_experiment(str(tmp_path / "bars.csv"), tmp_path))["data"]
    assert {key: data[key] for key in ("calendar", "timezone") if key in data} == proposed


@pytest.mark.slow
@pytest.mark.parametrize("in_world", [False, True])
def test_paper_trading_by_a_calendar_is_the_backtest(tmp_path, in_world):
    if in_world:
        frame = world().query("'2024-03-18' <= timestamp <= '2024-04-12'")
        policy = policy_on(frame, WORLD, book={}, account={"positions": [-0.5, 0, 0.5]})
    else:
        frame = bars(new_york("2024-11-25", "2024-12-12"))
        policy = policy_on(frame, "XNYS", rules={"flat_during": [["16:00", "09:30"]]})
    curve, clock = traded(policy, frame).curve, Clock.of(policy.describe())
    desk = {"broker": "paper", "state": tmp_path, "bars": frame}
    for step in (0, -1):
        now = pd.Timestamp(clock.closes(int(curve.time[step])), unit="us", tz="UTC")
        done = trade(policy, now=now.isoformat(), **desk)
    assert us(done.bar[:19]) == curve.time[-1] and len(set(curve.equity)) > 5
    assert done.equity == pytest.approx(curve.equity[-1], rel=1e-9)
