"""The array-based algorithms as RLlib's users call them, on a real Ray."""

import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from rllib_masked_trading import (
    MaskedA2CConfig,
    MaskedDQNConfig,
    MaskedDQNModule,
    MaskedPPOConfig,
    MaskedPPOModule,
    Policy,
    UserError,
    add_masking,
)
from tests.masking.envs import BAD_MASKS, NESTED, StrictEnv
from tests.plugin.arrays import built, small
from tests.plugin.stock.restore import behaviour

pytestmark = pytest.mark.usefixtures("ray_cluster")
CONFIGS = [MaskedPPOConfig, MaskedA2CConfig, MaskedDQNConfig]
MARKET = {"data": {"source": "synthetic:planted?bars=5000"}, "rules": {"min_hold_bars": 3}}


def scalars(tree):
    for value in tree.values():
        yield from scalars(value) if isinstance(value, dict) else [value]


@pytest.mark.parametrize("kind", CONFIGS)
def test_each_learns_a_masked_task_and_saves_a_policy_that_obeys_masks(kind, tmp_path):
    config = small(kind).training(lr=0.01, gamma=0, iteration_steps=4000)
    with built(config.evaluation(evaluation_interval=1, evaluation_duration=40)) as algorithm:
        result = algorithm.train()
        module = algorithm.get_module()
        algorithm.save_policy(tmp_path / "policy")
    assert isinstance(module, MaskedDQNModule if kind is MaskedDQNConfig else MaskedPPOModule)
    assert behaviour(module).count(3) > 30  # of 1 and 3, the larger pays more
    evaluation = result["evaluation"]["env_runners"]
    assert evaluation["num_episodes"] == 40
    # The larger of two of 1..4 averages 10/3 and pays a fifth of that; random play gets 1/2.
    assert evaluation["episode_return_mean"] / evaluation["episode_len_mean"] > 0.62
    assert all(np.isfinite(v) for v in scalars(result["learners"]))
    assert result["num_env_steps_sampled_lifetime"] == 4096
    decision = Policy.load(tmp_path / "policy").act_on_observation([0.0, 0.0, 0.0], [1, 1, 0, 1, 0])
    assert decision.action == 3


@pytest.mark.parametrize(
    "options", [{"inner": NESTED}, {"actions": gym.spaces.Discrete(100), "legal": 1}]
)
def test_nested_observations_and_one_legal_action_of_100_train(options):
    with built(small(MaskedPPOConfig).environment(env_config=options)) as algorithm:
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["policy_loss"])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_creator_may_give_a_whole_vector_env(mode):
    tune.register_env("vector", lambda _: SyncVectorEnv([StrictEnv] * 3, autoreset_mode=mode))
    with built(small(MaskedDQNConfig).environment("vector")) as algorithm:
        steps = algorithm.train()["num_env_steps_sampled_lifetime"]
        envs = algorithm.env_runner.collector.source.env.envs
        assert steps == sum(len(env.unwrapped.log) for env in envs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.environment("Pendulum-v1"), "Box"),
        (lambda c: c.environment("CartPole-v1"), "mask is missing"),
        (lambda c: c.training(learning_rate=1), "unknown key 'learning_rate'"),
        (lambda c: c.training(forecaster={"enabled": True}), "needs the trading env"),
        (lambda c: c.rl_module(model_config={"use_lstm": True}), "use add_masking"),
        (lambda c: c.env_runners(num_env_runners=1, num_gpus_per_env_runner=0.5), "0.5 GPU"),
        (lambda c: c.learners(num_learners=1, num_gpus_per_learner=1), "1 GPU"),
        (
            lambda c: c.api_stack(
                enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
            ),
            "new API stack",
        ),
        (lambda c: c.environment(env_config={"spoil": BAD_MASKS["empty"][0]}), "empty on a live"),
    ],
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="some cases need a machine with no GPU")
def test_what_cannot_be_honoured_is_refused_by_name(change, message):
    with pytest.raises(UserError, match=message), built(change(small(MaskedPPOConfig))) as algo:
        algo.train()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_for_the_driver_is_never_replaced_by_the_cpu():
    config = small(MaskedPPOConfig).env_runners(num_gpus_per_env_runner=1)
    with pytest.raises(UserError, match="finds no GPU"), built(config) as algorithm:
        algorithm.train()


def test_rllibs_checkpoint_goes_on_bit_for_bit_on_the_trading_env(tmp_path):
    config = small(MaskedDQNConfig).environment("MaskedTrading-v0", env_config=MARKET)
    with built(config) as first, built(config) as second:
        first.train()
        first.save_to_path(tmp_path)
        second.restore_from_path(tmp_path)
        results = [algorithm.train() for algorithm in (first, second)]
        assert torch.equal(first.network.weights, second.network.weights)
    assert results[0]["learners"] == results[1]["learners"]


def test_a_checkpoint_loads_in_a_fresh_process_as_module_and_as_algorithm(tmp_path):
    expected = []
    for kind in (MaskedPPOConfig, MaskedDQNConfig):
        with built(small(kind)) as algorithm:
            algorithm.train()
            algorithm.save_to_path(tmp_path / kind.__name__)
            expected.append(behaviour(algorithm.get_module()))
    address = ray.get_runtime_context().gcs_address
    paths = [tmp_path / "MaskedPPOConfig", tmp_path / "MaskedDQNConfig"]
    command = [sys.executable, "-m", "tests.plugin.arrays", address, *paths]
    found = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert found == [{"module": e, "algorithm": e, "iteration": 2} for e in expected]


def test_it_runs_in_a_users_own_tuner(tmp_path):
    config = small(MaskedPPOConfig).environment("MaskedTrading-v0", env_config=MARKET)
    config.training(lr=tune.grid_search([0.0123]), lr_schedule="constant")
    run = tune.RunConfig(stop={"training_iteration": 2}, storage_path=str(tmp_path), verbose=0)
    results = tune.Tuner(config.algo_class, param_space=config, run_config=run).fit()
    assert not results.errors
    assert [result.metrics["learners"]["default_policy"]["lr"] for result in results] == [0.0123]


def test_a_dict_for_tune_takes_either_name_and_asks_for_the_drivers_gpu():
    values = {"epochs": 7, "lambda": 0.5, "num_gpus_per_env_runner": 0.5}
    settings = MaskedPPOConfig().update_from_dict(values).algorithm_settings()
    assert (settings.epochs, settings.gae_lambda) == (7, 0.5)
    request = MaskedPPOConfig().algo_class.default_resource_request(values)
    assert request.bundles == [{"CPU": 1, "GPU": 0.5}]


def test_the_trading_env_trains_in_stock_rllib():
    config = PPOConfig().environment("MaskedTrading-v0", env_config=MARKET | {"episode_length": 20})
    config.env_runners(num_env_runners=0).training(train_batch_size=128, num_epochs=1)
    with built(add_masking(config)) as algorithm:
        assert algorithm.train()["env_runners"]["episode_len_mean"] == 20
