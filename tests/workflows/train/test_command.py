import json
import math
import os
import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest
import ray
import yaml

from rllib_masked_trading import Experiment, Policy, UserError, load_bars, train
from rllib_masked_trading.errors import NonFiniteError
from rllib_masked_trading.workflows.storage.checkpoints import list_checkpoints, read_header
from rllib_masked_trading.workflows.train.history import History
from tests.processes import wait_for

pytestmark = pytest.mark.usefixtures("ray_cluster")

SMALL = {
    "data": {"source": "synthetic:planted?bars=4000"},
    "rules": {"min_hold_bars": 2, "stop_loss": 0.01},
    "algorithm": {"hidden": [16], "rollout_length": 8, "minibatch_size": 128},
    "run": {"steps": 8192, "envs": 32, "checkpoint_every": 2048, "validations": 4},
}
RAINBOW = {
    **{"algorithm.name": "dqn", "algorithm.dueling": True, "algorithm.noisy": True},
    **{"algorithm.n_step": 3, "algorithm.atoms": 11, "algorithm.moving_support": True},
    **{"algorithm.forecaster.enabled": True, "reward.clamp": True},
    **{"algorithm.warmup_steps": 512, "algorithm.replay_capacity": 5000},
}


def lines(run):
    return [json.loads(line) for line in (run / "result.json").read_text().splitlines()]


def assert_same_run(one, other):
    last = [read_header(list_checkpoints(run)[-1])["sha256"] for run in (one, other)]
    assert last[0] == last[1]
    assert Policy.load(one).fingerprint == Policy.load(other).fingerprint
    trades = [pd.read_parquet(run / "test/trades.parquet") for run in (one, other)]
    assert len(trades[0]) > 0 and trades[0].equals(trades[1])
    assert [line["steps"] for line in lines(one)] == [line["steps"] for line in lines(other)]


@pytest.fixture(scope="module")
def finished(ray_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return train(SMALL, folder / "run")


def test_a_run_writes_the_folder_of_the_contract(finished):
    run = finished.path
    assert Experiment.load(run / "experiment.yaml").model_dump() == Experiment(**SMALL).model_dump()
    assert sorted(os.listdir(run / "policy")) == ["policy.json", "weights.safetensors"]
    assert [int(path.name) for path in list_checkpoints(run)] == [6144, 8192]
    assert list(run.glob("events.out.tfevents.*")) and finished.report.is_file()
    assert json.loads((run / "test/summary.json").read_text())["illegal_actions"] == 0
    assert [line["steps"] for line in lines(run)] == [2048, 4096, 6144, 8192]
    for line in lines(run):
        assert all(type(value) in (int, float) and math.isfinite(value) for value in line.values())


def test_the_policy_is_the_one_that_was_best_on_validation(tmp_path):
    from rllib_masked_trading import backtest

    noise = {"data.source": "synthetic:random-walk?bars=4000", "run.validations": 16}
    run = train(SMALL, tmp_path / "run", overrides=noise | {"algorithm.lr": 0.02}).path
    scores = [line["validation_score"] for line in lines(run)]
    assert max(scores) > scores[-1]
    again = backtest(run, split="validation", out=tmp_path / "validation")
    assert again.summary["sharpe"] == pytest.approx(max(scores))


@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn"])
def test_defaults_find_most_of_a_planted_signal(name, tmp_path):
    overrides = {"algorithm.name": name, "run.steps": 200_000, "run.validations": 2}
    overrides["data.source"] = "synthetic:planted?bars=30000"
    summary = train("planted", tmp_path / "run", overrides=overrides).summary
    assert summary["edge"] and summary["illegal_actions"] == 0


def test_a_run_is_never_overwritten(finished):
    before = (finished.path / "result.json").read_bytes()
    with pytest.raises(UserError, match=r"is not empty.*--resume"):
        train(SMALL, finished.path)
    assert (finished.path / "result.json").read_bytes() == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm.hidden": [8]}, r"algorithm.hidden was \[16\] and is now \[8\]"),
        ({"rules.stop_loss": 0.02}, "rules.stop_loss was 0.01"),
        ({"data.window": 4}, "data.window was 8"),
        ({"run.learners": 2}, "run.learners was 0"),
        ({"data.source": "synthetic:planted?bars=4000&seed=1"}, "has changed since this run"),
    ],
)
def test_a_resume_on_other_settings_or_data_is_refused(finished, overrides, message):
    with pytest.raises(UserError, match=message):
        train(SMALL, finished.path, overrides=overrides, resume=True)


