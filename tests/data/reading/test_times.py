import pandas as pd
import pytest


def file(*times):
    return "time;close\n" + "".join(f"{time};{i + 1}\n" for i, time in enumerate(times))


def utc(*times):
    return [pd.Timestamp(time, tz="UTC") for time in times]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-01-16 14:30:00.250", "2024-01-16 14:30:00.25"),
        ("2024-01-16T14:30:00.123456789Z", "2024-01-16 14:30:00.123456"),
        ("2024-01-16 20:00+0530", "2024-01-16 14:30"),
        ("2024-01-16 14:30:00 UTC", "2024-01-16 14:30"),
        ("16.01.2024 15:30:00.000 GMT+0100", "2024-01-16 14:30"),
        ("1/16/2024 2:30:05 PM", "2024-01-16 14:30:05"),
        ("1/16/2024 12:30 AM", "2024-01-16 00:30"),
        ("1/16/2024 12:30\u202fp.m.", "2024-01-16 12:30"),
        ("2024-01-16 08-PM", "2024-01-16 20:00"),
        ("2024/1/16 9:05", "2024-01-16 09:05"),
        ("16-Jan-24", "2024-01-16"),
        ("3-Jan-50", "1950-01-03"),
        ("Tuesday, January 16th, 2024", "2024-01-16"),
        ("16 Sept 2024 14:30", "2024-09-16 14:30"),
        ("2024年1月16日", "2024-01-16"),
        ("20240116", "2024-01-16"),
        ("20240116T143000", "2024-01-16 14:30"),
        ("20240116 143000250", "2024-01-16 14:30:00.25"),
        ("20240116143005", "2024-01-16 14:30:05"),
        ("20240116143005000", "2024-01-16 14:30:05"),
        ("20240116143059999", "2024-01-16 14:30:59.999"),
        ("20240116143005000250", "2024-01-16 14:30:05.00025"),
        ("2024011614", "2024-01-16 14:00"),
        ("1801011200", "2027-01-27 00:53:20"),
        ("192607", "1926-07-01"),
        ("20240116 09:30:00 US/Eastern", "2024-01-16 14:30"),
        ("2024-07-16 09:30:00 America/New_York", "2024-07-16 13:30"),
        ("2024-01-16T15:30:00+01:00[Europe/Paris]", "2024-01-16 14:30"),
        ("1/16/2024 9:30 AM ET", "2024-01-16 14:30"),
        ("2024-07-16 16:30 CEST", "2024-07-16 14:30"),
        ("Tue Jan 16 09:30:00 EST 2024", "2024-01-16 14:30"),
        ("Tue Jan 16 2024 09:30:00 GMT-0500 (Eastern Standard Time)", "2024-01-16 14:30"),
        ("45307,604166667", "2024-01-16 14:30"),
        ("1705415400.5", "2024-01-16 14:30:00.5"),
        ("1.7054154e+12", "2024-01-16 14:30"),
        ("1,705,415,400,000", "2024-01-16 14:30"),
        ("1705415400000001000", "2024-01-16 14:30:00.000001"),
        ("-1325635200", "1927-12-30"),
    ],
)
def test_spellings(load, text, expected):
    assert list(load(file(text))["timestamp"]) == utc(expected)


def test_a_zone_is_named_in_the_heading_or_settled_by_the_setting(load):
    headed = load(file("2024-07-16 09:30").replace("time", "Time (ET)"))
    settled = load(file("2024-07-16 21:30 CST"), timezone="Asia/Shanghai")
    assert [*headed["timestamp"], *settled["timestamp"]] == utc("2024-07-16 13:30") * 2


def test_baostock_stamps_a_bar_with_its_end(load):
    rows = "".join(f"2024-01-02,2024010209{minute}00000,10,3\n" for minute in (35, 40, 45))
    times = load(f"date,time,close,adjustflag\n{rows}", timezone="Asia/Shanghai")["timestamp"]
    assert list(times[:2]) == utc("2024-01-02 01:30", "2024-01-02 01:35")


