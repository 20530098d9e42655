"""Other networks than the perceptron, all the way through the workflows."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from examples import network
from rllib_masked_trading import Callback, Policy, UserError, backtest, train, tune, walk_forward
from rllib_masked_trading.workflows.submit import bundle
from tests.workflows.helpers import RAINBOW, assert_same_run, unpack

SMALL = {
    "data": {"source": "synthetic:planted?bars=1500&edge=2", "window": 2},
    "algorithm": {"rollout_length": 8, "sequence_length": 16},
    "run": {"steps": 2048, "envs": 32, "checkpoint_every": 1024, "validations": 2},
}


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """A file that names a class beside it, which nothing else can import."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    name = f"net_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(Path(network.__file__).read_text())
    algorithm = SMALL["algorithm"] | {"network": f"{name}:Plain"}
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(SMALL | {"algorithm": algorithm}))
    return tmp_path / "base.yaml"


@pytest.mark.parametrize("command", [train, walk_forward, tune, "submit"])
def test_a_wrong_class_is_named_before_ray_starts(command, experiment, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # importing it would raise
    sweep = {"experiment": "base.yaml", "space": {"algorithm.gamma": {"choice": [0.5, 0.9]}}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    wrong = {"algorithm.network_options": {"depth": 3}}
    with pytest.raises(UserError, match=r":Plain cannot be built .*depth"):
        if command == "submit":
            setting = "--set=algorithm.network_options={depth: 3}"
            bundle.job_archive(bundle.parse_command(["train", str(experiment), setting]), tmp_path)
        else:
            source = tmp_path / "sweep.yaml" if command is tune else experiment
            command(source, overrides=wrong, out=tmp_path / "out")


def test_a_job_takes_the_class_along(experiment, tmp_path):
    assert f"net_{tmp_path.name}.py" in unpack(["train", str(experiment)], tmp_path / "job")


@pytest.mark.filterwarnings("error:.*has no effect")
@pytest.mark.parametrize("settings", [{}, RAINBOW], ids=["ppo", "rainbow"])
def test_a_recurrent_run_resumes_as_if_never_stopped(settings, two_cpus, tmp_path):
    class Stop(Callback):
        def on_validation(self, validation):
            return True

    settings = settings | {"algorithm.network": "lstm"}
    whole = train(SMALL, tmp_path / "whole", overrides=settings)
    assert train(SMALL, tmp_path / "cut", overrides=settings, callbacks=[Stop()]).steps == 1024
    train(SMALL, tmp_path / "cut", overrides=settings, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert backtest(tmp_path / "whole").summary["total_return"] == whole.summary["total_return"]


def test_a_class_with_no_import_path_trains_and_its_saved_policy_says_so(two_cpus, tmp_path):
    class Local(network.Plain):
        pass

    run = train(SMALL, tmp_path, overrides={"algorithm.network": Local})
    assert backtest(run.policy).summary["total_return"] == run.summary["total_return"] > 0
    with pytest.raises(UserError, match=r"cannot import .*<locals>.Local"):
        Policy.load(tmp_path, allow_imports=True)


def test_a_sweep_searches_networks_and_a_walk_forward_takes_a_class(two_cpus, experiment, tmp_path):
    own = f"net_{tmp_path.name}:Plain"
    kinds = ["gru", "conv", "attention", own]
    sweep = {"experiment": "base.yaml", "trials": 8, "search": "random", "scheduler": "none"}
    sweep["space"] = {"algorithm.network": {"choice": kinds}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    swept = tune(tmp_path / "sweep.yaml", out=tmp_path / "sweep")
    assert set(swept.trials["algorithm.network"]) == set(kinds)
    assert set(swept.trials["status"]) == {"completed"}
    again = backtest(tmp_path / "sweep", allow_imports=True).summary
    assert again["total_return"] == swept.summary["total_return"]

    walked = walk_forward(experiment, {"walk_forward": {"folds": 2, "seeds": 1}}, tmp_path / "walk")
    assert walked.summary["total_return"] > 0
    fold = Policy.load(tmp_path / "walk/policies/fold-1-seed-0", allow_imports=True)
    assert fold.describe()["network"] == own