@pytest.mark.filterwarnings("error:no env runner answers")
def test_a_finished_run_can_be_extended_on_remote_runners(finished, tmp_path):
    run = shutil.copytree(finished.path, tmp_path / "run")
    train(SMALL, run, overrides={"run.steps": 10_240, "run.runners": 2}, resume=True)
    assert lines(run)[:4] == lines(finished.path)
    assert lines(run)[-1]["steps"] == 10_240


def test_ctrl_c_saves_first_and_a_resume_ends_like_an_unbroken_run(finished, tmp_path, monkeypatch):
    add = History.add

    def interrupted(history, metrics):
        add(history, metrics)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(History, "add", interrupted)
        train(SMALL, tmp_path / "run", overrides={"run.checkpoint_every": 10**6})
    assert [int(path.name) for path in list_checkpoints(tmp_path / "run")] == [2048]
    assert_same_run(train(SMALL, tmp_path / "run", resume=True).path, finished.path)


def test_after_kill_9_and_sigterm_a_resume_ends_bit_for_bit_like_an_unbroken_run(tmp_path):
    experiment = Experiment.load(SMALL, RAINBOW | {"run.steps": 40_960})
    experiment.save(tmp_path / "experiment.yaml")
    run = tmp_path / "broken"
    command = [sys.executable, "-m", "rllib_masked_trading", "train", tmp_path / "experiment.yaml"]
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}

    def stopped(number, *flags):
        before = list_checkpoints(run)[-1:]
        options = {"env": environment, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, "--out", run, *flags], **options) as process:
            wait_for(lambda: list_checkpoints(run)[-1:] != before or process.poll() is not None)
            process.send_signal(number)
            return process.communicate()[1], process.returncode

    assert stopped(signal.SIGKILL)[1] == -signal.SIGKILL
    message, status = stopped(signal.SIGTERM, "--resume")
    assert status == 128 + signal.SIGTERM and "go on with --resume" in message
    train(experiment, run, resume=True)
    assert_same_run(run, train(experiment, tmp_path / "whole").path)


def test_a_run_stopped_before_its_first_validation_still_has_a_policy(tmp_path, monkeypatch):
    monkeypatch.setattr(History, "add", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(SMALL, tmp_path / "run", overrides={"run.validations": 1})
    assert Policy.load(tmp_path / "run").positions == (-1, -0.5, 0, 0.5, 1)


def misspelt(account, bar, positions):
    return bar["Close"]


def test_a_bug_in_the_first_iteration_is_named_and_leaves_the_folder_free(tmp_path):
    with pytest.raises(KeyError, match="Close is not among open, high, low, close"):
        train(SMALL, tmp_path / "run", overrides={"rules.mask_function": f"{__name__}:misspelt"})
    assert not (tmp_path / "run").exists()


CALLS = []


def exploding_reward(reward, account, bar):
    CALLS.append(None)
    return reward + (1e36 if len(CALLS) > 100 else 0)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_policy(tmp_path):
    overrides = {"reward.function": f"{__name__}:exploding_reward"}
    with pytest.raises(NonFiniteError, match="at step 3,328"):
        train(SMALL, tmp_path / "run", overrides=overrides)
    assert [int(path.name) for path in list_checkpoints(tmp_path / "run")] == [2048]
    bars = load_bars(SMALL["data"]["source"]).tail(50)
    assert all(map(math.isfinite, Policy.load(tmp_path / "run").act(bars).scores))


def test_a_dataframe_with_no_test_period_trains(tmp_path):
    overrides = {"data.source": load_bars("sample:sp500"), "data.split.test": 0}
    run = train(SMALL, tmp_path / "run", overrides=overrides)
    assert run.summary is None and not (run.path / "test").exists()
    assert (
        yaml.safe_load((run.path / "experiment.yaml").read_text())["data"]["source"] == "DataFrame"
    )
