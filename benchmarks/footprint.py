"""Start-up times and peak memory of whole commands, and the memory of a full replay buffer."""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import table

COMMAND = (sys.executable, "-m", "rllib_masked_trading")
HUGE = "data.source=synthetic:random-walk?bars=10000000&interval=1min&volatility=0.0002"


def command(*arguments):
    """Seconds to the first line of progress and to the end, and the driver's peak MiB."""
    with tempfile.TemporaryDirectory() as folder:
        start, first = time.perf_counter(), None
        process = subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, cwd=folder)
        for line in process.stdout:
            if not first and line.startswith(b"Training"):
                first = time.perf_counter() - start
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return first or 0, time.perf_counter() - start, usage.ru_maxrss >> 10


def row(name, repeats, *arguments):
    runs = [command(*arguments) for _ in range(repeats)]
    first, whole, memory = map(statistics.median, zip(*runs, strict=True))
    return name, f"{first:.1f}" if first else "", f"{whole:.2f}", f"{memory:,.0f}"


def replay_memory(rows=1_000_000, chunk=1000):
    """Growth of the resident size on filling a buffer, and the bytes of the rows themselves."""
    import numpy as np

    from rllib_masked_trading.learning.replay import Replay
    from rllib_masked_trading.learning.settings import AlgorithmSettings
    from rllib_masked_trading.learning.transitions import Steps

    seen, mask = np.ones((1, chunk, 35), "f4"), np.ones((1, chunk, 5), bool)
    number, ended = seen[..., 0], mask[..., 0]
    new = Steps(seen, mask, number.astype(int), number, number, seen, mask, number, seen[..., :0])
    settings, seed = AlgorithmSettings(name="dqn"), np.random.SeedSequence(0)
    Replay(chunk, settings, seed).add(new, ended)  # loads the compiled code
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    replay = Replay(rows, settings, seed)
    for _ in range(rows // chunk):
        replay.add(new, ended)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10
    raw = sum(column.nbytes for column in new) * rows // chunk
    return f"{rows:,}", raw >> 20, grown >> 20, f"{grown / raw:.2f}×"


if __name__ == "__main__":
    rows = [
        row("`--help`", 5, "--help"),
        row("`train sp500` (the demo)", 3, "train", "sp500"),
        row("`train` on 10 million bars", 1, "train", "random-walk", "--set", HUGE),
    ]
    table(("command", "seconds to the first iteration's end", "seconds", "peak MiB"), rows)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        filled = pool.submit(replay_memory).result()
    table(("transitions", "raw arrays, MiB", "buffer, MiB", "ratio"), [filled])
