"""What vendors' files look like. To support another vendor, add to these tables."""

from typing import NamedTuple

# The headings that mark each role, best first, in lower case without spaces or punctuation.
HEADINGS = {
    role: tuple(headings.split())
    for role, headings in {
        "timestamp": "timestamp datetime opentime unix unixtimestamp windowstart tsevent date "
        "tradedate tradingdate observationdate dtyyyymmdd datum fecha time gmttime localtime "
        "timeutc utc starttime snappedat dt ts t day",
        "time": "time timeofday",
        "symbol": "symbol ticker tic tickersymbol tscode instrument pair code stock asset name",
        "open": "open openprice opening o",
        "high": "high highprice h",
        "low": "low lowprice l",
        "close": "close closelast closeprice closingprice closing c last lastprice price",
        "adj_close": "adjclose adjustedclose closeadj",
        "volume": "volume tickvol tickvolume vol volumefrom v",
        "target": "target",
    }.items()
}

# Cells that hold no value, in lower case.
MISSING = ("", "-", "--", "—", "–", ".", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none")

# The first cell of the rows that pandas writes above yfinance's two levels of columns.
TICKER_ROW = ("ticker", "tickers", "symbol", "symbols")


class Vendor(NamedTuple):
    """A file is this vendor's if it has all of `headings`; or, having no header, if its first row
    matches `row`, with `|` between cells and decimal points for decimal commas."""

    name: str
    headings: tuple[str, ...] = ()
    row: str = ""
    header: str = ""  # the columns of a file that matches `row`
    date_order: str | None = None  # settles dates that could be read either way
    zone: str = ""  # advice for a vendor whose times carry no zone and are not UTC


_NUMBER = r"\|[^|:]*"
_SERVER_TIME = "MetaTrader writes the broker's server time"

VENDORS = (
    Vendor("Nasdaq.com", headings=("closelast",), date_order="month-first"),
    Vendor("MetaTrader 5", headings=("tickvol",), zone=_SERVER_TIME),
    Vendor(
        "Binance",
        row=rf"[\d.eE+]+({_NUMBER}){{5}}\|[\d.eE+]{{7,}}({_NUMBER}){{5}}",
        header="open_time open high low close volume close_time quote_volume count "
        "taker_buy_volume taker_buy_quote_volume ignore",
    ),
    Vendor(
        "MetaTrader",
        row=rf"[^|]+\|\d\d?:[^|]+({_NUMBER}){{4,7}}",
        header="date time open high low close volume real_volume spread",
        zone=_SERVER_TIME,
    ),
    Vendor(
        "HistData",
        row=rf"\d{{8}} \d{{6}}({_NUMBER}){{4,5}}",
        header="timestamp open high low close volume",
        zone="HistData writes EST all year, which is Etc/GMT+5",
    ),
    Vendor(
        "HistData for MetaStock",
        row=rf"[A-Za-z][^|]*\|\d{{12}}({_NUMBER}){{4,5}}",
        header="symbol timestamp open high low close volume",
        zone="HistData writes EST all year, which is Etc/GMT+5",
    ),
    Vendor(
        "MetaTrader 5",
        row=rf"\d{{4}}\.\d\d\.\d\d[^|]*({_NUMBER}){{6,7}}",
        header="timestamp open high low close volume real_volume spread",
        zone=_SERVER_TIME,
    ),
    Vendor(
        "plain OHLCV",
        row=rf"[^|]+({_NUMBER}){{4,5}}",
        header="timestamp open high low close volume",
    ),
)

# File names that hold a symbol among other things. The symbol is the first group.
FILE_NAMES = (
    r"([A-Z0-9_]+)-\d+(?:s|m|h|d|w|mo)-\d{4}-\d\d.*",  # Binance
    r"(?:DAT|HISTDATA_COM)_[A-Z]+_([A-Z0-9]+)_M1.*",  # HistData
    r"(.+)_(?:[MH]\d+|Daily|Weekly|Monthly)_\d{12}_\d{12}",  # MetaTrader 5
    r"(.+) Historical Data.*",  # Investing.com
)
