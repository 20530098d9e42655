import json
import math
import os
import shutil
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import ray
import yaml

from rllib_masked_trading import Callback, Experiment, Policy, UserError, backtest, load_bars, train
from rllib_masked_trading.errors import NonFiniteError
from rllib_masked_trading.workflows.storage.checkpoints import list_checkpoints
from tests.processes import wait_for
from tests.workflows.helpers import RAINBOW, assert_same_run, lines

pytestmark = pytest.mark.usefixtures("ray_cluster")

SMALL = {
    "data": {"source": "synthetic:planted?bars=4000"},
    "rules": {"min_hold_bars": 2, "stop_loss": 0.01},
    "algorithm": {"hidden": [16], "rollout_length": 8, "minibatch_size": 128},
    "run": {"steps": 8192, "envs": 32, "checkpoint_every": 2048, "validations": 4},
}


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
        ({"run.seed": 2}, "run.seed was 0"),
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


class CtrlC(Callback):
    def on_iteration(self, metrics):
        signal.raise_signal(signal.SIGINT)


def test_ctrl_c_saves_first_and_a_resume_ends_like_an_unbroken_run(finished, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(
            SMALL, tmp_path / "run", overrides={"run.checkpoint_every": 10**6}, callbacks=[CtrlC()]
        )
    assert [int(path.name) for path in list_checkpoints(tmp_path / "run")] == [2048]
    assert_same_run(train(SMALL, tmp_path / "run", resume=True).path, finished.path)


# The command, which dawdles after a few checkpoints, so that it cannot end before a late signal.
DAWDLING = """
import itertools, time
from rllib_masked_trading.cli import main
from rllib_masked_trading.workflows.storage import checkpoints
prune, saved = checkpoints.prune, itertools.count()
checkpoints.prune = lambda *args: prune(*args) or time.sleep(next(saved) > 3)
main()
"""


def test_after_kill_9_and_sigterm_a_resume_ends_bit_for_bit_like_an_unbroken_run(tmp_path):
    experiment = Experiment.load(SMALL, RAINBOW | {"run.steps": 40_960})
    experiment.save(tmp_path / "experiment.yaml")
    run = tmp_path / "broken"
    command = [sys.executable, "-c", DAWDLING, "train", tmp_path / "experiment.yaml"]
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
    assert status == 128 + signal.SIGTERM and "continue with --resume" in message
    train(experiment, run, resume=True)
    assert_same_run(run, train(experiment, tmp_path / "whole").path)


def test_a_run_stopped_before_its_first_validation_still_has_a_policy(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(SMALL, tmp_path / "run", overrides={"run.validations": 1}, callbacks=[CtrlC()])
    assert Policy.load(tmp_path / "run").positions == (-1, -0.5, 0, 0.5, 1)


class Tracker(Callback):
    def __init__(self, stop_at=None):
        self.lines, self.validations, self.stop_at = [], [], stop_at

    def on_iteration(self, metrics):
        self.lines.append(dict(metrics))
        metrics.clear()  # its own copy
        return "a tracker's receipt"

    def on_validation(self, validation):
        self.validations.append(validation)
        return validation.steps == self.stop_at


def test_callbacks_see_each_iteration_and_each_validation(tmp_path):
    noise = {"data.source": "synthetic:random-walk?bars=4000", "algorithm.lr": 0.02}
    for seed in range(2, 7):  # until the last is not the best, which differs between CPUs
        one, other = Tracker(), Tracker()
        keys = noise | {"run.seed": seed, "run.validations": 16, "run.checkpoint_every": 256}
        run = train(SMALL, tmp_path / str(seed), overrides=keys, callbacks=[one, other])
        if max(v.score for v in one.validations) > one.validations[-1].score:
            break
    assert one.lines == other.lines == lines(run.path) and len(one.lines) == 32
    scored = [line for line in one.lines if "validation_score" in line]
    scores = [line["validation_score"] for line in scored]
    assert [v.steps for v in one.validations] == list(range(512, 8193, 512))
    assert [v.score for v in one.validations] == scores
    records = [score > max(scores[:i], default=-math.inf) for i, score in enumerate(scores)]
    assert [v.is_best for v in one.validations] == records and not all(records)
    best = one.validations[scores.index(max(scores))]
    assert best.policy.fingerprint == Policy.load(run.path).fingerprint == run.policy.fingerprint
    again = backtest(run.path, split="validation").summary
    growth = math.log1p(again["total_return"]) * again["bars_per_year"] / len(best.returns)
    assert growth == pytest.approx(max(scores)) and max(scores) > scores[-1]
    assert (1 + best.returns).prod() - 1 == pytest.approx(again["total_return"])


def test_a_run_that_a_callback_stops_is_tested_and_can_go_on(finished, tmp_path):
    rarely = {"run.checkpoint_every": 10**6}
    run = train(SMALL, tmp_path / "run", overrides=rarely, callbacks=[Tracker(stop_at=4096)])
    assert run.steps == 4096 and run.report.is_file()
    assert [int(path.name) for path in list_checkpoints(run.path)] == [4096]
    assert Policy.load(run.path).fingerprint == run.policy.fingerprint
    assert_same_run(train(SMALL, run.path, resume=True).path, finished.path)
    assert len(list(run.path.glob("looks/*.json"))) == 2
    seconds = [line["time_this_iter_s"] for line in lines(run.path)]
    assert lines(run.path)[-1]["time_total_s"] == pytest.approx(sum(seconds))


def test_with_no_validation_period_a_stopped_run_leaves_its_last_weights(tmp_path):
    class Stop(Callback):
        def on_iteration(self, metrics):
            return np.int64(metrics["steps"]) >= 2560

    keys = {
        "data.split.validation": 0,
        "run.checkpoint_every": 512,
        "algorithm.lr_schedule": "constant",
    }
    run = train(SMALL, tmp_path / "run", overrides=keys, callbacks=[Stop()])
    short = train(SMALL, tmp_path / "short", overrides=keys | {"run.steps": 2560})
    np.testing.assert_equal(Policy.load(run.path).tensors, short.policy.tensors)


def test_an_error_in_a_callback_is_raised_once_the_run_is_saved(tmp_path):
    class Down(Callback):
        def on_validation(self, validation):
            raise ConnectionError("the tracker is down")

    with pytest.raises(ConnectionError, match="tracker is down"):
        train(SMALL, tmp_path, overrides={"run.checkpoint_every": 10**6}, callbacks=[Down()])
    assert [int(path.name) for path in list_checkpoints(tmp_path)] == [2048]
    assert Policy.load(tmp_path).positions


class Misspelt(Callback):
    def on_iteration_end(self, metrics): ...


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (Tracker(), "takes a list"),
        ([Tracker], "must be an instance"),
        ([print], "must be an instance"),
        ([Misspelt()], "Misspelt would never be called"),
    ],
)
def test_what_is_no_callback_is_refused(tmp_path, callbacks, message):
    with pytest.raises(UserError, match=message):
        train(SMALL, tmp_path / "run", callbacks=callbacks)
    assert not (tmp_path / "run").exists()


