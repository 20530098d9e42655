"""A compiled env in a user's own folder, through the workflows and RLlib's configs."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from ray.rllib.algorithms.ppo import PPOConfig

from rllib_masked_trading import Callback, MaskedDQNConfig, add_masking, train
from rllib_masked_trading.envs.compiled_env.source import CompiledEnvs
from rllib_masked_trading.workflows.storage.checkpoints import list_checkpoints, read_checkpoint
from tests.envs.compiled_env import couriers

pytestmark = pytest.mark.slow

EXPERIMENT = {
    "env": {"name": "deliveries:Courier", "config": {"max_steps": 4}, "episodes": 8},
    "algorithm": {"hidden": [16], "rollout_length": 7},
    "run": {"steps": 224, "envs": 8, "validations": 2, "metric": "min:length"},
}


@pytest.fixture
def project(tmp_path, monkeypatch, ray_cluster):
    """Workers cannot import from here."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "deliveries.py").write_text(Path(couriers.__file__).read_text())
    yield tmp_path
    sys.modules["ray.cloudpickle"].cloudpickle._PICKLE_BY_VALUE_MODULES.discard("deliveries")
    sys.modules.pop("deliveries", None)


class StopEarly(Callback):
    def on_validation(self, validation):
        return True


def test_a_resumed_run_equals_an_unbroken_one(project):
    train(EXPERIMENT, "whole")
    assert train(EXPERIMENT, "parts", callbacks=[StopEarly()]).steps == 112
    train(EXPERIMENT, "parts", resume=True)
    whole, parts = (read_checkpoint(list_checkpoints(project / n)[-1]) for n in ("whole", "parts"))
    assert whole["runner"]["collector"]["source"]["state.xy"].shape == (8, 7, 2)
    np.testing.assert_equal(parts, whole)


@pytest.mark.slowest
def test_a_worker_gets_the_code_and_reports_its_numbers(project):
    train(EXPERIMENT, "run", overrides={"run.workers": 1})
    line = json.loads((project / "run/result.json").read_text().splitlines()[-1])
    assert 1 <= line["info/size"] <= 6 and line["episode_len_mean"] <= 4
    state = read_checkpoint(list_checkpoints(project / "run")[-1])
    assert "state.xy" in str(state["workers"])


def test_rllibs_configs_take_the_class_with_its_keywords(ray_cluster):
    env = {"env": couriers.Courier, "env_config": {"max_steps": 2}}
    array = MaskedDQNConfig().environment(**env).training(iteration_steps=64)
    stock = PPOConfig().environment(**env).env_runners(num_env_runners=0)
    stock.training(train_batch_size_per_learner=64, minibatch_size=64, num_epochs=1)
    for config in (array, add_masking(stock)):
        algorithm = config.build_algo()
        assert 1 < algorithm.train()["env_runners"]["episode_len_mean"] <= 2
        assert config is stock or isinstance(algorithm.env_runner.collector.source, CompiledEnvs)
        algorithm.stop()
