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


def replay_memory(window, rows=1_000_000):
    """Growth of the resident size on filling a buffer, and the bytes of its observations."""
    import numpy as np
    from gymnasium.spaces import Box

    from rllib_masked_trading.learning.dqn.trainer import DQNTrainer
    from rllib_masked_trading.learning.rollout.collector import Collector
    from rllib_masked_trading.learning.settings import AlgorithmSettings
    from rllib_masked_trading.learning.trainer import Plan
    from rllib_masked_trading.market.envs import build_market
    from rllib_masked_trading.market.sim.cpu import Books
    from rllib_masked_trading.networks.network import Network

    market = build_market(data={"source": "synthetic:random-walk?bars=20000", "window": window})
    settings, seed = AlgorithmSettings(name="dqn", hidden=(8,)), np.random.SeedSequence(0)
    network = Network(Box(-10, 10, (market.observation_size,)), 5, settings.architecture())
    collector = Collector(Books(market, 250, seed), network, 250, 4, seed)

    def fill(count):
        trainer = DQNTrainer(network, Plan(settings))
        for _ in range(count // 1000):
            trainer.update([collector.collect(1)[0]], 0)  # at step 0 it only stores
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    before = fill(1000)  # which loads the compiled code
    whole = 2 * 4 * market.observation_size * rows
    return window, f"{whole >> 20:,}", (fill(rows) - before) >> 20


if __name__ == "__main__":
    rows = [
        row("`--help`", 5, "--help"),
        row("`train sp500` (the demo)", 3, "train", "sp500"),
    ]
    table(("command", "seconds to the first iteration's end", "seconds", "peak MiB"), rows)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        filled = list(pool.map(replay_memory, (8, 256)))
    table(("`data.window`", "whole observations, MiB", "buffer, MiB"), filled)
