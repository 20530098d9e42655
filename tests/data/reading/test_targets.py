import pytest

from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.reading.targets import read_targets
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

BARS = "date,symbol,close\n2024-01-12,A,1\n2024-01-15,A,1\n2024-01-16,A,1\n2024-01-15,B,1\n"


@pytest.fixture
def asked(write):
    def asked(text, **settings):
        data = DataSettings(source=write(BARS), separator=",", **settings)
        path = write(text, "targets.csv")
        levels = read_targets(path, read_bars(data), [-1, -0.5, 0, 1 / 3], data, 100).tolist()
        return [level if level == level else None for level in levels]

    return asked


@pytest.mark.parametrize(
    "text",
    [
        "timestamp,symbol,target\n2024-01-12,A,-0.5\n2024-01-16,A,0\n2024-01-15,B,0.33333\n",
        "Signals\r\n\r\nTarget;Ticker;Date\r\n0,33333;b;15.01.2024\r\n0;A;16.01.2024\r\n"
        "-0,5;A;12.01.2024\r\n-0,5;A;12.01.2024\r\n;A;15.01.2024\r\n;;\r\n",
        ",symbol,target\n2024-01-11T19:00-05:00,A,-50%\n2024-01-16,A,0\n2024-01-15,B,33.333%\n",
    ],
)
def test_rows_land_on_their_bars(asked, text):
    assert asked(text) == [-0.5, None, 0, 1 / 3]
    assert asked("timestamp,symbol,target\n") == [None] * 4


def test_a_row_without_a_symbol_applies_to_all(asked):
    text = "timestamp,target\n2024-01-12,-1\n2024-01-15,0\n"
    assert asked(text) == asked(text, timezone="Asia/Tokyo") == [-1, 0, None, 0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2024-01-15,C,0", "row 3: symbol 'C' is not among the source's symbols, 'A', 'B'"),
        ("2024-01-16,B,0", "row 3: timestamp '2024-01-16' matches no bar of its symbol"),
        ("2024-01-16,B,0", "row 3: .* nearest is 2024-01-15T00:00:00"),
        ("2024-01-15 16:00,A,0", "row 3: .* nearest is 2024-01-16T00:00:00"),
        ("2024-01-15,A,500", "row 3: target '500' is not a valid target, .* at most 100"),
        ("2024-01-15,A,buy", "row 3: target 'buy' is not a number"),
        ("2024-01-12,A,-1", "row 3: target '-1' conflicts with row 2"),
        ("01/02/2024,A,0", r"row 3: .*data\.date_order"),
    ],
)
def test_bad_rows(asked, row, message):
    with pytest.raises(UserError, match=f"targets.csv, {message}"):
        asked(f"timestamp,symbol,target\n2024-01-12,A,0\n{row}\n")


@pytest.mark.parametrize("text", ["date,signal\n2024-01-12,0\n", "2024-01-12,0\n"])
def test_the_header_is_required(asked, text):
    with pytest.raises(UserError, match="header timestamp,target"):
        asked(text)
