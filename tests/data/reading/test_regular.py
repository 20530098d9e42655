"""The quick readers against the general ones: the same bars, notes and errors."""

import random

import pandas as pd
import pytest

from rllib_masked_trading.data.reading.formats import delimited as text
from rllib_masked_trading.data.reading.formats import fast_delimited
from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.data.reading.times import parsing
from rllib_masked_trading.errors import UserError

ODD_CELLS = [
    *("", " ", "null", "NaN", "-", "inf", "1e2", "+5", " 7 ", "1.234", "1,5", "$5", "true", "0700"),
    *('"5"', ' "5"', '"1,5"', '"a', 'a"b', '"a"b', '"a""b"', '"a\nb"', '""', "é", "\ufeff5", "\0"),
]
ODD_LINES = ["", " ", "Total,1,1,1,1", "date,symbol,close,volume,x", ",,,,", "a", "1,2,3,4,5,6"]


def outcome(path):
    try:
        frame = load_bars(path)
    except UserError as error:
        return str(error)
    return frame.to_csv(), frame.attrs["notes"]


def untidy(rng):
    rows = [[f"2024-01-{day:02}", "A", f"{day}.5", "10", "1"] for day in range(1, 9)]
    for _ in range(rng.randrange(3)):
        rng.choice(rows)[rng.randrange(5)] = rng.choice(ODD_CELLS)
    lines = ["date,symbol,close,volume,x", *map(",".join, rows)]
    if rng.random() < 0.3:
        lines.insert(rng.randrange(len(lines) + 1), rng.choice(ODD_LINES))
    end = rng.choice(["\n", "\n", "\r\n", "\r", "\r\r\n"])
    content = rng.choice(["", "\ufeff"]) + end.join(lines) + rng.choice([end, ""])
    return content.replace(",", rng.choice(",,;\t"))


@pytest.mark.slow
def test_arrow_reads_what_the_general_reader_does_or_leaves_it_to_that(write, monkeypatch):
    monkeypatch.setattr(fast_delimited, "BLOCK_BYTES", 64)
    monkeypatch.setattr(text, "HEAD", 4)  # so that most of a file is a surprise
    rng, kinds = random.Random(0), []

    def noted(*arguments):
        columns = fast_delimited.regular_body(*arguments)
        kinds.append(columns and str(columns[2].type))
        return columns

    for _ in range(200):
        path = write(untidy(rng))
        monkeypatch.setattr(text, "regular_body", noted)
        quick = outcome(path)
        monkeypatch.setattr(text, "regular_body", lambda *_: None)
        assert quick == outcome(path), path.read_bytes()
    assert min(map(kinds.count, ("double", "string", None))) > 10


@pytest.mark.parametrize(
    "form",
    ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%b %d, %Y %H:%M", "%Y%m%d %H%M%S", "%Y.%m.%dT%H:%M"],
)
def test_many_times_are_read_as_a_few_are(load, form):
    moments = pd.date_range("2024-01-12", periods=parsing.SAMPLE, freq="37min", tz="UTC")
    frame = load("time;close\n" + "".join(f"{text};1\n" for text in moments.strftime(form)))
    assert list(frame["timestamp"]) == list(moments)
