"""Sweeps on a real Ray. Each run pays for new actors, so tests share runs."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray
import yaml
from typer.testing import CliRunner

from rllib_masked_trading.cli import app
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.reading import load
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.workflows.backtest import backtest
from rllib_masked_trading.workflows.compare import compare
from rllib_masked_trading.workflows.storage import checkpoints, resuming
from rllib_masked_trading.workflows.sweep import trainable
from rllib_masked_trading.workflows.sweep.command import tune
from rllib_masked_trading.workflows.sweep.outcomes import Outcome, TrialStore
from rllib_masked_trading.workflows.sweep.settings import Sweep
from rllib_masked_trading.workflows.sweep.trial import Job, Trial
from rllib_masked_trading.workflows.tasks.market import MarketTask
from tests.evaluation.markets import SMALL, SOURCE
from tests.evaluation.report.helpers import Page
from tests.processes import wait_for

pytestmark = pytest.mark.usefixtures("two_cpus")

RATES = {"algorithm.lr": {"loguniform": [1e-6, 1e-2]}}
HOOKS = """
import os, pathlib, time, numpy as np

def note_the_date(account, bar, positions):
    with open(os.path.join(os.path.dirname(__file__), f"seen-{os.getpid()}"), "a") as file:
        print(bar["timestamp"].max(), file=file)
    return np.ones((len(account["level"]), len(positions)), bool)

def broken(reward, account, bar):
    raise ZeroDivisionError("<b>mine</b>")

def wait_after_three_trials(reward, account, bar):
    here = pathlib.Path(__file__).parent
    while (here / "hold").exists() and len(list(here.glob("out/trials/*/trial.json"))) >= 3:
        time.sleep(0.1)
    return reward
"""


def write(folder, experiment=SMALL, **keys):
    (folder / "base.yaml").write_text(yaml.safe_dump(experiment))
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"experiment": "base.yaml", **keys}))
    return folder / "sweep.yaml"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Its file of bars is moved away once it has been read, and some of its trials fail."""
    folder = tmp_path_factory.mktemp("sweep")
    load.load_bars(SOURCE).to_parquet(folder / "bars.parquet")
    (folder / "sweep_hooks.py").write_text(HOOKS)
    experiment = SMALL | {
        "data": SMALL["data"] | {"source": "bars.parquet", "split": {"validation": 0.05}},
        "rules": {"mask_function": "sweep_hooks:note_the_date"},
    }
    space = RATES | {
        "data.window": {"choice": [1, 2]},
        "reward.function": {"choice": [None, None, None, "sweep_hooks:broken"]},
    }
    path = write(folder, experiment, space=space, trials=8, seeds=3, search="random", seed=1)
    read, draw = load.read_bars, Sweep.random_point

    def read_once(settings):
        bars = read(settings)
        (folder / "bars.parquet").rename(folder / "moved")
        return bars

    def hopeless_last(sweep, number):
        """It starts when most have ended, so ASHA stops it in whatever order they did."""
        return draw(sweep, number) | ({"algorithm.lr": 1e-6} if number == 7 else {})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sweep, "random_point", hopeless_last)
        patch.setattr("rllib_masked_trading.workflows.tasks.market.read_bars", read_once)
        result = tune(path, out=folder / "out")
    (folder / "moved").rename(folder / "bars.parquet")
    seen = {file.name: pd.to_datetime(file.read_text().split()) for file in folder.glob("seen-*")}
    return folder, result, seen


def test_the_winner_has_the_best_median_on_validation(swept):
    folder, result, _ = swept
    trials, sweep = result.trials, result.summary["sweep"]
    scored = trials[trials["status"] != "failed"]
    assert scored["score"].tolist() == [np.median(scores) for scores in scored["seed_scores"]]
    assert len(set(trials["seed_scores"][0])) > 1
    assert sweep["best_trial"] == trials["trial"][trials["score"].idxmax()]
    again = backtest(folder / "out", split="validation", allow_imports=True).summary
    assert again["sharpe"] == sweep["best_score"]
    assert not any("not those" in note for note in again["notes"])  # its fingerprint is right
    assert result.summary["edge"] and not result.summary["luck"]


def test_the_winner_of_a_finished_sweep_is_refitted_on_every_bar(swept, tmp_path):
    folder, result, _ = swept
    out = shutil.copytree(folder / "out", tmp_path / "out")
    again = tune(out / "sweep.yaml", out=out, resume=True, refit=True)
    assert again.summary == result.summary
    best, refit = (
        Experiment.load(run / "experiment.yaml").flat() for run in (out / "best", again.refit)
    )
    assert {key for key in best if best[key] != refit[key]} == {
        "data.split.validation",
        "data.split.test",
    }
    old, new = (
        Policy.load(run, allow_imports=True).manifest.data.periods for run in (out, again.refit)
    )
    assert new["train"] == (old["train"][0], old["test"][1])


