"""A whole default run of the command with each built-in network, beside one with the `mlp`.

python -m benchmarks.whole_runs [NETWORK ... | first] [--turns 3]

Each is a new process on 200,000 bars, with ten validations and the report. A short run of each
comes first, so that nothing is left to compile. `first` is the `mlp` with an empty cache, as after
an install.
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from unittest.mock import patch

from benchmarks.common import table
from benchmarks.training import in_turns, ratio, train


def seconds(network, steps=1_000_000):
    if network == "first":
        with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
            return seconds("mlp", steps)
    return train("planted", {"algorithm.network": network, "run.steps": steps})[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["gru", "lstm", "conv", "attention"])
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    sides = {network: partial(seconds, network) for network in ("mlp", *options.networks)}
    for network in sides.keys() - {"first"}:
        seconds(network, 20_000)
    measured = in_turns(sides, options.turns)
    rows = [
        (network, f"{statistics.median(times):.1f}", ratio(times, measured["mlp"], "{:.1f}×"))
        for network, times in measured.items()
    ]
    table(("network", "seconds", "of the mlp's"), rows)
