import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading.data.reading.load import load_bars, read_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError


def file(second="2024-01-03,10,12,9,11,5,0.2", last_column="rsi"):
    """Under a title and a blank line, so that `second` is row 5 of the file."""
    return (
        f"My prices\n\ndate,open,high,low,close,volume,{last_column}\n2024-01-02,10,12,9,10,5,1\n"
        f"{second}\n2024-01-04,10,12,9,12,5,0\n"
    )


def noted(frame, text):
    return [note for note in frame.attrs["notes"] if text in note]


@pytest.mark.parametrize(
    ("row", "setting", "value", "closes"),
    [
        ("2024-01-02,10,12,9,11,5,1", "duplicates", "first", [10, 12]),
        ("2024-01-02,10,12,9,11,5,1", "duplicates", "last", [11, 12]),
        ("2024-01-02,10,12,9,10,5,2", "duplicates", "last", [10, 12]),
        ("2024-01-03,10,12,0,11,5,1", "bad_prices", "drop", [10, 12]),
        ("2024-01-03,10,12,9,-11,5,1", "bad_prices", "drop", [10, 12]),
        ("2024-01-03,10,12,9,,5,1", "bad_prices", "drop", [10, 12]),
        ("2024-01-03,10,inf,9,11,5,1", "bad_prices", "drop", [10, 12]),
        ("2024-01-03,10,12,9,13,5,1", "outside_range", "drop", [10, 12]),
        ("2024-01-03,10,12,9,13,5,1", "outside_range", "widen", [10, 13, 12]),
        ("2024-01-03,8,12,9,11,5,1", "outside_range", "widen", [10, 11, 12]),
        ("2024-01-03,10,9,12,11,5,1", "outside_range", "drop", [10, 12]),
        ("2024-01-03,10,12,9,11,5,", "column_gaps", "drop", [10, 12]),
        ("2024-01-03,10,12,9,11,5,inf", "column_gaps", "fill", [10, 11, 12]),
    ],
)
def test_a_fault_names_its_row_and_the_setting_that_resolves_it(
    load, refusal, row, setting, value, closes
):
    message = refusal(file(row), columns=["rsi"])
    assert "bars.csv, row 5" in message and f"data.{setting}" in message
    frame = load(file(row), columns=["rsi"], **{setting: value})
    assert list(frame["close"]) == closes
    assert (frame["high"] >= frame[["open", "close"]].max(axis=1)).all()
    assert (frame["low"] <= frame[["open", "close"]].min(axis=1)).all()
    assert frame.attrs["notes"]