def test_best_is_laid_out_as_a_run_that_can_be_resumed(swept):
    folder, result, _ = swept
    best = folder / "out" / "best"
    experiment = Experiment.load(best / "experiment.yaml")
    assert experiment.algorithm.lr == result.trials["algorithm.lr"][0]
    header = checkpoints.read_header(checkpoints.list_checkpoints(best)[-1])
    assert resuming.resumed_experiment(header, experiment).flat() == experiment.flat()
    resuming.check_fingerprint(header, experiment, prepare(experiment.data).fingerprint, "the data")
    assert len((best / "result.json").read_text().splitlines()) == 4
    tested = json.loads((best / "test" / "summary.json").read_text())
    assert tested["total_return"] == result.summary["total_return"]


def test_no_trial_sees_the_test_period(swept):
    _, result, seen = swept
    test_starts = pd.Timestamp(result.summary["first"]).tz_localize(None)
    in_driver = seen.pop(f"seen-{os.getpid()}")
    assert in_driver.max() > test_starts  # and earlier times too, for the ridge baseline
    assert 2 <= len(seen) <= 4  # both CPUs worked, and an actor served several trials
    assert max(times.max() for times in seen.values()) < test_starts


def test_stopped_and_failed_trials_are_recorded(swept):
    folder, result, _ = swept
    trials = result.trials.set_index("trial")
    assert set(trials["status"]) == {"completed", "stopped", "failed"}
    failed = trials["reward.function"].notna()
    assert set(trials["error"][failed]) == {"ZeroDivisionError: <b>mine</b>"}
    assert (trials["steps"][trials["status"] == "stopped"] < 4096).all()
    returns = pd.read_parquet(folder / "out" / "validation_returns.parquet")
    assert sorted(map(int, returns)) == sorted(trials.index[~failed])
    sweep = result.summary["sweep"]
    assert sweep["validation_sharpe"] == pytest.approx(sweep["best_score"])
    assert sweep["tries"] == 3 * trials["steps"].sum() // 1024
    outcomes = TrialStore(folder / "out" / "trials").read()
    assert sum(len(blocks) for outcome in outcomes for blocks in outcome.blocks) == sweep["tries"]


def test_the_sweeps_page(swept):
    _, result, _ = swept
    texts = Page(result.report).texts
    assert texts[0] == result.summary["verdict"]
    assert {"Deflated Sharpe ratio", "Which settings mattered", "stopped", "failed"} <= set(texts)
    assert any("<b>mine</b>" in text for text in texts)


def test_the_command_on_the_page_trains_the_winner_again(swept, tmp_path, monkeypatch):
    _, result, _ = swept
    texts = Page(result.report).texts
    rate = result.summary["sweep"]["best_settings"]["algorithm.lr"]
    assert float(texts[texts.index("Learning rate") + 2]) == pytest.approx(rate, rel=1e-5)
    program, *words = shlex.split(texts[texts.index("To train it again") + 1])
    monkeypatch.chdir(tmp_path)
    assert program == "masked-trading" and CliRunner().invoke(app, words).exit_code == 0
    found = compare(result, *tmp_path.glob("runs/*"))
    assert found.table["fingerprint"].nunique() == 1 and found.settings.empty
    assert found.table["sharpe_difference"].iloc[1] == 0


def test_a_finished_sweep_is_neither_tested_again_nor_changed(swept):
    folder, result, _ = swept
    stamp = (folder / "out" / "best" / "test" / "summary.json").stat().st_mtime_ns
    assert tune(folder / "sweep.yaml", out=folder / "out", resume=True).summary == result.summary
    assert (folder / "out" / "best" / "test" / "summary.json").stat().st_mtime_ns == stamp
    with pytest.raises(UserError, match="not empty"):
        tune(folder / "sweep.yaml", out=folder / "out")
    with pytest.raises(UserError, match=r"run\.steps was 4096 and is now 9"):
        tune(folder / "sweep.yaml", {"run.steps": 9}, folder / "out", resume=True)
    with pytest.raises(UserError, match="no sweep to resume"):
        tune(folder / "sweep.yaml", out=folder, resume=True)


