"""Bars that the tests of reading and of leaks share."""

from pathlib import Path

import numpy as np
import pandas as pd

SPX = Path(__file__).parents[3] / "shared/data/long_spx_daily_stooq.csv"
VALUES = [[1200.5, 1210.25, 1190.0, 1205.75, 1500], [1206.0, 1230.5, 1201.0, 1222.0, 2500]]
A, B = "1200.5,1210.25,1190,1205.75", "1206,1230.5,1201,1222"
DAYS = ["2024-01-12", "2024-01-16"]
HOURS = ["2024-01-12 09:30", "2024-01-12 13:00"]
CLEAN = f"Date,Open,High,Low,Close,Volume\n2024-01-12,{A},1500\n2024-01-16,{B},2500\n"


def assert_bars(frame, times, values=VALUES):
    assert list(frame["timestamp"]) == list(pd.to_datetime(times, utc=True))
    np.testing.assert_allclose(frame[["open", "high", "low", "close", "volume"]], values, 1e-14)
