"""Our stationary bootstrap beside `arch`'s, as a backtest pays for it: the CPU time of the import,
of a block length and of the resamples, in a process that has NumPy, pandas and `scipy.special`.

`python -m benchmarks.bootstrap`
"""

import statistics
import subprocess
import sys

from benchmarks.common import table

SIDES = {
    "ours": """
from rllib_masked_trading.evaluation.statistics.resampling import block_length, resample
block = max(round(block_length(returns)), 13)
for _ in range(2000):
    resample(len(returns), block, random)
""",
    "arch": """
from arch.bootstrap import StationaryBootstrap, optimal_block_length
block = max(round(optimal_block_length(returns)["stationary"].item()), 13)
bootstrap = StationaryBootstrap(block, returns, seed=random)
for _ in range(2000):
    bootstrap.update_indices()
""",
}
PROGRAM = """
import time, numpy, pandas, scipy.special, rllib_masked_trading
random = numpy.random.default_rng(0)
returns, start = random.normal(size=2000), time.process_time()
{}
print(time.process_time() - start)
"""


def seconds(side):
    return float(subprocess.check_output([sys.executable, "-c", PROGRAM.format(SIDES[side])]))


if __name__ == "__main__":
    turns = [[seconds(side) for side in SIDES] for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    table(
        ["ours, s", "arch, s", "ratio"], [[f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.0f}×"]]
    )
