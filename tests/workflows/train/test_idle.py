import warnings

import pytest
import yaml

from rllib_masked_trading import Experiment, tune, walk_forward


@pytest.mark.parametrize(
    ("overrides", "idle"),
    [
        ({"algorithm.tau": 0.5, "algorithm.clip_param": 0.1}, ["algorithm.tau"]),
        ({"algorithm.name": "a2c", "algorithm.clip_param": 0.1}, ["algorithm.clip_param"]),
        ({"algorithm.forecaster.horizon": 5}, ["algorithm.forecaster.horizon"]),
        ({"algorithm.forecaster": {"enabled": True, "horizon": 5}}, []),
        ({"reward.clamp_alpha": 0.9}, ["reward.clamp_alpha"]),
        ({"rules.confidence_temperature": 1}, ["rules.confidence_temperature"]),
        ({"rules.confidence_temperature": 1, "algorithm.name": "dqn"}, []),
    ],
)
def test_the_keys_without_effect_are_named(overrides, idle):
    assert Experiment.load("sp500", overrides).idle_keys() == idle


@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn"])
def test_a_saved_experiment_has_none(name, tmp_path):
    Experiment.load("sp500", {"algorithm.name": name, "run.steps": 999}).save(tmp_path / "e.yaml")
    assert Experiment.load(tmp_path / "e.yaml").idle_keys() == []


def warned_keys(command, monkeypatch, *arguments):
    """Of a command that is ended where it would start Ray."""
    monkeypatch.setattr(f"{command.__module__}.ray_session", lambda *_: 1 / 0)
    with warnings.catch_warnings(record=True) as caught, pytest.raises(ZeroDivisionError):
        warnings.simplefilter("always")
        command(*arguments)
    return sorted(str(each.message).split()[0] for each in caught if each.filename == __file__)


@pytest.mark.parametrize(
    ("names", "idle"),
    [
        (["ppo"], ["algorithm.n_step", "algorithm.tau"]),
        (["ppo", "dqn"], []),
        (["a2c", "dqn"], ["algorithm.epochs"]),
    ],
)
def test_a_sweep_warns_once_of_what_no_trial_uses(names, idle, tmp_path, monkeypatch):
    space = {"algorithm.name": {"choice": names}, "algorithm.tau": {"choice": [0.01, 0.1, 0.2]}}
    fixed = {"algorithm.n_step": 3, "algorithm.epochs": 2}
    path = tmp_path / "sweep.yaml"
    path.write_text(yaml.safe_dump({"experiment": "sp500", "space": space, "set": fixed}))
    assert warned_keys(tune, monkeypatch, path, None, tmp_path / "out") == idle


def test_a_walk_forward_warns_once(tmp_path, monkeypatch):
    arguments = ("sp500", {"algorithm.tau": 0.5}, tmp_path / "out")
    assert warned_keys(walk_forward, monkeypatch, *arguments) == ["algorithm.tau"]
