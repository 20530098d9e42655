import csv
import io
import random

import pandas as pd
import pytest

from rllib_masked_trading.data.reading.formats import delimited
from rllib_masked_trading.data.reading.formats.sources import find_files
from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.data.reading.times import parsing
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

CELLS = ["", "1", "1.5", " 7 ", "é", '"5"', ' "5"', '"1,5"', 'a"b', '"a"b', '"a""b"', '"a\nb\nc"']
TOP = "date,close,volume\n2024-01-01,1,1\n2024-01-02,2,1\n"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 16)
    monkeypatch.setattr(delimited, "BATCH", 2)
    monkeypatch.setattr(delimited, "HEAD", 3)  # so that the rest of a file is a surprise


def test_untidy_rows_have_the_cells_that_pythons_csv_finds(write):
    rng = random.Random(0)
    for _ in range(60):
        rows = [rng.choices(CELLS, k=rng.choice([0, 1, 2, 3, 3, 3])) for _ in range(12)]
        content = TOP + "".join(",".join(row) + rng.choice(["\n", "\n", ",\n"]) for row in rows)
        found = list(csv.reader(io.StringIO(content), skipinitialspace=True))[1:]
        path = str(write(content.replace("\n", rng.choice(["\n", "\r\n", "\r"]))))
        table = delimited.text_table(find_files(path)[0][0], DataSettings(source=path))
        for position, column in table.read([0, 1, 2]).items():
            expected = [[*row, "", "", ""][position].strip() for row in found]
            assert column.cells.to_pylist() == expected, content


@pytest.mark.parametrize(
    ("odd", "problem"),
    [("2024-01-05,5,1,9", " has more cells than the 3"), ('2024-01-05,"5,1', ": a quote is never")],
)
def test_a_broken_row_is_named_past_blank_and_short_ones(write, odd, problem):
    with pytest.raises(UserError, match=f"row 7{problem}"):
        load_bars(write(f"{TOP}\n2024-01-03,3\n2024-01-04,4,1,\n{odd}\n" + "2024-01-06,6,1\n" * 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%b %d, %Y %H:%M", "%Y%m%d %H%M%S", "%Y.%m.%dT%H:%M"],
)
def test_many_times_are_read_as_a_few_are(load, form):
    moments = pd.date_range("2024-01-12", periods=parsing.SAMPLE, freq="37min", tz="UTC")
    frame = load("time;close\n" + "".join(f"{text};1\n" for text in moments.strftime(form)))
    assert list(frame["timestamp"]) == list(moments)