@pytest.mark.parametrize("key", ["run.runners", "run.gpus_per_learner"])
def test_a_trial_that_could_never_be_placed_is_refused(tmp_path, key):
    path = write(tmp_path, space={key: {"choice": [0, 1]}}, seeds=2)
    with pytest.raises(UserError, match="one trial needs"):
        tune(path, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_killed_sweep_resumes_without_repeating_a_trial(tmp_path):
    (tmp_path / "kill_hooks.py").write_text(HOOKS)
    (tmp_path / "hold").touch()
    experiment = SMALL | {"reward": {"function": "kill_hooks:wait_after_three_trials"}}
    path, out = write(tmp_path, experiment, space=RATES, trials=6, concurrency=1), tmp_path / "out"
    command = [sys.executable, "-m", "rllib_masked_trading", "tune", path, "--out", out]
    joined = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    with subprocess.Popen(command, env=joined) as process:
        try:
            wait_for(lambda: len(list(out.glob("trials/*/trial.json"))) >= 3)
        finally:
            process.kill()
    before = {file: file.read_bytes() for file in out.glob("trials/*/trial.json")}
    assert len(before) == 3
    (tmp_path / "hold").unlink()
    trials = tune(path, out=out, resume=True).trials
    assert sorted(trials["trial"]) == list(range(6)) and trials["algorithm.lr"].is_unique
    assert {file: file.read_bytes() for file in before} == before  # they hold their own timings


@pytest.fixture
def one_at_a_time():
    """Trials then take turns. Otherwise who can copy whom depends on how fast each actor is."""
    other_cpu = ray.util.placement_group([{"CPU": 1}])
    assert other_cpu.wait(200)
    yield
    ray.util.remove_placement_group(other_cpu)


@pytest.mark.usefixtures("one_at_a_time")
def test_pbt_copies_good_trials_and_resumes_from_its_checkpoints(tmp_path, monkeypatch, capsys):
    space = {"algorithm.lr": {"choice": [1e-9, 1e-8, 1e-7, 1e-2]}}
    space |= {"algorithm.gamma": {"uniform": [0.85, 0.99]}, "account.fee_bps": {"choice": [1, 2]}}
    keys = {"trials": 4, "scheduler": "pbt", "set": {"run.validations": 6, "run.steps": 6144}}
    path, out = write(tmp_path, space=space, **keys), tmp_path / "out"
    record, handler = TrialStore.write, signal.getsignal(signal.SIGINT)

    def interrupt_midway(self, outcome):
        record(self, outcome)
        if len(outcome.scores) >= 2 and signal.getsignal(signal.SIGINT) is not handler:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrialStore, "write", interrupt_midway)
        tune(path, out=out)
    assert "--resume" in capsys.readouterr().err
    saved = {outcome.trial: outcome.history for outcome in TrialStore(out / "trials").read()}
    first_results, collect = {}, trainable._Collector.on_trial_result

    def note_first(self, trial, result, **others):  # later, PBT may have replaced the trial
        first_results.setdefault(result["outcome"].trial, result["outcome"].history)
        collect(self, trial, result, **others)

    monkeypatch.setattr(trainable._Collector, "on_trial_result", note_first)
    result = tune(path, out=out, resume=True)
    trials = result.trials.set_index("trial").sort_index()

    assert signal.getsignal(signal.SIGINT) is handler
    assert set(trials["status"]) == {"completed"} and set(trials["steps"]) == {6144}
    histories = [outcome.history for outcome in TrialStore(out / "trials").read()]
    assert saved and {trial: first_results[trial][:-1] for trial in saved} == saved
    assert {len(outcome.blocks[0]) for outcome in TrialStore(out / "trials").read()} == {6}
    assert len({history[0]["time_this_iter_s"] for history in histories}) < 4  # a shared past
    first = [Sweep.load(path).random_point(n)["algorithm.gamma"] for n in range(4)]
    assert trials["algorithm.gamma"].tolist() != first
    assert trials["algorithm.gamma"].between(0.85, 0.99).all()


def test_a_sample_that_spans_validations_is_one_try():
    experiment = Experiment.load(SMALL, {"run.steps": 1024})  # two samples, four validations
    trial, outcome, tries = Trial(Job(experiment), MarketTask.load(experiment)), Outcome(0, {}), []
    while outcome.status == "running":
        trial.advance(outcome)
        tries.append(outcome.tries)
    trial.close()
    assert tries == [1, 0, 1, 0] and len(outcome.scores) == 4


@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn", "ppo-pbt"])
def test_a_ready_sweep_trains(name):
    brief = {"run.steps": 512, "run.envs": 8, "run.validations": 2, "algorithm.warmup_steps": 0}
    sweep = Sweep.load(Path(__file__).parents[3] / "tuning" / f"{name}.yaml", brief)
    outcome = Outcome(0, sweep.random_point(0))
    trial = Trial(Job(sweep.experiment_at(outcome.point)), MarketTask.load(sweep.experiment))
    trial.advance(outcome)
    trial.close()
    assert outcome.history[0].keys() & {"policy_loss", "q_loss"} and np.isfinite(outcome.score)
