"""What vendors' files look like. To support another vendor, add to these tables."""

from typing import NamedTuple


def _listed(headings: str) -> tuple[str, ...]:
    return tuple(headings.split())


# Headings of a bar's start and of its end, best first. `time_open` may be that of its first trade.
BAR_STARTS = _listed(
    "timeperiodstart periodstart windowstart barstart starttime timestart opentime timeopen "
    "klineopentime candlebegintime begin start"
)
BAR_ENDS = _listed(
    "timeperiodend periodend windowend barend endtime timeend closetime timeclose klineclosetime "
    "end"
)

# The headings that mark each role, best first, in lower case without spaces or punctuation.
FIRST_HEADINGS = {
    role: _listed(headings)
    for role, headings in {
        "timestamp": "timestamp datetime opentime unix unixtimestamp windowstart tsevent date "
        "tradedate tradingdate observationdate dtyyyymmdd datum fecha time gmttime localtime "
        "timeutc utc starttime snappedat dt ts t day " + " ".join(BAR_STARTS),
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

# Those that only version 3 of the reader knows, so that stored runs keep their bars.
_LATER = {
    "timestamp": "dates pricedate pricingdate quotedate businessdate asofdate datadate tradetime "
    "tradedatetime caldt dlycaldt mthcaldt trddt traddt yyyymmdd exchangedate",
    "symbol": "security securityname ric tckrsymb stkcd stockcode",
    "open": "openingprice pxopen openpx priceopen opnpric openprc dlyopen prcod opnprc firstprice "
    "dayopen",
    "high": "highestprice pxhigh highpx pricehigh hghpric askhi dlyhigh prchd hiprc dayhigh",
    "low": "lowestprice pxlow lowpx pricelow lwpric bidlo dlylow prcld loprc daylow",
    "close": "pxlast pxclose closepx lastpx priceclose clspric prc dlyprc mthprc dlyclose prccd "
    "prccm clsprc trdprc1 settle settlement settleprice settlementprice pxsettle",
    "adj_close": "adj adjusted adjprice adjustedprice adjustedcloseprice adjustedclosingprice "
    "backadjusted totreturnindexgrossdvds",
    "volume": "totalvolume tradedvolume volumetraded tradingvolume tradevolume sharevolume "
    "sharestraded noofshares totaltradedquantity tottrdqty ttltradgvol pxvolume dlyvol mthvol "
    "cshtrd dnshrtrd basevolume",
}
HEADINGS = {role: (*first, *_LATER.get(role, "").split()) for role, first in FIRST_HEADINGS.items()}
PERIODS = ("month", "period", "yyyymm", "week")  # times, where no other column is
SOME_VALUE = ("value", "rate", "level", "nav", "px")  # the close, where there is no other column

CONTRACTS = ("contract", "contractmonth", "pricecontract", "deliverymonth", "contractcode")
# What stays the same when a ticker is renamed.
IDS = _listed(
    "permno permanentid permid permaticker compositefigi figi securityid assetid secid sid conid "
    "isin id"
)
CRSP_PRICES, CRSP_RETURNS = ("prc", "dlyprc", "mthprc"), ("ret", "dlyret", "mthret")
HOLDING_RETURNS = (*CRSP_RETURNS, "return", "returns", "totalreturn", "dailyreturn", "pctchg")
DELISTING_RETURNS = ("dlret", "delistingreturn")
# Words of headings that may hold what looks like a price or a volume, and is neither role.
NOT_PRICES = _listed(
    "bid ask offer mid midpoint vwap twap wap vw average avg mean median typical hl2 hlc3 ohlc4 "
    "ma sma ema upper lower prev previous next lag last settle settlement close mark ltp interest "
    "openint oi turnover amount value trades count spread outstanding shrout cap marketcap ratio "
    "change forecast signal"
)

# Columns that show splits and dividends: the last close as the exchange restated it, ...
_FIRST_PREVIOUS = _listed("preclose prevclose previousclose priorclose 前收盘 前收盘价 昨收 昨收价")
_LATER_PREVIOUS = _listed("precloseprice prevcloseprice previouscloseprice prvsclsgpric")
PREVIOUS_CLOSES = _FIRST_PREVIOUS + _LATER_PREVIOUS
# ... a factor, with how it is usually meant (see `split_factors.py`), ...
FACTORS = {
    **dict.fromkeys(("adjfactor", "adjustmentfactor", "adjustfactor", "复权因子"), "multiplier"),
    **dict.fromkeys(("cumadjfactor", "backadjustfactor", "foreadjustfactor"), "multiplier"),
    **dict.fromkeys(("cfacpr", "ajexdi"), "divisor"),
    **dict.fromkeys(("split", "splits", "splitratio", "splitfactor", "splitcoefficient"), "ratio"),
    **dict.fromkeys(("stocksplits", "stocksplit", "factor", "ratio"), "applied"),
}
# ... the cash for a share, on the first bar that trades without it, ...
DIVIDENDS = _listed(
    "dividends dividend divcash cashdividend dividendamount exdividend div divamt dividendpershare"
)
# ... or the bar's return to its holder.
RETURNS = _listed(
    "ret return returns totalreturn dailyreturn dlyret pctchg pctchange changepercent changepct "
    "percentchange 涨跌幅 change chg 涨跌额"
)
LATER_COLUMNS = (*_LATER_PREVIOUS, *DIVIDENDS)  # since version 3 of the reader

# Columns that mark a suspension, each with the cells that do, in lower case.
_YES = ("1", "1.0", "true", "yes", "y")
SUSPENDED = {
    **dict.fromkeys(("suspended", "issuspended", "paused", "ispaused", "halted", "ishalted"), _YES),
    **dict.fromkeys(
        ("tradestatus", "tradingstatus", "交易状态"),
        ("0", "0.0", "false", "suspended", "halted", "停牌", "停牌一天"),
    ),
}

# The roles' headings in other languages. Case, accents and punctuation do not matter.
_COLUMNS = ("timestamp", "time", "symbol", "open", "high", "low", "close", "volume")
LANGUAGES = {
    language: dict(zip(_COLUMNS, row.split("|"), strict=True))
    for language, row in {
        "Chinese": "日期 交易日期 时间 交易时间|时间|股票代码 证券代码 代码|开盘 开盘价|"
        "最高 最高价 高|最低 最低价 低|收盘 收盘价|成交量 交易量",
        "Chinese, traditional": "時間|時間|證券代號 股票代號 代號|開盤 開盤價 開市|最高價|最低價|"
        "收盤 收盤價 收市|成交股數",
        "Japanese": "日付 日付け 日時 年月日|時刻|銘柄コード コード|始値|高値|安値|"
        "終値|出来高 売買高",
        "Korean": "날짜 일자 일시|시간|종목코드 티커|시가|고가|저가|종가|거래량",
        "Hindi": "तारीख दिनांक|समय||खुला ओपन|उच्च|निम्न|बंद अंतिम|वॉल्यूम मात्रा",
        "Arabic": "التاريخ تاريخ|الوقت|الرمز|الافتتاح افتتاح|الأعلى أعلى|الأدنى أدنى|"
        "الإغلاق إغلاق آخر_سعر|الحجم الكمية_المتداولة",
        "Russian": "дата|время|тикер|открытие откр.|максимум макс.|минимум мин.|"
        "закрытие цена|объём",
        "Polish": "data|czas godzina|walor|otwarcie kurs_otwarcia|najwyższy kurs_maksymalny|"
        "najniższy kurs_minimalny|zamknięcie kurs_zamknięcia ostatnio|wolumen wol.",
        "German": "datum|zeit uhrzeit|isin wkn|eröffnung eröffnungskurs eröffn. erster|"
        "hoch tageshoch|tief tagestief|schluss schlusskurs zuletzt|stück stücke volumen",
        "French": "date|heure||ouverture ouv. ouvr|plus_haut haut|plus_bas bas|"
        "clôture fermeture dernier clot|volume",
        "Spanish": "fecha|hora|símbolo|apertura|máximo máx.|mínimo mín.|cierre último|volumen",
        "Portuguese": "data|hora|ativo código|abertura|máxima|mínima|fechamento|volume",
        "Italian": "data|ora||apertura|massimo|minimo|chiusura ultimo|volumi",
        "Dutch": "datum|tijd||openingskoers|hoog|laag|slot slotkoers laatste|volume",
        "Turkish": "tarih|saat|sembol|açılış|yüksek en_yüksek|düşük en_düşük|"
        "kapanış şimdi|hacim hac.",
        "Swedish": "datum|tid||öppningskurs öppning öppen|högsta högsta_kurs högst|"
        "lägsta lägsta_kurs lägst|stängningskurs stängning slutkurs senaste|volym total_volym",
        "Danish and Norwegian": "dato|tid||åbningskurs åbning åpningskurs åpning|"
        "højeste højeste_kurs høj høyeste høy|laveste laveste_kurs lav|"
        "lukkekurs slutkurs sluttkurs sidste siste|volum antal antall",
        "Finnish": "päivämäärä päivä pvm|aika||avaus avauskurssi|ylin|alin|"
        "päätös päätöskurssi viimeisin|volyymi määrä",
    }.items()
}

# Cells that hold no value, in lower case.
MISSING = ("", "-", "--", "—", "–", ".", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none")

# The first cell of the rows that pandas writes above yfinance's two levels of columns.
TICKER_ROW = ("ticker", "tickers", "symbol", "symbols")

# How Bloomberg names a security.
SECURITY = r".+ (Equity|Index|Comdty|Curncy|Govt|Corp|Pfd|EQUITY|INDEX|COMDTY|CURNCY)"


class Vendor(NamedTuple):
    """A file is this vendor's if it has all of `headings`, or if they match `line`, with commas
    between them; or, having no header, if its first row matches `row`, with `|` between cells and
    decimal points for decimal commas."""

    name: str
    headings: tuple[str, ...] = ()
    row: str = ""
    header: str = ""  # the columns of a file that matches `row`
    date_order: str | None = None  # settles dates that could be read either way
    zone: str = ""  # advice for a vendor whose times carry no zone and are not UTC
    line: str = ""
    stamps: str = ""  # what to know of a vendor whose intraday bars may carry their end
    always_ends: bool = False
    since: int = 1  # the version of the reader


_NUMBER = r"\|[^|:]*"
_OHLCV = "open high low close volume"
_SERVER_TIME = "MetaTrader writes the broker's server time"
_EST = "HistData writes EST all year, which is Etc/GMT+5"

VENDORS = (
    Vendor("Nasdaq.com", headings=("closelast",), date_order="month-first"),
    Vendor("MetaTrader 5", headings=("tickvol",), zone=_SERVER_TIME),
    Vendor(
        "Finam",
        line=r"(?i)(<TICKER>,<PER>,)?<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>",
        zone="Finam writes Moscow's time, which is Europe/Moscow",
        stamps="Finam stamps a bar with its start or its end, as was chosen for the export",
    ),
    Vendor(
        "AkShare",
        headings=("时间", "开盘", "收盘"),
        zone="AkShare writes the exchange's time, such as Asia/Shanghai",
        stamps="China's minute bars, as AkShare has them, are usually stamped with their end",
    ),
    Vendor(
        "Baostock",
        headings=("time", "adjustflag"),
        zone="Baostock writes Asia/Shanghai",
        stamps="Baostock stamps a bar with its end",
        always_ends=True,
        since=3,
    ),
    Vendor(
        "Binance",
        row=rf"[\d.eE+]+({_NUMBER}){{5}}\|[\d.eE+]{{7,}}({_NUMBER}){{5}}",
        header="open_time open high low close volume close_time quote_volume count "
        "taker_buy_volume taker_buy_quote_volume ignore",
    ),
    Vendor(
        "MetaTrader",
        row=rf"[^|]+\|\d\d?:[^|]+({_NUMBER}){{4,7}}",
        header=f"date time {_OHLCV} real_volume spread",
        zone=_SERVER_TIME,
    ),
    Vendor(
        "NinjaTrader",  # HistData's layout, but for a volume above 0
        row=rf"\d{{8}} \d{{6}}({_NUMBER}){{4}}\|[^|:]*[1-9][^|:]*",
        header=f"timestamp {_OHLCV}",
        stamps="NinjaTrader stamps a bar with its end",
        always_ends=True,
    ),
    Vendor(
        "HistData",
        row=rf"\d{{8}} \d{{6}}({_NUMBER}){{4,5}}",
        header=f"timestamp {_OHLCV}",
        zone=_EST,
    ),
    Vendor(
        "HistData for MetaStock",
        row=rf"[A-Za-z][^|]*\|\d{{12}}({_NUMBER}){{4,5}}",
        header=f"symbol timestamp {_OHLCV}",
        zone=_EST,
    ),
    Vendor(
        "MetaTrader 5",
        row=rf"\d{{4}}\.\d\d\.\d\d[^|]*({_NUMBER}){{6,7}}",
        header=f"timestamp {_OHLCV} real_volume spread",
        zone=_SERVER_TIME,
    ),
    Vendor(
        "Kraken",
        row=rf"\d(\W?\d{{3}}){{3}}(\.0*)?({_NUMBER}){{6}}",
        header=f"timestamp {_OHLCV} trades",
    ),
    Vendor("plain OHLCV", row=rf"[^|]+({_NUMBER}){{4,5}}", header=f"timestamp {_OHLCV}"),
)

# File names that hold a symbol among other things. The symbol is the first group.
FILE_NAMES = (
    r"([A-Z0-9_]+)-\d+(?:s|m|h|d|w|mo)-\d{4}-\d\d.*",  # Binance
    r"(?:DAT|HISTDATA_COM)_[A-Z]+_([A-Z0-9]+)_M1.*",  # HistData
    r"(.+)_(?:[MH]\d+|Daily|Weekly|Monthly)_\d{12}_\d{12}",  # MetaTrader 5
    r"(.+) Historical Data.*",  # Investing.com
)
