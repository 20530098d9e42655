"""`train --from` and `run.seeds`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from rllib_masked_trading import Callback, Policy, UserError, backtest, load_bars, train
from rllib_masked_trading.cli import app
from rllib_masked_trading.plugin.settings import RunSettings
from rllib_masked_trading.policy.ensemble import members
from rllib_masked_trading.workflows.storage.checkpoints import list_checkpoints, read_checkpoint

pytestmark = pytest.mark.usefixtures("ray_cluster")

RELEASED = Path(__file__).parents[2] / "formats" / "v1"
SOURCE = "synthetic:planted?bars=1200&interval=1d&volatility=0.01"
DAYS = [f"{time:%Y-%m-%d}" for time in load_bars(SOURCE)["timestamp"]]
TINY = {
    "data": {"source": SOURCE, "features": ["returns"], "window": 2, "split": {"test": 0}},
    "algorithm": {"hidden": [8], "rollout_length": 8, "episode_length": 32},
    "run": {"steps": 512, "envs": 16, "checkpoint_every": 256, "validations": 1},
}
STILL = {"algorithm.lr": 1e-30}  # so that a run ends with the weights that it began with
DQN = {"algorithm.name": "dqn", "algorithm.batch_size": 32, "algorithm.rollout_length": 4}


def between(start, validation, test, end):
    keys = ("start", "split.validation", "split.test", "end")
    days = (start, validation, test, end)
    return {f"data.{key}": DAYS[day] for key, day in zip(keys, days, strict=True)}


def assert_same_weights(one, other):
    assert one.tensors.keys() == other.tensors.keys()
    for name, array in one.tensors.items():
        np.testing.assert_allclose(array, other.tensors[name], atol=1e-20, rtol=0, err_msg=name)


class Stop(Callback):
    def on_iteration(self, metrics):
        return True


@pytest.fixture(scope="module")
def first(ray_cluster, tmp_path_factory):
    return train(TINY, tmp_path_factory.mktemp("first"), overrides={"data.end": DAYS[400]})


@pytest.mark.parametrize("keys", [{"algorithm.name": "a2c"}, {"run.workers": 1}], ids=str)
def test_a_run_starts_from_the_weights_and_keeps_the_scaling(first, tmp_path, keys):
    keys = keys | STILL | {"run.seed": 5, "data.start": DAYS[1100]}
    child = train(TINY, tmp_path, overrides=keys, start_from=first.path).policy
    assert_same_weights(child, first.policy)
    bars = load_bars(SOURCE)[-20:]
    account = backtest(first.policy, split="train").steps["account"][30]
    assert account["quantity"], "its gain is observed over the training volatility"
    assert child.act(bars, account).scores == first.policy.act(bars, account).scores
    ranges = [policy.manifest.data.feature_ranges[0] for policy in (child, first.policy)]
    assert ranges[0][0] <= ranges[1][0] and ranges[0][1] >= ranges[1][1]
    assert child.manifest.data.periods["train"][1] > first.policy.manifest.data.periods["test"][0]


def test_no_verdict_calls_an_ancestors_dates_held_out(first, tmp_path):
    second = train(
        TINY, tmp_path / "2", overrides=between(500, 700, 800, 900), start_from=first.policy
    )
    assert second.summary["held_out"]
    with pytest.warns(UserWarning, match=f"up to {DAYS[800]}.* is not held out"):
        third = train(
            TINY, tmp_path / "3", overrides=between(450, 550, 750, 900), start_from=second.path
        )
    assert third.summary["verdict"] == "Not a test of an edge."
    assert "an ancestor" in third.summary["reason"]
    assert third.policy.manifest.ancestors == (first.policy.fingerprint, second.policy.fingerprint)

    def held_out(start, end):
        dates = {"data.start": DAYS[start], "data.end": DAYS[end]}
        return backtest(third.path, data=SOURCE, overrides=dates).summary["held_out"]

    # The first's training, its validation, what none saw, and what all were tested on.
    spans = [(100, 130), (370, 399), (410, 440), (810, 840)]
    assert [held_out(*span) for span in spans] == [False, False, True, True]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data.features": ["range"]}, r"data.features was \['returns'\] and is now \['range'\]"),
        ({"data.columns": []}, r"data.columns was \['signal'\]"),
        ({"data.window": 3}, "data.window was 2 and is now 3"),
        ({"data.source": "synthetic:planted?bars=500"}, "apart, and data.source's are"),
        ({"account.positions": [-2, -1, 0, 1, 2]}, "account.positions was"),
        ({"rules.observe_limits": True}, "rules.observe_limits was False"),
        ({"book": {}}, "book was unset and is now set"),
        ({"algorithm.name": "dqn"}, "algorithm.name was ppo or a2c and is now dqn"),
        ({"algorithm.network": "gru"}, "algorithm.network was mlp and is now gru"),
        ({"algorithm.hidden": [8, 8]}, r"algorithm.hidden was \[8\] and is now \[8, 8\]"),
        ({"algorithm.activation": "tanh"}, "algorithm.activation was relu"),
        ({"algorithm.forecaster.enabled": True}, "algorithm.forecaster.enabled was False"),
    ],
)
def test_a_run_that_does_not_fit_is_refused_with_the_setting(first, tmp_path, keys, words):
    with pytest.raises(UserError, match=words):
        train(TINY, tmp_path / "run", overrides=keys, start_from=first.path)
    assert not (tmp_path / "run").exists()


def test_the_command_goes_on_from_a_released_run_with_its_experiment(tmp_path):
    keys = ["data.end=2002-06-01", "data.split.test=0", "algorithm.lr=1e-30", "run.seed=1"]
    keys += ["algorithm.forecaster.lr=1e-30", "run.steps=64"]
    arguments = ["train", "--from", str(RELEASED), "--out", str(tmp_path)]
    result = CliRunner().invoke(app, [*arguments, *(f"--set={key}" for key in keys)])
    assert result.exit_code == 0, result.exception
    old, new = Policy.load(RELEASED), Policy.load(tmp_path)
    assert new.manifest.features == old.manifest.features
    assert new.tensors.pop("support")[0] < old.tensors.pop("support")[0] < -5.2  # a new one's is -5
    assert_same_weights(new, old)
    network = read_checkpoint(list_checkpoints(tmp_path)[-1])["learners"]["0"]["network"]
    np.testing.assert_allclose(network["target"], network["weights"], atol=1e-7)


def test_a_stored_experiment_does_not_choose_what_code_runs(first, tmp_path):
    run = shutil.copytree(first.path, tmp_path / "run")
    text = (run / "experiment.yaml").read_text()
    (run / "experiment.yaml").write_text(text.replace("mask_function: null", "mask_function: a:b"))
    with pytest.raises(UserError, match="names a:b, and training would run that code"):
        train(out=tmp_path / "new", start_from=run)


def test_a_resumed_ensemble_needs_no_parent_and_ends_as_an_unbroken_one(first, tmp_path):
    keys, parent = {"run.seeds": 2}, shutil.copytree(first.path, tmp_path / "parent")
    whole = train(TINY, tmp_path / "whole", overrides=keys, start_from=parent)
    run = tmp_path / "broken"
    assert train(TINY, run, overrides=keys, start_from=parent, callbacks=[Stop()]).steps == 256
    shutil.rmtree(parent)
    with pytest.raises(UserError, match="was not started from"):
        train(TINY, run, resume=True, start_from=whole.path)
    with pytest.raises(UserError, match=r"run\.seeds was 2 and is now 3"):
        train(TINY, run, resume=True, overrides={"run.seeds": 3})
    assert train(TINY, run, resume=True).policy.fingerprint == whole.policy.fingerprint

    shutil.rmtree(run / "checkpoints")  # as if it had been killed before the first
    (run / "result.json").write_text("")
    assert train(TINY, run, resume=True, overrides=keys).policy.fingerprint == (
        whole.policy.fingerprint
    )
    shutil.rmtree(run / "parent")
    with pytest.raises(UserError, match="Give that one with --from"):
        train(TINY, run, resume=True)


def test_the_members_replay_buffers_must_fit_together(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rllib_masked_trading.learning.dqn.memory_limit.memory_of", lambda device: 100_000
    )
    train(TINY, tmp_path / "one", overrides=DQN)
    with pytest.raises(UserError, match=r"for each of 3 run\.seeds"):
        train(TINY, tmp_path / "three", overrides=DQN | {"run.seeds": 3})


PANEL = {"data.source": "synthetic:panel?bars=300&symbols=3", "book": {"max_names": 2}}
TAXI = {"env": {"name": "Taxi-v3", "episodes": 2, "max_steps": 10}, "run": TINY["run"]}
TAXI |= {"algorithm": {"hidden": [8], "rollout_length": 8}}


@pytest.mark.parametrize(
    ("experiment", "keys"),
    [
        (TINY, {"algorithm.name": "a2c", "algorithm.network": "gru"}),
        (TINY, DQN),
        (TINY, PANEL | {"account.positions": [-0.3, 0, 0.3]}),
        (TAXI, {}),
    ],
    ids=["recurrent", "dqn", "book", "env"],
)
def test_each_member_is_the_run_of_its_seed_and_starts_its_own_heir(tmp_path, experiment, keys):
    keys = keys | {"run.steps": 256, "run.seed": 3}
    both = train(experiment, tmp_path / "both", overrides=keys | {"run.seeds": 2})
    alone = train(experiment, tmp_path / "alone", overrides=keys | {"run.seed": 4})
    own = members(Policy.load(both.path))
    assert list(own) == [3, 4]
    assert_same_weights(own[4], alone.policy)
    if experiment is TAXI:
        assert both.summary["members"][1]["returns"] == alone.summary["returns"]
    lines = pd.read_json(both.path / "result.json", lines=True)
    assert lines["steps"].iloc[-1] == alone.steps

    later = keys | STILL | {"run.seeds": 2, "run.seed": 8}
    heir = train(experiment, tmp_path / "heir", overrides=later, start_from=both.path)
    assert_same_weights(heir.policy, both.policy)
    with pytest.raises(UserError, match=r"run\.seeds was 2 and is now 1"):
        train(experiment, tmp_path / "no", overrides=keys, start_from=both.path)


def test_repeats_of_an_ensemble_share_no_member_and_each_member_has_its_own_workers():
    run = RunSettings(seed=10, seeds=3, workers=2)
    repeats = [run.model_copy(update={"seed": seed}) for seed in run.repeated_seeds(2)]
    assert [list(each.member_seeds) for each in repeats] == [[10, 11, 12], [13, 14, 15]]
    assert len(run.bundles()) == 1 + 3 * 2
