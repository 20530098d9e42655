"""Time and peak memory of reading bars and computing their features, beside plain pandas.

    python -m benchmarks.loading [--bars 10000000]

Each figure comes from a fresh process. Memory is the peak resident size above that after imports.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from rllib_masked_trading.data.bars import PRICES
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.settings import DataSettings


def write(folder: Path, count: int) -> None:
    source = f"synthetic:random-walk?bars={count}&interval=1m&volatility=0.0002"
    bars = read_bars(DataSettings(source=source))
    table = pa.table(
        {
            "timestamp": bars.time.view("datetime64[us]").astype("datetime64[s]"),
            **{name: getattr(bars, name).round(4) for name in (*PRICES, "volume")},
        }
    )
    pyarrow.csv.write_csv(table, folder / "bars.csv")
    pyarrow.parquet.write_table(table, folder / "bars.parquet")


def measure(path: Path, ours: bool) -> tuple[float, int]:
    prepare(DataSettings(source="synthetic:planted?bars=500"))  # compile first
    before, start = peak_bytes(), time.perf_counter()
    if ours:
        prepare(DataSettings(source=path))
    elif path.suffix == ".csv":
        pd.read_csv(path, parse_dates=["timestamp"])
    else:
        pd.read_parquet(path)
    return time.perf_counter() - start, peak_bytes() - before


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bars", type=int, default=10_000_000)
    largest = parser.parse_args().bars
    print("| file | bars | seconds | peak MB | bytes a bar | time / pandas | memory / pandas |")
    print("|---|---|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for count in (largest // 5, largest):
            pool.submit(write, Path(folder), count).result()
            for kind in ("csv", "parquet"):
                path = Path(folder) / f"bars.{kind}"
                seconds, peak = pool.submit(measure, path, True).result()
                peer_seconds, peer_peak = pool.submit(measure, path, False).result()
                print(
                    f"| {kind}, {path.stat().st_size / 1e6:.0f} MB | {count:,} | {seconds:.1f} "
                    f"| {peak / 1e6:,.0f} | {peak / count:.0f} | {seconds / peer_seconds:.1f}× "
                    f"| {peak / max(peer_peak, 1):.1f}× |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
