"""What the first release stored must open, decide and resume as it did. Never rewrite the archive.

It holds short experiments (`NAME.yaml`), their made-up `bars/`, the `runs/` of them, a sweep and a
walk-forward (each stopped by Ctrl-C, and also finished), account `states/` and a decision `log/`.
`expected/` has what that release made of each. Files are named from the archive's own folder.
"""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import (
    LiveAccount,
    LiveBook,
    Policy,
    backtest,
    replay_log,
    train,
    tune,
    walk_forward,
)
from rllib_masked_trading.workflows.storage import checkpoints

ARCHIVE = Path(__file__).with_name("first_release.tar.xz")
EXACT = [
    "book",  # max_names binds, with shorts that pay no borrowing, and a trailing stop
    "recurrent",  # with a take-profit, on the synthetic wicks of that release
    "ensemble",  # borrows cash for nothing
    "costs",  # from columns, for each share, and by symbol
    "split",  # unadjusted, and counted as a real move
    "end_stamps",  # NinjaTrader's, read as starts, beside a context with no zone
    "timezone",  # data.timezone is set, and flat_during is in UTC
    "book_limits",  # goes past max_net and max_gross
    "leverage",  # goes past max_leverage
]
# That release's simulator was at fault on these, so their figures are not kept.
CORRECTED = [
    "adjusted",  # costs for each share, on adjusted prices
    "suspended",  # fills on bars with no volume and a copied price
]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # A run names its files in full. A policy's stay as they are, since its fingerprint covers them.
    for pattern in ("runs/*/experiment.yaml", "runs/*/checkpoints/*/checkpoint.json"):
        for file in tmp_path.glob(pattern):
            file.write_text(re.sub(r"\bbars/", f"{tmp_path}/bars/", file.read_text()))


def read(path):
    return json.loads(Path(path).read_text())


def expected(name):
    return read(f"expected/{name}.json")


def assert_trades_as(steps, then):
    assert steps["action"].tolist() == list(then["actions"])
    np.testing.assert_allclose(steps["equity"], then["equity"], rtol=1e-12)


def assert_trains_on(name, experiment):
    """Returns the old weights with the settings that the resumed run has."""
    run = Path("runs", name)
    old = Policy.load(run)
    before = checkpoints.read_checkpoint(checkpoints.list_checkpoints(run)[-1])
    train(experiment.format(name), run, overrides={"run.steps": 96}, resume=True)
    after = checkpoints.read_checkpoint(checkpoints.list_checkpoints(run)[-1])
    assert (before["steps"], after["steps"]) == (64, 96)
    assert 2 * updates(after) == 3 * updates(before) > 0  # the optimizer went on
    return Policy(Policy.load(run).manifest, old.tensors)


def updates(state):
    members = state.get("members", {"0": state}).values()
    return sum(member["learners"]["0"]["adam"]["steps"] for member in members)


either_experiment = pytest.mark.parametrize(
    "experiment", ["runs/{}/experiment.yaml", "{}.yaml"], ids=["its own", "the short one"]
)


@pytest.mark.parametrize("name", [*EXACT, *CORRECTED, "env"])
def test_a_policy_keeps_its_fingerprint_and_does_when_saved_again(name):
    policy = Policy.load(f"runs/{name}")
    policy.save("again")
    assert policy.fingerprint == Policy.load("again").fingerprint == expected(name)["fingerprint"]


@pytest.mark.parametrize("name", EXACT)
def test_a_run_backtests_as_it_did(name):
    assert_trades_as(backtest(f"runs/{name}").steps, expected(name))


@either_experiment
@pytest.mark.parametrize("name", EXACT + CORRECTED)
def test_a_run_resumes_with_the_settings_that_it_was_trained_with(name, experiment, ray_cluster):
    if name in EXACT:
        then = expected(name)
    else:
        steps = backtest(f"runs/{name}").steps
        then = {"actions": steps["action"], "equity": steps["equity"]}
    assert_trades_as(backtest(assert_trains_on(name, experiment)).steps, then)


def assert_chooses_as_it_did(policy):
    then = expected("env")
    for i, observation in enumerate(then["observations"]):
        choice = policy.act_on_observation(np.float32(observation), np.array(then["masks"][i]))
        assert choice.action == then["actions"][i]
        assert choice.scores == pytest.approx(then["scores"][i], abs=1e-5)


@either_experiment
def test_an_envs_run_chooses_as_it_did_and_resumes(experiment, ray_cluster):
    assert_chooses_as_it_did(Policy.load("runs/env"))
    assert_chooses_as_it_did(assert_trains_on("env", experiment))


