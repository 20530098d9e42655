"""The picture of the no-trade band."""

import numpy as np
import pytest

from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.evaluation.report.output import write_analysis
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.policy.policy import Policy
from tests.evaluation.report.helpers import Page
from tests.policies import random_policy


def banded(sections, width):
    """It scores a level by level × (signal + width × the side that is held)."""
    policy, dataset = random_policy(sections)
    spec, levels = dataset.spec, np.array(policy.positions)
    weights = np.zeros((2, policy.manifest.network.observation_size))
    at = spec.window * spec.width  # the level held comes after the last feature
    weights[:, at - 1 : at + 1] = np.outer([1, -1], [spec.scale[-1], width])
    layers = {"0.weight": weights, "0.bias": np.array([1, -1]) * spec.mean[-1]}
    layers |= {"1.weight": np.outer(levels, [1, -1]), "1.bias": 0 * levels}
    tensors = {f"policy.{name}": values.astype(np.float32) for name, values in layers.items()}
    return Policy(policy.manifest, tensors), dataset


def crossing(line):
    """Where a line passes from short to long."""
    return np.interp(0, line["y"], line["x"])


@pytest.mark.parametrize(
    ("source", "size", "book", "truth"),
    [
        ("costly?bars=40000", 1, None, [0.9, -0.9]),
        ("panel?bars=4000&symbols=4", 0.25, {}, []),
    ],
)
def test_the_report_draws_the_band_that_a_policy_has(source, size, book, truth, tmp_path):
    account = {"positions": [-size, 0, size], "fee_bps": 12, "slippage_bps": 0}
    data = {"source": f"synthetic:{source}", "features": ["returns"], "window": 1}
    policy, dataset = banded({"data": data, "account": account, "book": book}, 0.5)
    write_analysis(analyse(run_policy(policy, dataset, "test")), tmp_path)
    (chart,) = (c for c in Page(tmp_path / "report.html").charts if "Level chosen" in str(c))
    *best, short, long = chart["data"]
    assert chart["layout"]["xaxis"]["title"]["text"] == "signal"
    assert (short["name"], long["name"]) == (f"Held {-size}", f"Held {size}")
    assert [crossing(short), crossing(long)] == pytest.approx([0.5, -0.5], abs=0.08)
    assert [crossing(line) for line in best] == pytest.approx(truth, abs=0.08)
