"""The dates on which a sweep chose its winner are not held out from anything made of it."""

import re
import shutil

import pytest
import yaml

from rllib_masked_trading import Experiment, Policy, backtest, train, tune, walk_forward
from tests.evaluation.markets import SMALL

pytestmark = pytest.mark.usefixtures("two_cpus")

EARLIER = {"data.split": {"validation": 0.2, "test": 0.5}}
FOLD = {"walk_forward.folds": 1, "walk_forward.seeds": 1}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    values = {"experiment": "e.yaml", "trials": 1, "search": "random", "scheduler": "none"}
    space = {"account.fee_bps": {"choice": [0]}}
    (folder / "e.yaml").write_text(yaml.safe_dump(SMALL))
    (folder / "s.yaml").write_text(yaml.safe_dump(values | {"space": space}))
    return tune(folder / "s.yaml", out=folder / "out")


def test_a_winner_that_drew_its_costs_has_no_edge_until_it_pays_real_ones(sweep):
    assert not sweep.summary["edge"] and "searched account.fee_bps" in sweep.summary["reason"]
    real = backtest(sweep.path, overrides={"account.fee_bps": 1}).summary
    assert real["edge"] and real["test_looks"] == 2


def test_training_again_shows_an_edge_only_after_those_dates(sweep, tmp_path):
    winner = sweep.path / "best/experiment.yaml"
    run = train(winner, tmp_path / "early", overrides=EARLIER)
    assert not (run.summary["held_out"] or run.summary["edge"]) and run.summary["sharpe"] > 3
    later = {"data.start": sweep.summary["first"]}
    assert backtest(run.policy, data=SMALL["data"]["source"], overrides=later).summary["edge"]
    with pytest.warns(UserWarning, match="not held out"):
        child = train(SMALL, tmp_path / "child", overrides=EARLIER, start_from=run.path)
    assert not child.summary["held_out"]


def test_a_walk_forward_over_them_names_the_setting_that_gives_a_test(sweep, tmp_path):
    winner = sweep.path / "best/experiment.yaml"
    with pytest.warns(UserWarning, match="cannot show an edge"):
        summary = walk_forward(winner, FOLD, tmp_path / "over").summary
    assert not (summary["held_out"] or summary["edge"])
    share = re.search(r"walk_forward\.test=(0\.\d+)", summary["reason"])[1]
    after = walk_forward(winner, FOLD | {"walk_forward.test": share}, tmp_path / "after")
    assert after.summary["edge"]


def test_a_stored_winner_without_the_key_has_them_too_and_keeps_its_fingerprint(sweep, tmp_path):
    best = shutil.copytree(sweep.path, tmp_path / "old") / "best"
    values = yaml.safe_load((file := best / "experiment.yaml").read_text())
    dates = Experiment.load(file).run.tuned_on
    del values["run"]["tuned_on"]
    file.write_text(yaml.safe_dump(values))
    assert dates and Experiment.load(file).run.tuned_on == dates
    resumed = train(file, best, resume=True)
    assert resumed.policy.fingerprint == Policy.load(sweep.path).fingerprint
    assert resumed.summary["test_looks"] == 1


def test_a_run_that_cannot_count_a_look_shows_no_edge_in_it(sweep, tmp_path):
    best = shutil.copytree(sweep.path / "best", tmp_path / "best")
    shutil.rmtree(best / "looks")
    (best / "looks").touch()
    assert backtest(best).summary["edge"]  # its report is that look's record
    summary = backtest(best, overrides={"account.fee_bps": 0.5}).summary
    assert not summary["edge"] and "could not be counted" in summary["reason"]
