"""Tables of closes and of returns, CRSP, Bloomberg, unknown headings and renamed tickers. All of
the figures are made up."""

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import load_bars
from rllib_masked_trading.data.corporate_actions import find_actions
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.reading.targets import read_targets
from rllib_masked_trading.data.settings import DataSettings
from tests.data.helpers import CLEAN, DAYS, assert_bars


def closes(frame):
    return {name: list(own["close"].round(6)) for name, own in frame.groupby("symbol")}


def table(tickers):
    rows = [[day, *(10 * i + n for i in range(1, len(tickers) + 1))] for n, day in enumerate(DAYS)]
    return "\n".join(",".join(map(str, row)) for row in [["Date", *tickers], *rows])


MANY = "A AAPL C DAY DT F GE H HD IBM KO L LOW MSFT O OPEN PRC T V XOM"
MORE = " ".join(f"Z{a}{b}" for a in "ABCD" for b in "ABCDEF")


@pytest.mark.parametrize(
    "tickers",
    [
        *("AAA BBB C LOW", "LOW OPEN", "T V C", MANY, f"{MANY} {MORE}".lower()),
        *("Acme Broad_500 Target", "DATA A DATE TIME"),
    ],
)
def test_each_column_of_a_table_of_closes_is_a_symbol(load, tickers):
    expected = {name: [10 * i, 10 * i + 1] for i, name in enumerate(tickers.split(), 1)}
    assert closes(load(table(tickers.split()))) == expected


def test_tickers_that_sound_like_fields_under_two_levels(load):
    text = f"Price,Close,Close,Close\nTicker,C,LOW,T\nDate,,,\n{DAYS[0]},1,2,3\n"
    assert closes(load(text)) == {"C": [1], "LOW": [2], "T": [3]}


def test_where_columns_may_be_one_symbols_the_setting_says(load, refusal):
    unknown = CLEAN.replace("Open,High,Low,Close,Volume", "Uu,Vv,Ww,Xx,Yy").replace("1222", "1203")
    for text in (table(["aaa", "c", "low"]), table("CHLOTV"), unknown):
        assert "data.wide" in refusal(text)
    assert len(closes(load(table(["aaa", "c", "low"]), wide=True))) == 3


def test_a_table_of_closes_as_a_spreadsheet_saves_it(load, refusal):
    text = f"Date;Acme;Broad;Remarks\n;(EUR);(EUR);\n{DAYS[0]};10,5;4.000;checked\n"
    assert closes(load(text, wide=True)) == {"Acme": [10.5], "Broad": [4000]}
    assert "data.decimal" in refusal(text.replace("10,5", "10"))


def test_files_that_head_their_one_column_alike_are_named_by_the_file(write, tmp_path):
    for name, close in {"GRAIN": 5, "METAL": 50}.items():
        write(f"DATETIME,CONT\n{DAYS[0]},{close}\n", f"{name}.csv")
    assert closes(load_bars(tmp_path)) == {"GRAIN": [5], "METAL": [50]}


FRENCH = """Made-up returns, in percent.
Missing data are indicated by -99.99 or -999.

  Value Weighted, Monthly
,Mkt-RF,Lo 30,2,3
202401,    1.00,  -99.99,  0, 0
202402,   -1.00,   10.00,  0, 0
202403,    0.50,  -50.00,  0, 0

 Annual Factors: January-December
,Mkt-RF,Lo 30,2,3,4
  2024,    7.00,    8.00,  0, 0, 0

Copyright nobody, 2024
"""


def test_the_first_table_of_returns_is_compounded(load, refusal):
    frame = load(FRENCH, returns="percent")
    assert closes(frame)["Mkt-RF"] == [101, 99.99, 100.48995]
    assert closes(frame)["Lo 30"] == [110, 55]
    assert frame["timestamp"].max() == pd.Timestamp("2024-03-01", tz="UTC")
    assert "data.returns" in refusal(FRENCH) and "bad_prices" not in refusal(FRENCH)
    assert "percent" in refusal(FRENCH, returns="fraction")


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("Title, here\n,Mom\n20240102,10\n20240103,-20\n", "percent"),
        ("date,Mom\n2024-01-02,10%\n2024-01-03,-20%\n", "percent"),
        ("date,ticker,ret\n20240101,Mom,C\n20240102,Mom,.1\n20240103,Mom,-.2\n", "fraction"),
    ],
)
def test_returns_in_other_forms(load, refusal, text, unit):
    assert closes(load(text, returns=unit)) == {"Mom": [110, 88]}
    assert "data.returns" in refusal(text)