def test_a_short_dqn_run_ends_at_epsilons_floor_and_a_longer_resume_stays_there(tmp_path):
    dqn = {"data": SMALL["data"], "algorithm": {"name": "dqn", "hidden": [8]}}
    run = train(dqn, tmp_path / "run", overrides={"run.steps": 50_000, "algorithm.tau": 0.5}).path
    assert lines(run)[-1]["epsilon"] == pytest.approx(0.1) and len(list_checkpoints(run)) == 2
    saved = Experiment.load(run / "experiment.yaml")
    assert (saved.algorithm.epsilon_steps, saved.run.checkpoint_every) == (12_500, 12_500)

    more = Tracker(stop_at=60_416)  # the first validation from here on
    train(dqn, run, overrides={"run.steps": 600_000}, resume=True, callbacks=[more])
    assert [line["epsilon"] for line in more.lines] == pytest.approx([0.1] * len(more.lines))
    assert Experiment.load(run / "experiment.yaml").flat() == saved.flat() | {"run.steps": 600_000}


def test_an_idle_key_gets_one_warning_at_the_users_line_and_none_on_a_resume(finished, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = train(SMALL, tmp_path / "run", overrides={"algorithm.tau": 0.5, "run.steps": 256})
        train(run.path / "experiment.yaml", run.path, resume=True)
        train(finished.path / "experiment.yaml", tmp_path / "again", overrides={"run.steps": 256})
    (idle,) = [warning for warning in caught if "no effect" in str(warning.message)]
    assert str(idle.message) == "algorithm.tau has no effect in this run of ppo"
    assert idle.filename == __file__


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
