"""Sweeps that the first release was running when it got Ctrl-C.

`pbt` has two DQN trials, paused halfway. `asha` searches the algorithm, and has finished one trial
of three.
"""

import json
import shutil
from pathlib import Path

import pytest

from rllib_masked_trading import backtest, tune

pytestmark = pytest.mark.usefixtures("two_cpus")

SWEEPS = Path(__file__).parent / "v1" / "sweeps"


def records(sweep):
    return [json.loads(path.read_text()) for path in sorted(sweep.glob("trials/*/trial.json"))]


def resumed(name, tmp_path):
    out = shutil.copytree(SWEEPS / name, tmp_path / name)
    return tune(out / "sweep.yaml", out=out, resume=True)


def test_paused_trials_go_on_from_their_states(tmp_path):
    result = resumed("pbt", tmp_path)
    first_halves = [record["history"][0] for record in records(SWEEPS / "pbt")]
    assert list(result.trials["status"]) == ["completed"] * 2
    for record in records(result.path):
        before, after = record["history"]
        assert before in first_halves  # with its timings, so it was not trained again
        assert after["steps"] == 256
        # The mean over steps 144, 160 ... 256, with that release's default schedule.
        assert after["epsilon"] == pytest.approx(1 - 0.9 * 200 / 100_000)
    again = backtest(result.path, split="validation").summary
    assert again["sharpe"] == result.summary["sweep"]["best_score"]


def test_a_finished_trial_is_kept_and_the_rest_get_their_algorithms_old_defaults(tmp_path):
    result = resumed("asha", tmp_path)
    kept, *new = records(result.path)
    assert [kept] == records(SWEEPS / "asha") and len(new) == 2
    assert result.trials.set_index("trial")["score"][0] == kept["scores"][-1]
    dqn = [record["history"][0] for record in new if record["point"]["algorithm.name"] == 1]
    assert dqn
    for line in dqn:
        assert line["epsilon"] == 1 and "q_loss" not in line  # 4,096 steps of warm-up
        assert line["lr"] == pytest.approx(5e-4 * (1 - 0.98 * 56 / 256))  # DQN's, and not PPO's
