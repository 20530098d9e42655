"""Walk-forward on the two sample indexes, with the bundled settings and nothing tuned.

`python -m benchmarks.walk_forward [FOLDER]` keeps the reports in FOLDER.

That is PPO for a million steps a fold. A fill pays 1 basis point of fee and 1 of slippage, and
shorts pay 2% a year.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.common import table
from rllib_masked_trading.evaluation.wording import number, percent, share
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.sweep.walk_forward import walk_forward

NAMES = ("sp500", "nasdaq")


def figures(values):
    return percent(values["total_return"]), number(values["sharpe"]), share(values["max_drawdown"])


def rows(name, summary):
    walk = summary["walk_forward"]
    for seed in walk["seeds"]:
        label = f"seed {seed['seed']}{' (median)' * (seed['seed'] == walk['median_seed'])}"
        yield name, label, *figures(seed), seed["trades"]
    for key, baseline in summary["baselines"].items():
        if key != "flat":
            yield name, f"`{key}`", *figures(baseline), ""


def main():
    with tempfile.TemporaryDirectory() as temporary, ray_session():
        folder = Path(sys.argv[1] if sys.argv[1:] else temporary)
        summaries = {name: walk_forward(name, out=folder / name).summary for name in NAMES}
    header = ["index", "trader", "return", "Sharpe", "max drawdown", "trades"]
    table(header, [row for item in summaries.items() for row in rows(*item)])
    for name, summary in summaries.items():
        print(f"{name}, {summary['first'][:10]} to {summary['last'][:10]}:", end=" ")
        print(summary["verdict"], summary["reason"])


if __name__ == "__main__":
    main()