def test_a_finished_sweep_gives_its_result_and_its_winner_trades_as_it_did():
    then = expected("sweep_finished")
    result = tune("sweep.yaml", out="sweep_finished", resume=True)
    assert result.summary["sweep"]["best_score"] == then["sweep"]["best_score"]
    assert Policy.load("sweep_finished").fingerprint == then["fingerprint"]
    assert_trades_as(backtest("sweep_finished").steps, then)


@pytest.mark.parametrize("sweep", ["sweep/sweep.yaml", "sweep.yaml"])
def test_a_stopped_sweep_keeps_its_trial_and_its_settings(sweep, ray_cluster):
    kept = read("sweep/trials/0000/trial.json")
    result = tune(sweep, out="sweep", resume=True)
    assert list(result.trials["status"]) == ["completed"] * 2
    assert read("sweep/trials/0000/trial.json") == kept
    new, winner = Policy.load("sweep/trials/0001/policy"), Policy.load("sweep_finished")
    steps = backtest(Policy(new.manifest, winner.tensors)).steps
    assert_trades_as(steps, expected("sweep_finished"))


def test_a_finished_walk_forward_gives_its_result():
    then = expected("walk_forward")
    result = walk_forward("walk_forward.yaml", out="walk_forward_finished", resume=True)
    assert result.equity.iloc[-1] == pytest.approx(then["equity"][-1], rel=1e-12)
    assert Policy.load("walk_forward_finished").fingerprint == then["fingerprint"]


@pytest.mark.parametrize("experiment", ["walk_forward/experiment.yaml", "walk_forward.yaml"])
def test_a_stopped_walk_forward_trades_its_finished_folds_as_it_would_have(experiment, ray_cluster):
    """It lacks only the policy for the latest bars."""
    walk_forward(experiment, out="walk_forward", resume=True)
    assert_trades_as(pd.read_parquet("walk_forward/steps.parquet"), expected("walk_forward"))
    last_fold = Policy.load("walk_forward_finished/policies/fold-2-seed-0")
    assert Policy.load("walk_forward").manifest.ancestors[-1] == last_fold.fingerprint


def assert_decides_as(decision, then):
    assert (decision.action, decision.action_mask) == (then["action"], then["action_mask"])
    assert decision.order.side == then["side"]
    for key in ("quantity", "stop_price"):
        assert getattr(decision.order, key) == (then[key] and pytest.approx(then[key], rel=1e-12))


def test_an_account_goes_on_with_its_trailing_stop_and_the_order_that_it_is_owed():
    policy, then = Policy.load("runs/ensemble"), expected("account_state")
    bars, state = then["bars"], read("states/account.json")
    account = LiveAccount(policy, bars[policy.lookback - 1], state)
    assert account.state.items() >= state.items() and state["owed"]
    for end, step in enumerate(then["next"], policy.lookback):
        decision = policy.act(bars[:end], account.state)
        assert_decides_as(decision, step)
        account.update(bars[end], account.paper_fills(bars[end], decision.target))
        assert account.equity == pytest.approx(step["equity"], rel=1e-12)


def test_a_book_goes_on_with_its_trailing_stops_and_the_order_that_it_is_owed():
    policy, then = Policy.load("runs/book"), expected("book_state")
    bars, state = then["bars"], read("states/book.json")
    book = LiveBook(policy, {name: own[policy.lookback - 1] for name, own in bars.items()}, state)
    assert all(book.state["names"][n].items() >= own.items() for n, own in state["names"].items())
    assert any(own.get("owed") for own in state["names"].values())
    for end, step in enumerate(then["next"], policy.lookback):
        answer = policy.act_book({name: own[:end] for name, own in bars.items()}, book.state)
        for name, decided in step["decisions"].items():
            assert_decides_as(answer.decisions[name], decided)
        closed = {name: own[end] for name, own in bars.items()}
        book.update(closed, answer.targets, book.paper_fills(closed, answer.targets))
        assert book.equity == pytest.approx(step["equity"], rel=1e-12)


def test_a_decision_log_replays_with_no_difference():
    """Of an account, a batch, a book, and a recurrent policy whose first request had no state."""
    replay, then = replay_log("log"), expected("log")
    assert replay.differences == replay.unreadable == []
    assert replay.decisions == then["decisions"]
    assert (replay.bars, len(replay.fills)) == (then["bars"], then["fills"])