def test_milliseconds_keep_their_unit_through_1970(load):
    times = load(file(-86_400_000, 86_400_000, 1_705_415_400_000))["timestamp"]
    assert list(times) == utc("1969-12-31", "1970-01-02", "2024-01-16 14:30")


def test_ambiguous_dates_need_the_setting(load, refusal):
    text = file("01/01/2024", "01/02/2024")
    message = refusal(text)
    assert "bars.csv, row 3" in message and "'01/02/2024'" in message
    assert "data.date_order" in message
    assert load(text, date_order="day-first")["timestamp"][1] == utc("2024-02-01")[0]
    assert load(text, date_order="month-first")["timestamp"][1] == utc("2024-01-02")[0]


@pytest.mark.parametrize(
    "dates",
    [
        ("30/01/2024", "31/01/2024", "01/02/2024", "02/02/2024"),
        ("1/30/24", "1/31/24", "2/1/24", "2/2/24"),
        ("30.01.24", "31.01.24", "01.02.24", "02.02.24"),
        ("24-01-30", "24-01-31", "24-02-01", "24-02-02"),
    ],
)
def test_other_rows_settle_the_order(load, dates):
    assert list(load(file(*dates))["timestamp"]) == list(
        pd.date_range("2024-01-30", periods=4, tz="UTC")
    )


def test_a_vendor_settles_the_order(load):
    assert list(load("Date,Close/Last\n01/02/2024,$5\n")["timestamp"]) == utc("2024-01-02")


def test_the_zone_applies_only_to_times_without_one(load):
    text = file("2024-01-16 09:30", "2024-07-16 09:30", "2024-08-01 09:30Z")
    times = load(text, timezone="America/New_York")["timestamp"]
    assert list(times) == utc("2024-01-16 14:30", "2024-07-16 13:30", "2024-08-01 09:30")
    assert any("data.timezone" in note for note in load(text).attrs["notes"])


@pytest.mark.parametrize("step", [1, -1])
def test_a_repeated_hour_is_told_apart_by_its_order(load, step):
    hours = [f"2024-11-03 0{hour}:00" for hour in (0, 1, 1, 2)]
    frame = load(file(*hours[::step]), timezone="America/New_York")
    assert list(frame["timestamp"].dt.hour) == [4, 5, 6, 7]
    assert list(frame["close"]) == [1, 2, 3, 4][::step]


@pytest.mark.parametrize(
    ("times", "settings", "parts"),
    [
        (("13/01/2024", "14/01/2024", "01/15/2024"), {}, ["row 4", "day-first"]),
        (("2024-01-16", "2024-02-30"), {}, ["row 3", "not a date"]),
        (("2024-01-16", "yesterday"), {}, ["row 3", "'yesterday'"]),
        (("2024-01-16", ""), {}, ["row 3", "no time"]),
        (("1705415400", "1705415460", "17054x"), {}, ["row 4", "'17054x'"]),
        (("2024-01-16 09:30 EST", "2024-07-16 09:30 EST"), {}, ["row 3", "data.timezone"]),
        (("2024-01-16 09:30 CST",), {}, ["row 2", "data.timezone"]),
        (("2024-01-16 09:30 Mars/Olympus",), {}, ["row 2", "data.timezone"]),
        (("20241316093500000",), {}, ["row 2", "out of range"]),
        (("2024-01-16 25:00",), {}, ["row 2", "time of day"]),
        (("1.70542E+12",), {}, ["row 2", "spreadsheet has rounded"]),
        ((0, 1, 2), {}, ["row 2", "too small"]),
        (("2024-03-10 02:30",), {"timezone": "America/New_York"}, ["row 2", "clocks change"]),
        (("2024-01-16",), {"time_format": "%d/%m/%Y"}, ["row 2", "data.time_format"]),
        (("2024-01-16",), {"time_format": "%Q"}, ["not a strptime format"]),
        (("1705415400000000",), {"time_format": "s"}, ["row 2", "data.time_format"]),
    ],
)
def test_what_is_no_time_is_refused(refusal, times, settings, parts):
    message = refusal(file(*times), **settings)
    assert all(part in message for part in parts), message
