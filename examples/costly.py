"""Train on a market whose best policy is known, and compare the two. `make demo` runs this.

python examples/costly.py
"""

import numpy as np
import pandas as pd

from rllib_masked_trading import load_bars, train
from rllib_masked_trading.data.synthetic import expected_gain, optimal_levels

SOURCE, FEE = "synthetic:costly", 12 / 10_000  # as in the bundled experiment `costly`


def decisions(run_folder):
    """The signal at each bar of a run's test period, and the levels that three policies chose."""
    steps = pd.read_parquet(f"{run_folder}/test/steps.parquet")
    signal = steps.merge(load_bars(SOURCE), on="timestamp")["signal"].to_numpy()
    return signal, {
        "Following the signal at every bar": np.sign(signal),
        "The learned policy": steps["target"].to_numpy(),
        "The best possible policy": optimal_levels(signal, [-1, -0.5, 0, 0.5, 1], FEE, SOURCE),
    }


if __name__ == "__main__":
    run = train("costly", progress=True)
    signal, policies = decisions(run.path)
    gains = {name: expected_gain(signal, own, FEE, SOURCE) for name, own in policies.items()}
    print(f"\nExpected gain after fees, on {len(signal):,} held-out bars:")
    for name, levels in policies.items():
        trades = np.count_nonzero(np.diff(levels, prepend=0))
        print(f"  {name:34} {1e4 * gains[name] / len(signal):+.2f} bp a bar, {trades:5,} trades")
    _, learned, best = gains.values()
    print(f"The learned policy earns {learned / best:.0%} of the best possible gain.")
    print(f"Report: {run.report}")
