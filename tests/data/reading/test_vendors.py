"""The same two invented bars, as each vendor and each spreadsheet would write them."""

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading.data.reading.load import load_bars
from tests.data.helpers import CLEAN, DAYS, HOURS, VALUES, A, B, assert_bars

KLINES = f"{{0}},{A},1500,{{0}},9,9,9,9,0\n{{1}},{B},2500,{{1}},9,9,9,9,0\n"

DAILY = {
    "yahoo": "Date,Open,High,Low,Close,Adj Close,Volume\n"
    f"2024-01-12,{A},1205.75,1500\n2024-01-15,null,null,null,null,null,null\n"
    f"2024-01-16,{B},1222,2500\n",
    "yahoo's page": "Date\tOpen\tHigh\tLow\tClose*\tAdj Close**\tVolume\n"
    "Jan 16, 2024\t1,206.00\t1,230.50\t1,201.00\t1,222.00\t1,222.00\t2,500\n"
    "Jan 12, 2024\t1,200.50\t1,210.25\t1,190.00\t1,205.75\t1,205.75\t1,500\n",
    "yfinance": "Price,Open,High,Low,Close,Volume\nTicker,X,X,X,X,X\nDate,,,,,\n"
    f"2024-01-12,{A},1500\n2024-01-16,{B},2500\n",
    "yfinance, index reset": "Date,Open,High,Low,Close,Volume\n,X,X,X,X,X\n"
    f"2024-01-12,{A},1500\n2024-01-16,{B},2500\n",
    "nasdaq.com": "Date, Close/Last, Volume, Open, High, Low\n"
    "01/16/2024, $1222, 2500, $1206, $1230.5, $1201\n"
    '01/12/2024, "$1,205.75", 1500, $1200.5, $1210.25, $1190\n',
    "investing.com": '\ufeff"Date","Price","Open","High","Low","Vol.","Change %"\n'
    '"Jan 16, 2024","1,222.0","1,206.0","1,230.5","1,201.0","2.50K","1.35%"\n'
    '"Jan 12, 2024","1,205.75","1,200.5","1,210.25","1,190.0","0.0015M","-0.2%"\n',
    "stooq's archive": "<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>,<OPENINT>\n"
    f"X.US,D,20240112,000000,{A},1500,0\nX.US,D,20240116,000000,{B},2500,0\n",
    "metatrader 5": "<DATE>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<TICKVOL>,<VOL>,<SPREAD>\n"
    f"2024.01.12,{A},1500,0,3\n2024.01.16,{B},2500,0,3\n".replace(",", "\t"),
    "alpha vantage": CLEAN.replace("Open,High,Low,Close", "1. open,2. high,3. low,4. close"),
    "quantmod": CLEAN.replace(CLEAN.split()[0], "Index,X.Open,X.High,X.Low,X.Close,X.Volume"),
    "unnamed index": CLEAN.removeprefix("Date"),
    "full-width figures": CLEAN.translate({code: code + 0xFEE0 for code in b"-.0123456789"}),
    "an empty time column": "timestamp," + CLEAN.replace("Date", "timeOpen").replace("\n2", "\n,2"),
    "no header": CLEAN.partition("\n")[2],
    "capitals, spaces": CLEAN.upper().replace(",", " , "),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "many blank lines": CLEAN.replace("1500\n", "1500" + "\n" * 5000),
    "pipes": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "titles": f'sep=,\n"Prices, daily",,,,,\nExported,2024-02-01\n\n{CLEAN}',
    "footers": f"{CLEAN},,,,,\nTotal,{A},4000\nDownloaded from a vendor\n",
    "trailing separators": CLEAN.replace("0\n", "0,,\n"),
    "two files joined": CLEAN + CLEAN,
    "german spreadsheet": "Date;Open;High;Low;Close;Volume\n"
    "12.01.2024;1.200,5;1.210,25;1.190;1.205,75;1.500\n16.01.2024;1.206;1.230,5;1.201;1.222;2.500",
    "french spreadsheet": "Date;Open;High;Low;Close (EUR);Volume\n"
    "12/01/2024;1\u202f200,5 €;1 210,25;1 190;1 205,75;1 500\n"
    "16/01/2024;1206;1230,5;1201;1222;2500",
}
INTRADAY = {
    "binance, ms": KLINES.format(1705051800000, 1705064400000),
    "binance, ms then us": KLINES.format(1705051800000, 1705064400000000),
    "binance futures": "open_time,open,high,low,close,volume,close_time,quote_volume,count,a,b,c\n"
    + KLINES.format(1705051800000, 1705064400000),
    "cryptodatadownload": "https://www.CryptoDataDownload.com\n"
    "Unix,Date,Symbol,Open,High,Low,Close,Volume USDT,Volume BTC\n"
    f"1705064400,2024-01-12 01-PM,X,{B},9,2500\n1705051800000,2024-01-12 09-AM,X,{A},9,1500\n",
    "cryptodatadownload, rounded by a spreadsheet": "https://www.CryptoDataDownload.com,,,,,,,\n"
    "unix,date,symbol,open,high,low,close,Volume BTC\n"
    f"1.71E+12,2024/1/12 13:00,X,{B},2500\n1.71E+12,2024/1/12 9:30,X,{A},1500\n",
    "metatrader 4": f"2024.01.12,09:30,{A},1500\r\n2024.01.12,13:00,{B},2500\r\n",
    "metatrader 4, decimal commas": "2024.01.12;09:30;1200,5;1210,25;1190;1205,75;1500\n"
    "2024.01.12;13:00;1206;1230,5;1201;1222;2500\n",
    "metatrader 5, a chart saved": f"2024.01.12 09:30,{A},1500,0\n2024.01.12 13:00,{B},2500,0\n",
    "histdata": f"20240112 093000,{A},1500\n20240112 130000,{B},2500\n".replace(",", ";"),
    "histdata for metastock": f"X,202401120930,{A},1500\nX,202401121300,{B},2500\n",
    "stooq, zeros lost": "<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>\n"
    f"20240112,93000,{A},1500\n20240112,130000,{B},2500\n",
    "tradingview": "time,open,high,low,close,Plot,Plot,Volume MA,Volume\n"
    f"1705051800,{A},NaN,1,9,1500\n1705064400,{B},2,3,9,2500\n",
    "alpaca": "symbol,timestamp,open,high,low,close,volume,trade_count,vwap\n"
    f"X,2024-01-12T09:30:00Z,{A},1500,9,9\nX,2024-01-12 08:00:00-05:00,{B},2500,9,9\n",
    "polygon": f",T,o,h,l,c,v,t\n0,X,{A},1500,1705051800000\n1,X,{B},2500,1705064400000\n",
    "polygon's flat files": "ticker,open,high,low,close,volume,window_start\n"
    f"X,{A},1500,1705051800000000000\nX,{B},2500,1705064400000000000\n",
    "date beside a full time": "date,time,open,high,low,close,volume\n"
    f"2024-01-12,1705051800,{A},1500\n2024-01-12,1705064400,{B},2500\n",
    "time as a share of the day": "date,time,open,high,low,close,volume\n"
    f"45303,0.395833333,{A},1500\n45303,0.541666667,{B},2500\n",
}


