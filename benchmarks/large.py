"""`train` on a large CSV, beside reading that file and training on a small one; and the memory of
a large backtest.

    python -m benchmarks.large [--bars 10000000] [--market planted]

Each is a whole command in a fresh process, once the code is compiled. The time of reading leaves
out that of starting Python.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.common import table

SMALL, BACKTEST = 20_000, 2_000_000
WRITE = """import sys, pyarrow as pa, pyarrow.csv
from rllib_masked_trading import load_bars
bars = load_bars(sys.argv[1])
times, bars = bars.pop("timestamp").dt.tz_localize(None).dt.as_unit("s"), bars.round(4)
bars = bars if bars["symbol"].nunique() > 1 else bars.drop(columns="symbol")
pyarrow.csv.write_csv(pa.Table.from_pandas(bars.assign(timestamp=times)), sys.argv[2])"""
READ = "import sys; from rllib_masked_trading import load_bars; load_bars(sys.argv[1])"


def run(folder, *arguments):
    """Seconds, CPU seconds and the peak MB of the process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1.024e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bars", type=int, default=10_000_000)
    parser.add_argument("--symbols", type=int, default=1)
    parser.add_argument("--market", choices=("planted", "random-walk"), default="planted")
    given = parser.parse_args()
    columns = "[signal]" if given.market == "planted" else "[]"
    with tempfile.TemporaryDirectory() as folder:
        for name, bars in {"small": SMALL, "medium": BACKTEST, "large": given.bars}.items():
            symbols = given.symbols if name == "large" else 1
            options = f"bars={bars // symbols}&symbols={symbols}&interval=1min&volatility=0.0002"
            run(folder, "-c", WRITE, f"synthetic:{given.market}?{options}", f"{name}.csv")
            with open(f"{folder}/{name}.yaml", "w") as file:
                file.write(f"data: {{source: {name}.csv, columns: {columns}}}")

        def command(*arguments):
            return run(folder, "-m", "rllib_masked_trading", *arguments)

        command("train", "small.yaml", "--out", "warm", "--set", "run.steps=20000")
        started, whole = (run(folder, "-c", READ, f"{name}.csv") for name in ("small", "large"))
        reading = whole[0] - started[0], whole[1] - started[1], whole[2]
        small, large = (command("train", f"{n}.yaml", "--out", n) for n in ("small", "large"))
        backtest = command("backtest", "small", "--data", "medium.csv", "--out", "backtest")
    rows = {
        f"reading {given.bars:,} bars": reading,
        f"`train` on {SMALL:,}": small,
        f"`train` on {given.bars:,}": large,
        f"`backtest` on {BACKTEST:,}": backtest,
    }
    table(
        ("", "seconds", "CPU seconds", "peak MB"),
        [(name, f"{a:.1f}", f"{b:.1f}", f"{c:,.0f}") for name, (a, b, c) in rows.items()],
    )
    wall, cpu = (large[i] / (reading[i] + small[i]) for i in (0, 1))
    print(f"\nThe large run over the first two rows together: {wall:.2f}×, or {cpu:.2f}× by CPU.")


if __name__ == "__main__":
    main()
