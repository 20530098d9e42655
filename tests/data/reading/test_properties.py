import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.errors import UserError

QUICK = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
CLEAN = load_bars("synthetic:planted?bars=20&symbols=2&interval=25h").drop(columns="signal")
CLEAN[["open", "high", "low", "close"]] *= 100
CLEAN = CLEAN.round({"open": 2, "high": 2, "low": 2, "close": 2})


@pytest.mark.slowest
@settings(QUICK, max_examples=40)
@given(
    separator=st.sampled_from(",;\t|"),
    marks=st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), ("\u00a0", ",")]),
    dates=st.sampled_from(
        ["%Y-%m-%dT%H:%M%z", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d %B %Y %H:%M"]
    ),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from(["", "Prices; daily, 2000\n\n"]),
    columns=st.permutations(list(CLEAN.columns)),
    rows=st.permutations(range(len(CLEAN))),
)
def test_any_mix_of_spellings_gives_the_clean_bars(
    load, separator, marks, dates, ending, case, title, columns, rows
):
    def spell(value):
        if isinstance(value, float):
            return f"{value:,.2f}".translate({ord(","): marks[0], ord("."): marks[1]})
        return value.strftime(dates) if isinstance(value, pd.Timestamp) else value

    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending)
    writer.writerow(map(case, columns))
    writer.writerows(map(spell, row) for row in CLEAN.loc[rows, columns].itertuples(index=False))
    # Shuffled, 01/02/00 could be year-first too.
    order = "month-first" if "%y" in dates else None
    pd.testing.assert_frame_equal(load(title + text.getvalue(), date_order=order), CLEAN)


@settings(QUICK, max_examples=100)
@given(
    st.lists(
        st.tuples(st.integers(0, 260), st.integers(0, 30), st.text(',;"\n\t -.:/e09é', max_size=4)),
        min_size=1,
        max_size=3,
    )
)
@pytest.mark.slow
def test_a_damaged_file_gives_sound_bars_or_a_message(load, edits):
    text = CLEAN[:3].to_csv(index=False)
    for start, length, new in edits:
        text = text[:start] + new + text[start + length :]
    try:
        frame = load(text)
    except UserError as error:
        assert "bars.csv" in str(error)
    else:
        assert np.isfinite(frame[["high", "volume"]]).all(axis=None)
        assert ((frame["low"] > 0) & frame["close"].between(frame["low"], frame["high"])).all()
        assert not frame.duplicated(["symbol", "timestamp"]).any()
