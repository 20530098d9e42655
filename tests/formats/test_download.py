"""A file of `download` must be read and extended by every later release. Never rewrite one."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from rllib_masked_trading import load_bars
from rllib_masked_trading.live.brokers.paper import Paper
from rllib_masked_trading.workflows.download import FORMAT_VERSION, download

DAYS = pd.date_range("2024-06-03", periods=5, tz="UTC")


class Vendor(Paper):
    """The stored files name it as their broker, and have its first three days."""

    def bars(self, symbols, start, end):
        prices = dict.fromkeys(("open", "high", "low", "close", "adj_close"), range(50, 55))
        bars = pd.DataFrame(prices, dtype=float).assign(timestamp=DAYS, symbol="A", volume=10.0)
        return bars[(start <= DAYS) & (end > DAYS)]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_download_is_read_and_extended(version, tmp_path):
    file = shutil.copy(Path(__file__).with_name(f"download_v{version}.parquet"), tmp_path)
    assert load_bars(file)["close"].tolist() == [50, 51, 52]
    assert download(out=file).added == 2
    bars = load_bars(file)
    assert (bars["close"].tolist(), list(bars["timestamp"])) == ([*range(50, 55)], list(DAYS))
