"""The same two invented bars in other formats and languages, and with other stamps."""

import gzip
import json
import re
from datetime import datetime, time

import openpyxl
import pandas as pd
import pytest

from rllib_masked_trading.data.inspection.summary import inspect
from rllib_masked_trading.data.reading.formats import sheets as grids
from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError
from tests.data.helpers import CLEAN, DAYS, HOURS, VALUES, A, B, assert_bars

NAMES = ["date", "open", "high", "low", "close", "volume"]
ROWS = [[ms, *values] for ms, values in zip((1705051800000, 1705064400000), VALUES, strict=True)]
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


def notes(frame):
    return "\n".join(frame.attrs["notes"])


def test_kraken(load):
    frame = load(f"1705051800,{A},1500,7\n1705064400,{B},2500,9\n")
    assert_bars(frame, HOURS)
    assert_bars(load(f"1 705 051 800,{A},1500,7\n1 705 064 400,{B},2500,9\n"), HOURS)
    assert list(frame["trades"]) == [7, 9] and "read as Kraken" in notes(frame)


@pytest.mark.parametrize(
    "value",
    [
        ROWS,
        RECORDS,
        [NAMES, *ROWS],
        {name: [record[name] for record in RECORDS] for name in NAMES},
        {"status": "OK", "results": [dict(zip("tohlcv", row, strict=True)) for row in ROWS]},
        [[row[0], *map(str, row[1:]), row[0] + 59_999, "9", 9, "9", "9", "0"] for row in ROWS],
    ],
    ids=["freqtrade", "records", "headed", "columns", "polygon", "binance"],
)
def test_json(write, value):
    assert_bars(load_bars(write("\ufeff" + json.dumps(value, indent=1), "a.json")), HOURS)
    assert_bars(load_bars(write(gzip.compress(json.dumps(value).encode()), "a.json.gz")), HOURS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(ROWS)[:-9], "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ('{"error": "slow down"}', "is not a table"),
        ("[]", "is empty"),
        (json.dumps([RECORDS[0], RECORDS[1] | {"close": [1]}]), "row 2: close '.1.' is not a num"),
        (" " * 200_001, "over the limit"),
    ],
    ids=range(6),
)
def test_json_that_is_no_bars(write, monkeypatch, content, message):
    monkeypatch.setattr(grids, "MAX_BYTES", 200_000)
    with pytest.raises(UserError, match=message):
        load_bars(write(content, "a.json"))


def test_a_folder_of_feather_files_with_a_read_me(tmp_path, write):
    frame = pd.DataFrame(ROWS, columns=NAMES).assign(date=pd.to_datetime(HOURS, utc=True))
    frame.assign(words="x")[["words", *NAMES]].to_feather(tmp_path / "A.feather", chunksize=1)
    write("About these files", "README.txt")
    assert_bars(load_bars(tmp_path), HOURS)
    with pytest.raises(UserError, match="Is the file complete"):
        load_bars(write((tmp_path / "A.feather").read_bytes()[:-20], "cut.feather"))


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name.strip("_"))
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save


def daily(*which):
    return [NAMES, *([datetime.fromisoformat(DAYS[i]), *VALUES[i]] for i in which)]


def test_a_workbook_with_a_cover_a_title_and_times_in_their_own_column(workbook):
    rows = [
        [None, datetime(2024, 1, 12), clock, *values]
        for clock, values in zip((time(9, 30), time(13)), VALUES, strict=True)
    ]
    table = [["Prices"], [], [None, "Date", "Time", *NAMES[1:]], *rows, [None, "Total"]]
    frame = load_bars(workbook(About=[["Exported", "today"]], Prices=table))
    assert_bars(frame, HOURS)
    assert set(frame["symbol"]) == {"book"} and "sheet About: skipped" in notes(frame)


def test_sheets_are_symbols_or_pieces_of_one_history(workbook):
    assert list(load_bars(workbook(ON=daily(0), NO=daily(0, 1)))["symbol"]) == ["NO", "NO", "ON"]
    frame = load_bars(workbook(_2023=daily(0), _2024=daily(1)))
    assert_bars(frame, DAYS)
    assert set(frame["symbol"]) == {"book"}


def test_a_workbooks_numbers_never_take_the_decimal_comma_of_its_text(workbook):
    rows = [["date", "close", "volume"], [DAYS[0], 1.234, "1,5"], [DAYS[1], 1.235, "2,5"]]
    with pytest.raises(UserError, match=r"row 2: volume '1,5' is not a number"):
        load_bars(workbook(Sheet=rows))