@pytest.mark.parametrize(
    ("text", "settings", "parts"),
    [
        (file("2024-01-03,10,12,9,#REF!,5,1"), {}, ["row 5", "'#REF!'"]),
        (file("2024-01-03,10,12,9,11,5,high"), {"columns": "rsi"}, ["row 5", "'high'"]),
        (file("2024-01-03,10,12,9,11,5,5,1"), {}, ["row 5", "more cells"]),
        (file() + "2024-01-05,1,1,1,1,1,1\n" * 200 + "1,1,1,1,1,1,1,1,1,1", {}, ["row 207"]),
        (file('2024-01-03,10,12,9,"11,5,1'), {}, ["row 5", "quote"]),
        (file(), {"columns": ["rsj"]}, ["data.columns", "did you mean 'rsi'"]),
        (file(), {"roles": {"close": "last"}}, ["data.roles.close"]),
        (file(last_column="Close"), {}, ["could each be the close", "data.roles.close"]),
        (file(last_column="can_buy"), {}, ["row 5", "0 or 1"]),
        (file().replace("close", "x"), {}, ["no close column", "data.roles.close"]),
        (file(), {"symbols": ["X"]}, ["no symbol 'X'", "'bars'"]),
        (file(), {"start": "2030-01-01"}, ["no bars between data.start"]),
        (file().encode("utf-16"), {}, ["data.encoding"]),
        (file().encode("utf-16-le"), {}, ["data.encoding"]),
        (file(last_column="é").encode("cp1252"), {}, ["data.encoding"]),
        ('date,close\n2024-01-02,"1,234"\n', {}, ["row 2", "data.decimal"]),
        ("date;close\n2024-01-02;1,5\n2024-01-03;1,6\n2024-01-04;1.7\n", {}, ["row 4", "'1.7'"]),
        ("date,close\n2024-01-02,0\n", {"bad_prices": "drop"}, ["no bars left"]),
        ("date,symbol,close\n2024-01-02,,1\n", {}, ["row 2", "no symbol"]),
        ("2024-01-02,1,2\n", {}, ["data.header"]),
        ("date,close\n", {}, ["has no bars"]),
        ("hello\n", {}, ["data.separator"]),
        ("", {}, ["is empty"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_what_cannot_be_read_is_refused(refusal, text, settings, parts):
    message = refusal(text, **settings)
    assert all(part in message for part in ["bars.csv", *parts]), message


def test_the_decimal_setting_resolves_a_comma(load):
    text = "date;close\n2024-01-02;1,234\n"
    assert load(text, decimal="comma")["close"][0] == 1.234
    assert load(text, decimal="point")["close"][0] == 1234


def test_numbers_as_people_write_them(load):
    cells = ["(2.5)", "−3", "12.5%", "1'000", "1,23,456.5", "TRUE", "1e-3", "USD 7", "1.5B"]
    text = "date;close;x\n" + "".join(f"2024-01-1{i};1;{cell}\n" for i, cell in enumerate(cells))
    assert list(load(text, columns="x")["x"]) == [-2.5, -3, 0.125, 1e3, 123456.5, 1, 1e-3, 7, 1.5e9]


def test_close_only_data_fills_at_the_next_close_and_says_so(load):
    frame = load("date,close\n2024-01-03,11\n2024-01-02,10\n")
    assert frame[["open", "high", "low", "volume"]].values.tolist() == [
        [10] * 3 + [0],
        [11] * 3 + [0],
    ]
    assert noted(frame, "fill at the next close") and noted(frame, "sorted")


def test_close_only_distrusts_every_bar_of_a_symbol_with_adjusted_closes(load):
    frame = load(
        "date,tic,open,high,low,close\n2024-01-02,A,10,12,9,8\n2024-01-02,B,10,12,9,11\n"
        "2024-01-03,A,10,12,9,9.5\n",
        outside_range="close-only",
    )
    assert list(frame["open"]) == [8, 9.5, 10]


def test_rows_may_stop_short_of_the_volume(load):
    frame = load("Date,Open,High,Low,Close,Volume\n1950-01-03,1,1,1,1\n1950-01-04,1,1,1,1,7\n")
    assert list(frame["volume"]) == [0, 7]


def test_gaps_are_filled_from_the_past_of_the_same_symbol(load):
    text = "date,symbol,close,x\n" + "".join(
        f"2024-01-0{day},{symbol},1,{x}\n"
        for symbol, values in {"A": [1, "", 3], "B": ["", 5, ""]}.items()
        for day, x in enumerate(values, 1)
    )
    assert list(load(text, columns="x", column_gaps="fill")["x"]) == [1, 1, 3, 5, 5]


def test_an_indicator_may_warm_up(load):
    frame = load("date,close,x\n2024-01-01,1,\n2024-01-02,2,7\n", columns="x")
    assert list(frame["close"]) == [2] and noted(frame, "row 2: dropped")


def test_training_keeps_only_the_columns_asked_for_and_the_flags(write):
    path = write("date,close,RSI,other,Can_Short\n2024-01-02,1,30,9,False\n")
    bars = read_bars(DataSettings(source=path, columns=["rsi"]))
    flags = dict.fromkeys(("can_short", "has_open", "has_high", "has_low"), 0)
    assert {k: v.item() for k, v in bars.columns.items()} == {"rsi": 30, **flags}


def test_symbols_and_dates_select_bars(load):
    text = "date,symbol,close\n" + "".join(f"2024-01-0{d},{s},{d}\n" for d in "123" for s in "AB")
    frame = load(text, symbols="B", start="2024-01-02", end="2024-01-03")
    assert frame[["symbol", "close"]].values.tolist() == [["B", 2]]


def test_an_adjusted_close_removes_a_split_and_its_warning(load):
    text = (
        "Date,Open,High,Low,Close,Adj Close\n2024-01-02,98,104,96,100,25\n2024-01-03,26,27,24,25,25"
    )
    adjusted, raw = load(text), load(text, adjust=False)
    assert adjusted.loc[0, ["open", "high", "low", "close"]].tolist() == [24.5, 26, 24, 25]
    assert not noted(adjusted, "split")
    assert "row 3" in noted(raw, "like a 4-for-1 split")[0]


@pytest.mark.parametrize(
    ("after", "terms"),
    [(1.01, "1000-for-1"), (13.27, "75-for-1"), (4, "250-for-1"), (3e6, "1-for-3000")],
)
def test_a_large_split_is_refused_even_if_dividends_are_adjusted(refusal, after, terms):
    for adjusted in (1000, 990):
        text = f"date,close,adj close\n2024-01-02,1000,{adjusted}\n2024-01-03,{after},{after}\n"
        assert f"like a {terms} split" in refusal(text)


def test_several_symbols_that_all_last_get_a_note_on_survivorship():
    frame = load_bars("synthetic:random-walk?bars=50&symbols=3")
    assert not frame.attrs["notes"]
    assert noted(load_bars(frame[10:]), "survivorship")
    assert not noted(load_bars(frame[:-5]), "survivorship")
    assert not noted(load_bars(frame[:50]), "survivorship")


def test_the_step_from_one_symbol_to_the_next_is_no_split(load):
    assert not noted(load("date,symbol,close\n2024-01-02,A,100\n2024-01-02,B,50\n"), "split")


def test_only_columns_that_see_the_future_are_warned_of():
    frame = load_bars("synthetic:planted?bars=2000")
    assert not frame.attrs["notes"]
    returns = frame["close"].pct_change()
    frame = frame.assign(
        momentum=returns.rolling(5).sum(),
        constant=1,
        label=np.sign(returns.shift(-1)),
        tomorrow=frame["close"].shift(-1),
    )
    warnings = noted(load_bars(frame), "suspiciously well")
    assert [warning.split("'")[1] for warning in warnings] == ["label", "tomorrow"]


def test_symbols_spelled_two_ways(load):
    frame = load("date,symbol,close\n2024-01-02,é,1\n2024-01-03,e\u0301,1\n2024-01-04,É,1\n")
    assert list(frame["symbol"]) == ["É", "é", "é"]
    assert noted(frame, "differ only in case")


def test_a_frame_counts_rows_from_one():
    frame = pd.DataFrame({"close": [1, -1]}, pd.date_range("2024", periods=2))
    with pytest.raises(ValueError, match="DataFrame, row 2: close is -1"):
        load_bars(frame)


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("tradestatus", "1 0 1"), ("paused", "0.0 1.0 0.0"), ("is_halted", "False True False")],
)
def test_nothing_trades_on_a_bar_that_is_marked_as_suspended(write, heading, cells):
    rows = "".join(f"2024-01-0{day},10,5,{cell}\n" for day, cell in enumerate(cells.split(), 1))
    bars = read_bars(DataSettings(source=write(f"date,close,volume,{heading}\n{rows}")))
    assert list(bars.columns["can_buy"]) == list(bars.columns["can_sell"]) == [1, 0, 1]


def test_a_float32_price_is_the_shortest_decimal_that_it_stands_for():
    rng = np.random.default_rng(0)
    cents = rng.integers(1, 10**6, 20_000) / 100
    prices = np.append(cents, 10 ** rng.uniform(-9, 10, 2000)).astype(np.float32)
    prices.sort()
    frame = pd.DataFrame({"close": prices}, pd.date_range("1960", periods=len(prices)))
    closes = load_bars(frame, jumps="real")["close"]
    np.testing.assert_allclose(closes, prices.astype(str).astype(float), rtol=1e-15)
    assert np.isin(cents, closes).all()
    assert (load_bars(frame, jumps="real", reader_version=1)["close"] == prices).all()


@pytest.mark.parametrize("blank", ["0", ""])
def test_a_suspended_bar_with_only_the_last_close_is_a_bar_at_that_close(blank, load):
    def bars(close, volume, **settings):
        return load(file(f"2024-01-03,{blank},{blank},{blank},{close},{volume},1"), **settings)

    assert list(bars(10, blank).loc[1, "open":"volume"]) == [10, 10, 10, 10, 0]
    for close, volume, version in ((11, blank, 2), (10, 5, 2), (10, blank, 1)):
        with pytest.raises(UserError, match="bad_prices"):
            bars(close, volume, reader_version=version)
