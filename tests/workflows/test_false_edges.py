"""Every command that gives a verdict, on a random walk with each day's return beside its hours."""

import numpy as np
import pytest
import yaml

from benchmarks import tricks
from rllib_masked_trading import backtest, train, tune, walk_forward
from tests.evaluation.markets import SMALL

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture
def experiment(tmp_path):
    bars = tricks.market(0, 6000)
    bars["day_return"] = np.nan_to_num(tricks.days_return(bars))
    bars.to_parquet(tmp_path / "bars.parquet")
    data = SMALL["data"] | {"source": "bars.parquet", "columns": ["day_return"]}
    (tmp_path / "e.yaml").write_text(yaml.safe_dump(SMALL | {"data": data}))
    return tmp_path / "e.yaml"


def check_refused(summary):
    assert summary["sharpe"] > 8 and not summary["edge"] and "'day_return'" in summary["reason"]
    assert summary["robustness"]["blanked"]["day_return"]["sharpe"] < summary["sharpe"] / 2
    assert summary["test_looks"] == 1


def test_train_and_then_a_backtest_that_vouches(experiment, tmp_path):
    run = train(experiment, tmp_path / "run")
    check_refused(run.summary)
    again = backtest(run.path, overrides={"data.trusted_columns": "day_return"}).summary
    assert again["edge"] and again["test_looks"] == 1  # the same result is the same look
    more = {"run.steps": 5120, "data.trusted_columns": "day_return"}
    resumed = train(experiment, run.path, overrides=more, resume=True).summary
    is_new = resumed["total_return"] != again["total_return"]
    assert resumed["edge"] and resumed["test_looks"] == 1 + is_new


def test_a_sweep(experiment, tmp_path):
    space = {"data.columns": {"choice": [["signal"], ["day_return"]]}}
    sweep = {"experiment": "e.yaml", "trials": 3, "search": "random", "space": space}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(sweep | {"concurrency": 1}))
    summary = tune(tmp_path / "s.yaml", out=tmp_path / "sweep").summary
    check_refused(summary)
    assert summary["luck"] and "seen the future" in summary["verdict"]
    assert backtest(tmp_path / "sweep", overrides={"account.fee_bps": 2}).summary["test_looks"] == 2


def test_a_walk_forward(experiment, tmp_path):
    small = {"walk_forward.folds": 2, "walk_forward.seeds": 1}
    check_refused(walk_forward(experiment, small, tmp_path / "folds").summary)