CRSP = """PERMNO,date,TICKER,BIDLO,ASKHI,PRC,VOL,RET,OPENPRC,CFACPR,DLRET
90001,20240102,OLD,9.8,10.2,10,500,C,9.9,2,
90001,20240103,OLD,10.25,10.75,-10.5,0,0.05,,2,
90001,20240104,NEW,5.2,5.3,5.25,900,0.0,5.2,1,
90001,20240105,,4.9,5.1,5,900,0.0,5,1,-0.5
90002,20240102,OLD,19,21,20,500,0.01,20,1,
90002,20240103,OLD,,,,,B,,1,
90002,20240104,OLD,9,11,10,500,-0.5,10,1,
90002,20240108,OLD,,,,,,,,-1
"""
CIZ = """PERMNO,DlyCalDt,DlyDelFlg,DlyPrc,DlyRet,DlyVol,DlyClose,DlyLow,DlyHigh,DlyOpen
90001,2024-01-02,N,10,,500,10,9.8,10.2,9.9
90001,2024-01-03,N,10.5,0.05,0,,,,
90001,2024-01-04,N,5.25,0,900,5.25,5.2,5.3,5.2
90001,2024-01-05,N,5,0,900,5,4.9,5.1,5
90001,2024-01-08,Y,0,-0.5,,,,,
"""


@pytest.mark.parametrize("text", [CRSP, CIZ], ids=["before 2025", "since"])
def test_crsp_has_midpoints_splits_dividends_and_a_delisting(load, text):
    frame = load(text)
    for bars in (frame, load_bars(frame, jumps="real")):
        own = bars[bars["symbol"] == "90001"]
        assert list(own["traded_close"]) == [10, 10.5, 5.25, 5, 2.5]
        assert list(own["close"].pct_change()[1:]) == pytest.approx([0.05, 0, 0, -0.5])
        assert list(own["has_open"]) == [1, 0, 1, 1, 0]
        assert own["timestamp"].iloc[-1] == pd.Timestamp("2024-01-08", tz="UTC")


def test_crsp_vouches_for_a_crash_and_may_lose_everything(load):
    assert closes(load(CRSP))["90002"] == pytest.approx([20, 10, 0], abs=1e-4)


BLOOMBERG = {
    "builder": "Start Date,1/12/2024\nEnd Date,\n\n,A US Equity,,B Index,\n"
    ",Last Price,Volume,Last Price,Volume\nDates,PX_LAST,PX_VOLUME,PX_LAST,PX_VOLUME\n"
    "1/12/2024,10,#N/A N/A,#N/A N/A,#N/A N/A\n1/16/2024,11,5,20,#N/A Field Not Applicable\n",
    "closes": ",A US Equity,B Index\n,Last Price,Last Price\n,PX_LAST,PX_LAST\n"
    "1/12/2024,10,#N/A N/A\n1/16/2024,11,20\n",
    "own dates": "A US Equity,,,,B Index\nDate,PX_LAST,,Date,PX_LAST\n"
    "1/12/2024,10,,1/16/2024,20\n1/16/2024,11,,,\n",
    "charts": "Security,A US Equity,Security,B Index\nCurrency,USD,Currency,EUR\n\n"
    "Date,PX_LAST,Date,PX_LAST\n1/16/2024,11,1/16/2024,20\n1/12/2024,10\n",
    "no fields": "Date,A US Equity,,Date,B Index\n1/12/2024,10,,1/16/2024,20\n1/16/2024,11,,,\n",
}


@pytest.mark.parametrize("layout", BLOOMBERG)
def test_bloombergs_securities_side_by_side(load, layout):
    frame = load(BLOOMBERG[layout])
    assert closes(frame) == {"A US Equity": [10, 11], "B Index": [20]}
    assert list(frame["timestamp"].dt.day) == [12, 16, 16]


@pytest.mark.parametrize(
    "header",
    [
        "Opening price,High price,Low price,Closing price,Total volume",
        "PX_OPEN,PX_HIGH,PX_LOW,PX_LAST,PX_VOLUME",
        "Öppningskurs,Högsta kurs,Lägsta kurs,Stängningskurs,Total volym",
        "Adj Open,Adj High,Adj Low,Adj Close,Adj Volume",
        "Apertura,High,Low,Close,Volumen",
    ],
)
def test_usual_headings(load, header):
    assert_bars(load(CLEAN.replace("Open,High,Low,Close,Volume", header)), DAYS)