@pytest.mark.parametrize(
    "header",
    [
        "日期,开盘,最高,最低,收盘,成交量",
        "日期,開盤價,最高價,最低價,收盤價,成交股數",
        "日付,始値,高値,安値,終値,出来高",
        "날짜,시가,고가,저가,종가,거래량",
        "तारीख,खुला,उच्च,निम्न,बंद,मात्रा",
        "التاريخ,الافتتاح,الأعلى,الأدنى,الإغلاق,الحجم",
        "Дата,Откр.,Макс.,Мин.,Цена,Объем",
        "Data,Otwarcie,Najwyzszy,Najnizszy,Zamkniecie,Wolumen",
        "DATA,OTWARCIE,NAJWYZSZY,NAJNIZSZY,ZAMKNIECIE,WOLUMEN",
        "Datum,Eröffnung,Hoch,Tief,Schlusskurs,Volumen",
        "Date,Ouv.,Plus Haut,Plus Bas,Dernier,Vol.",
        "Fecha,Apertura,Máximo,Mínimo,Último,Vol.",
        "Data,Abertura,Máxima,Mínima,Fechamento,Volume",
        "Data,Apertura,Massimo,Minimo,Chiusura,Volumi",
        "Datum,Open,Hoog,Laag,Slot,Volume",
        "Tarih,Açılış,Yüksek,Düşük,Kapanış,Hacim",
    ],
)
def test_headings_in_other_languages(load, header):
    assert_bars(load(CLEAN.replace(CLEAN.split()[0], f"A title\n{header}")), DAYS)


def test_akshare_has_its_close_second_and_keeps_a_codes_zeros(load):
    frame = load("日期,股票代码,开盘,收盘,最高,最低,成交量\n2024年1月12日,000001,2,3,4,1,1.5万\n")
    assert frame.iloc[0].tolist()[1:] == ["000001", 2, 4, 1, 3, 15_000]


def test_beside_english_headings_a_foreign_word_is_the_users_own(load):
    frame = load("data,date,close,hoch\n7,2024-01-12,1,5\n")
    assert frame.loc[0, ["data", "hoch", "high"]].tolist() == [7, 5, 1]


def test_of_several_times_the_start_is_taken_and_named(write):
    days = zip(DAYS, (A, B), (1500, 2500), strict=True)
    path = write(
        "timeOpen,timeClose,open,high,low,close,volume,timestamp\n"
        + "".join(
            f"{d}T00:00:00Z,{d}T23:59:59.999Z,{p},{v},{d}T23:59:59.999Z\n" for d, p, v in days
        )
    )
    path.write_text(f"{path.read_text()}Total,,{A},4000,\n")
    assert_bars(load_bars(path), DAYS)
    found = inspect(DataSettings(source=path))
    assert found["roles"]["timestamp"] == "timeOpen"
    assert any("timeOpen was taken as the bar's start" in note for note in found["notes"])
    ends = {"roles": {"timestamp": "timestamp"}}
    assert load_bars(path, **ends)["timestamp"].dt.time.eq(time(0)).all()


def test_a_sessions_start_is_no_bars_start(load):
    rows = "".join(f"{hour},2024-01-12 09:00,1\n" for hour in HOURS)
    assert list(load("timestamp,start_time,close\n" + rows)["timestamp"].dt.hour) == [9, 13]


ENDS = ["090500", "091000", "091500", "093000", "093200"]  # a gap, then a short last bar
STARTS = ["09:00", "09:05", "09:10", "09:25", "09:30"]


@pytest.mark.parametrize(
    ("vendor", "header", "row"),
    [
        ("NinjaTrader", "", "20240112 {};2;3;1;2;7\n"),
        ("Finam", "<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>\n", "20240112,{},2,3,1,2,7\n"),
    ],
)
def test_bars_that_carry_their_end(load, vendor, header, row):
    content = header + "".join(map(row.format, ENDS))
    assert re.search(rf"{vendor} stamps.*data\.stamped", notes(load(content)))
    moved = list(load(content)["timestamp"].dt.strftime("%H:%M")) == STARTS
    assert moved == (vendor == "NinjaTrader")  # Finam writes either
    assert "data.stamped" not in notes(load(content, stamped="start"))
    frame = load(content, stamped="end")
    assert list(frame["timestamp"].dt.strftime("%H:%M")) == STARTS
    assert "moved back by 5m" in notes(frame)
    assert len(load(content, stamped="end", end="2024-01-12 09:10")) == 2


VENUES = "ts_event,rtype,publisher_id,close,symbol\n" + "".join(
    f"{day},35,{venue},{venue + i},META\n" for i, day in enumerate(DAYS) for venue in (40, 41, 42)
)


def test_a_filter_keeps_one_venue_and_the_error_for_duplicates_names_it(load, refusal):
    assert "set data.where to {'publisher_id': '40'}" in refusal(VENUES)
    assert list(load(VENUES, where={"publisher_id": 41})["close"]) == [41, 42]
    assert list(load(VENUES, where={"Publisher ID": ["7", "42.0"]})["close"]) == [42, 43]
    assert "publisher_id is never '7'" in refusal(VENUES, where={"publisher_id": 7})
    assert "has no bars" in refusal(VENUES.split()[0], where={"publisher_id": 7})
    assert "did you mean 'publisher_id'" in refusal(VENUES, where={"publisher": 41})
