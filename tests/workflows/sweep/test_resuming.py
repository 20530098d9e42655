import json

import pytest
import yaml

from rllib_masked_trading import UserError
from rllib_masked_trading.learning.settings import DEFAULTS
from rllib_masked_trading.workflows.sweep.resuming import RECORD, record_sweep, resumed_sweep
from rllib_masked_trading.workflows.sweep.settings import Sweep

NAMES = {"algorithm.name": {"choice": ["ppo", "a2c", "dqn"]}}


@pytest.fixture
def begin(tmp_path):
    """Records a sweep. Returns it, and a function that resumes it from its own file."""

    def begin(space, overrides=None):
        path, out = tmp_path / "sweep.yaml", tmp_path / "out"
        path.write_text(yaml.safe_dump({"experiment": "planted", "space": space}))
        sweep = Sweep.load(path, overrides)
        sweep.save(out)
        record_sweep(out, sweep, "bars")

        def resume(overrides=None, path=path):
            resumed = resumed_sweep(out, Sweep.load(path, overrides), "out")[0]
            resumed.save(out)
            return resumed

        return sweep, resume

    return begin


def trials(sweep):
    return [sweep.experiment_at(sweep.random_point(n)).flat() for n in range(12)]


def test_trials_keep_their_defaults_and_what_was_set_the_first_time(begin, monkeypatch, tmp_path):
    first = {"trials": 7, "scheduler": None, "run.steps": 4000, "rules.stop_loss": 0.1}
    sweep, resume = begin(NAMES, first | {"algorithm.gamma": 0.5})
    before = trials(sweep)
    assert {trial["algorithm.epsilon_steps"] for trial in before} == {1000, 100_000}
    monkeypatch.setitem(DEFAULTS["a2c"], "lr", 0.7)
    monkeypatch.setitem(DEFAULTS["ppo"], "epochs", 9)
    assert trials(sweep) != before
    for resumed in (resume(), resume(), resume(path=tmp_path / "out" / "sweep.yaml")):
        assert trials(resumed) == before
        assert (resumed.settings.trials, resumed.settings.scheduler) == (7, "none")


def test_a_default_that_follows_a_searched_key_goes_on_following_it(begin):
    resume = begin(NAMES | {"run.steps": {"choice": [4000, 8000]}})[1]
    dqn = [trial for trial in trials(resume()) if trial["algorithm.name"] == "dqn"]
    assert {trial["algorithm.epsilon_steps"] for trial in dqn} == {1000, 2000}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"trials": 3}, "trials was 20 and is now 3"),
        ({"data.window": 3}, "data.window was .* and is now 3"),
        ({"algorithm.lr": 1e-3}, "algorithm.lr was .* and is now 0.001"),  # only PPO's default
        ({"space.algorithm.name": {"choice": ["ppo"]}}, "space was"),
    ],
)
def test_a_change_is_refused_by_name(begin, overrides, message):
    with pytest.raises(UserError, match=message):
        begin(NAMES)[1](overrides)


def test_a_newer_sweep_is_refused(begin, tmp_path):
    resume = begin(NAMES)[1]
    (tmp_path / "out" / RECORD).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="upgrade"):
        resume()