@pytest.mark.parametrize(
    ("role", "heading"),
    [("open", "Open of day"), ("open", "Zz"), ("high", "Zz"), ("volume", "Qty"), ("volume", "Zz")],
)
def test_a_column_that_looks_like_a_missing_role_is_asked_about(load, refusal, role, heading):
    text = CLEAN.replace(role.title(), heading)
    assert f"data.roles.{role} to {heading!r}" in refusal(text)
    assert_bars(load(text, roles={role: heading}), DAYS)
    assert len(load(text, roles={role: None})) == len(load(text, reader_version=2)) == 2


@pytest.mark.parametrize(("old", "new"), [("Open", "VWAP"), ("Volume", "Open Interest")])
def test_what_is_known_to_be_something_else_is_not(load, old, new):
    assert new in load(CLEAN.replace(old, new))


@pytest.mark.parametrize("heading", ["close", "ADJ", "settle"])
def test_a_back_adjusted_price_is_never_advised_to_be_dropped(refusal, heading):
    message = refusal(f"DATETIME,{heading}\n2024-01-02,-5\n2024-01-03,0\n2024-01-04,6\n")
    assert "for bars at" in message and "account.future" in message and "drop" not in message


def test_a_flag_that_is_headed_adjusted_is_no_price():
    assert list(load_bars(paying(adjusted=True))["close"]) == list(paying()["close"])


def paying(**columns):
    """A dividend of 1 on the third day, and one new share for ten on the fifth."""
    close = [56.0, 56, 55, 55, 50, 50]
    return pd.DataFrame({"close": close, **columns}, pd.bdate_range("2024-01-01", periods=6))


@pytest.mark.parametrize(
    ("cash", "split"), [("divCash", "splitFactor"), ("Dividends", "Stock Splits")]
)
def test_columns_of_dividends_and_splits_are_used_once(cash, split):
    events = {cash: [0, 0, 1, 0, 0, 0], split: [1, 1, 1, 1, 1.1, 1]}
    frame = load_bars(paying(**events))
    assert list(frame["close"]) == list(load_bars(frame)["close"]) == pytest.approx([50] * 6)
    split, paid = find_actions(read_bars(DataSettings(source=paying(**events))))
    assert [split[3], paid[1], paid.sum()] == pytest.approx([1.1, 1, 1])


def test_the_prices_of_yfinance_already_allow_for_its_dividends():
    frame = paying(**{"Dividends": [0, 0, 0.3, 0, 0, 0], "Stock Splits": 0}).assign(
        close=np.pi * 20
    )
    assert load_bars(frame)["close"].nunique() == 1


@pytest.mark.parametrize(
    ("columns", "shares"), [({}, 1.1), ({"dividend": [0, 0, 1, 0, 5, 0]}, 1), ({"split": 1}, 1)]
)
def test_a_tenth_is_paid_in_shares_unless_a_column_says_cash(columns, shares):
    split, _ = find_actions(read_bars(DataSettings(source=paying(adj_close=50.0, **columns))))
    assert split[3] == shares


RENAMED = pd.DataFrame(
    {
        "date": pd.bdate_range("2024-01-01", periods=4).repeat(2),
        "symbol": ["OLD", "X", "OLD", "X", "NEW", "X", "NEW", "X"],
        "close": [100.0, 5, 101, 5, 102, 5, 103, 5],
    }
)


@pytest.mark.parametrize(
    ("columns", "settings"), [({"isin": ["a", "b"] * 4}, {}), ({}, {"renames": {"OLD": "NEW"}})]
)
def test_a_renamed_ticker_is_one_history(columns, settings):
    settings = DataSettings(source=RENAMED.assign(**columns), symbols=["NEW"], **settings)
    bars = read_bars(settings)
    assert bars.symbols == ("NEW",) and list(bars.close) == [100, 101, 102, 103]
    targets = RENAMED[:1].assign(target=1)
    assert read_targets(targets, bars, [0, 1], settings, 1)[0] == 1


def test_a_likely_rename_is_asked_about():
    question = "'OLD' ends as 'NEW' begins.*data.renames"
    alone = RENAMED[RENAMED["symbol"] != "X"]
    for frame in (alone, RENAMED.assign(prev_close=RENAMED["close"].shift(2))):
        with pytest.raises(ValueError, match=question):
            load_bars(frame)
        assert "OLD" in closes(load_bars(frame, renames={"OLD": None}))
    numbered = load_bars(RENAMED.assign(id=range(8)))
    assert "OLD" in closes(numbered) and "'OLD' ends as 'NEW'" in str(numbered.attrs["notes"])