@pytest.mark.parametrize("vendor", DAILY)
def test_daily_files(load, vendor):
    assert_bars(load(DAILY[vendor]), DAYS)


@pytest.mark.parametrize("vendor", INTRADAY)
def test_intraday_files(load, vendor):
    assert_bars(load(INTRADAY[vendor]), HOURS)


@pytest.fixture
def two_tickers():
    """As `yfinance.download` returns them; 7203.T lists a day later."""
    index = pd.DatetimeIndex(DAYS, name="Date")
    one = pd.DataFrame(VALUES, index, ["Open", "High", "Low", "Close", "Volume"])
    return pd.concat({"NA": one, "7203.T": one[1:] * 2}, axis=1, names=["Ticker", "Price"])


@pytest.mark.parametrize("form", ["frame", "csv", "parquet", "flattened", "long", "unlabelled"])
@pytest.mark.parametrize("by_ticker", [False, True])
def test_several_tickers(two_tickers, write, tmp_path, form, by_ticker):
    source = two_tickers if by_ticker else two_tickers.swaplevel(axis=1).sort_index(axis=1)
    if form == "parquet":
        source.to_parquet(source := tmp_path / "bars.parquet")
    elif form == "flattened":
        source = write(source.set_axis(source.columns.map("_".join), axis=1).to_csv())
    elif form == "long":
        source = source.stack("Ticker")
    elif form != "frame":
        source = write(
            (source if form == "csv" else source.rename_axis(columns=[None] * 2)).to_csv()
        )
    frame = load_bars(source)
    assert list(frame["symbol"]) == ["7203.T", "NA", "NA"]
    assert_bars(frame, DAYS[1:] + DAYS, [np.multiply(VALUES[1], 2), *VALUES])


def test_a_first_row_with_no_time_is_named_in_a_file_with_no_header(refusal):
    assert "row 1: timestamp '' is empty" in refusal(f",{A},1500\n2024-01-16,{B},2500\n")


def test_a_table_of_closes_headed_by_tickers(load):
    frame = load("Date,AAPL,C\n2024-01-12,1,3\n2024-01-16,2,4\n")
    assert list(zip(frame["symbol"], frame["close"], strict=True)) == [
        ("AAPL", 1),
        ("AAPL", 2),
        ("C", 3),
        ("C", 4),
    ]


def test_what_load_bars_returns_loads_again(load):
    frame = load(INTRADAY["tradingview"])
    assert list(frame.columns[7:]) == ["Plot", "Plot.1", "Volume MA"]
    pd.testing.assert_frame_equal(load_bars(frame), frame)


def test_a_frame_is_left_as_it_was():
    index = pd.DatetimeIndex(["2024-01-12 04:30", "2024-01-12 08:00"], tz="America/New_York")
    source = pd.DataFrame(VALUES, index, ["open", "high", "low", "close", "volume"])
    source["adj close"] = source["close"] / 2
    before = source.copy()
    assert_bars(load_bars(source), HOURS, np.multiply(VALUES, [0.5, 0.5, 0.5, 0.5, 1]))
    pd.testing.assert_frame_equal(source, before)


def test_settings_override_each_guess(load):
    text = f"1 2\nnotes\n{A},1500,12~01~24\n{B},2500,16~01~24\n".replace(",", ":")
    frame = load(
        text.encode("utf-16"),
        encoding="utf-16",
        separator=":",
        skip_rows=2,
        header=["a", "high", "low", "b", "volume", "when"],
        roles={"open": "a", "close": "b", "timestamp": "when"},
        time_format="%d~%m~%y",
        symbol=7203,
    )
    assert_bars(frame, DAYS)
    assert set(frame["symbol"]) == {"7203"}


def test_roles_find_a_header_in_another_language(load):
    text = CLEAN.replace("Date,Open,High,Low,Close", "Kurse\nTag,Open,High,Low,Schluß")
    assert_bars(load(text, roles={"timestamp": "tag", "close": "Schluß"}), DAYS)
