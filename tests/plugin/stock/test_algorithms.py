"""Whole Algorithms on a real Ray."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import ray
from gymnasium import spaces
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_masked_trading import add_masking, record_episodes
from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule
from tests.masking.envs import StrictEnv, with_mask
from tests.masking.games import TurnBased
from tests.plugin.stock import restore
from tests.plugin.stock.configs import (
    dqn,
    filter_statistics,
    last_legal,
    offline,
    ppo,
    seated,
    stock_dqn,
    stock_ppo,
    stock_vtrace,
)

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds Algorithms, and stops them after the test."""
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))
    built = []
    yield lambda config: built.append(config.build_algo()) or built[-1]
    for algorithm in built:
        algorithm.stop()


def next_loss(algorithm, module="default_policy"):
    """APPO and IMPALA learn in a thread, whose results may miss an iteration."""
    for _ in range(20):
        loss = algorithm.train().get("learners", {}).get(module, {}).get("total_loss", np.nan)
        if not np.isnan(loss):  # a loss that is truly NaN spoils the weights, and so stays NaN
            return loss
    return np.nan


def with_filter(config):
    return config.env_runners(env_to_module_connector=lambda env, spaces, device: MeanStdFilter())


def test_both_train_evaluate_and_restore_in_a_fresh_process(build, tmp_path, request):
    expected = []
    for name, config in {"ppo": with_filter(ppo()), "dqn": dqn().training(n_step=3)}.items():
        algorithm = build(config.evaluation(evaluation_interval=1, evaluation_duration=4))
        results = algorithm.train()  # the env raises on an illegal action, in evaluation too
        assert np.isfinite(results["learners"]["default_policy"]["total_loss"])
        assert results["evaluation"]["env_runners"]["num_episodes"] == 4
        algorithm.save_to_path(tmp_path / name)
        actions = restore.behaviour(algorithm.get_module())
        assert set(actions) == {1, 3}
        expected.append({"module": actions, "algorithm": actions, "iteration": 2})

    address = ray.get_runtime_context().gcs_address
    process = subprocess.run(
        [sys.executable, "-m", restore.__name__, address, tmp_path / "ppo", tmp_path / "dqn"],
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    found = json.loads(next(line for line in process.stdout.splitlines() if line[:1] == "{"))
    assert found == {"restored": expected, "checksum": restore.fresh_checksum()}


@pytest.mark.parametrize(
    ("stock", "module_class"),
    [
        (stock_ppo, MaskedPPOModule),
        (stock_dqn, MaskedDQNModule),
        (lambda: stock_vtrace(APPOConfig), MaskedPPOModule),
    ],
)
def test_a_module_works_in_a_spec_without_add_masking(build, stock, module_class):
    algorithm = build(stock().rl_module(rl_module_spec=RLModuleSpec(module_class)))
    assert np.isfinite(next_loss(algorithm))


# Left to RLlib, the runner would restart again and again, and the driver would raise nothing.
def test_remote_runners_train_and_then_refuse_a_bad_mask_at_once(build):
    config = with_filter(ppo(inner=spaces.Box(100, 101, (3,)))).env_runners(num_env_runners=2)
    algorithm = build(config.evaluation(evaluation_interval=3, evaluation_duration=1))
    for _ in range(3):
        assert algorithm.train()["learners"]["default_policy"]["entropy"] <= np.log(2)
    assert filter_statistics(algorithm.eval_env_runner).n > 2 * 64  # those of training
    for merged in algorithm.env_runner_group.foreach_env_runner(filter_statistics):
        assert 3 * 64 < merged.n < 3 * 64 * 1.5  # with the observation that ends each episode
        assert merged.mean == pytest.approx([100.5] * 3, abs=0.07)
        assert merged.std == pytest.approx([12**-0.5] * 3, abs=0.04)

    def spoil(runner):
        runner.env.unwrapped.envs[0].unwrapped.spoil = with_mask([0] * 5)

    algorithm.env_runner_group.foreach_env_runner(
        spoil, local_env_runner=False, remote_worker_ids=[2]
    )
    with pytest.raises(MaskError, match="empty on a live step"):
        algorithm.train()


def test_a_remote_runner_refuses_a_bad_space_at_build(build):
    with pytest.raises(MaskError, match="mask is missing"):
        build(dqn("CartPole-v1").env_runners(num_env_runners=1))


def test_a_remote_evaluation_runner_refuses_a_bad_mask_at_once(build):
    overrides = {"env_config": {"spoil": with_mask([1, 1])}}
    algorithm = build(
        dqn().evaluation(
            evaluation_interval=1, evaluation_num_env_runners=1, evaluation_config=overrides
        )
    )
    with pytest.raises(MaskError, match="length must be 5"):
        algorithm.evaluate()


def test_impala_trains_agents_on_a_remote_runner_restores_and_refuses_a_bad_mask(build, tmp_path):
    config = add_masking(stock_vtrace(IMPALAConfig, TurnBased, centre=100))
    config = seated(config).env_runners(  # so the runner that was named is for one agent
        num_env_runners=1,
        env_to_module_connector=lambda env, spaces, device: MeanStdFilter(multi_agent=True),
    )
    algorithm = build(config)
    algorithm.train()
    assert np.isfinite([next_loss(algorithm, name) for name in ("shared", "bob")]).all()
    merged = filter_statistics(algorithm.env_runner, "bob")
    assert merged.mean == pytest.approx([100, 100], abs=0.3) and merged.std.max() < 0.8

    algorithm.save_to_path(tmp_path / "saved")
    restored = build(config.env_runners(num_env_runners=0))
    restored.restore_from_path(tmp_path / "saved")
    assert filter_statistics(restored.env_runner, "bob").n == merged.n

    def spoil(runner):
        runner.env.envs[0].unwrapped.env.spoil = np.zeros_like

    algorithm.env_runner_group.foreach_env_runner(spoil, local_env_runner=False)
    with pytest.raises(MaskError, match="Agent 'bob': The action mask is empty"):
        for _ in range(20):
            algorithm.train()


def test_a_rule_is_cloned_and_ppo_goes_on_from_the_clone(build, tmp_path):
    env, path = StrictEnv(), tmp_path / "steps.parquet"
    record_episodes(env, last_legal, path, steps=200)
    clone = build(add_masking(offline(BCConfig, path, env)))
    assert clone.train()["learners"]["default_policy"]["policy_loss"] < 0.2
    algorithm = build(ppo())
    algorithm.set_state({"learner_group": {"learner": {"rl_module": clone.get_weights()}}})
    for episode in algorithm.env_runner.sample(num_timesteps=30, explore=False):
        rule = [last_legal(episode.get_observations(t)) for t in range(len(episode))]
        assert list(episode.get_actions()) == rule
    assert algorithm.train()["learners"]["default_policy"]["entropy"] < 0.4  # ln 2 when untrained

    rows = pd.read_parquet(path)
    rows.assign(actions=rows["actions"].mask(rows["eps_id"] == "7", 0)).to_parquet(path)
    with pytest.raises(MaskError, match="step 0 of recorded episode '7'"):
        build(add_masking(offline(BCConfig, path, env))).train()


def test_episodes_that_rllib_records_are_cloned(build, tmp_path):
    config = ppo().env_runners(batch_mode="complete_episodes")
    build(config.offline_data(output=str(tmp_path / "episodes"))).train()
    config = offline(BCConfig, tmp_path / "episodes", StrictEnv(), input_read_episodes=True)
    loss = build(add_masking(config)).train()["learners"]["default_policy"]["policy_loss"]
    assert loss < np.log(2) + 0.1  # of two legal actions, and ln 5 without the mask
