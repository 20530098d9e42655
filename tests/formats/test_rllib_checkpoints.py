"""RLlib's pickled checkpoints of the first release must keep working. Never rewrite the archives.

Each was saved after one iteration. Its `expected.json` holds a batch, and what the module then
made of it. Those for trading have evaluation on, and their configs hold a built Market, but for
`trading_sections`, whose config holds the settings of one.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModule

from rllib_masked_trading import Policy, TradingEnv, save_policy

ARCHIVES = [Path(__file__).with_name(f"{name}.tar.xz") for name in ("rllib_v1", "rllib_v1_more")]
MARKETS = ["trading_costs", "trading_book", "trading_sections"]
NAMES = ["array_ppo", "array_dqn", "trading_a2c", *MARKETS, "stock_ppo", "stock_dqn"]
FILTERED = "stock_ppo_filter"  # with a MeanStdFilter


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rllib")
    for path in ARCHIVES:
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)  # for the env that the stock ones name
        yield folder


def expected(checkpoint):
    return json.loads((checkpoint / "expected.json").read_text())


@torch.no_grad()
def assert_acts_as_it_did(module, then):
    masks = torch.tensor(then["masks"])
    batch = {"obs": {"observations": torch.tensor(then["observations"]), "action_mask": masks}}
    outputs = module.forward_inference(batch)
    if "actions" in outputs:
        actions, scores = outputs["actions"], module.compute_q_values(batch)["qf_preds"]
    else:
        actions, scores = outputs["action_dist_inputs"].argmax(1), outputs["action_dist_inputs"]
    assert actions.tolist() == then["actions"]
    assert scores[masks].tolist() == pytest.approx(then["scores"], abs=1e-5)
    if then["values"]:
        assert module.compute_values(batch).tolist() == pytest.approx(then["values"], abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_it_loads_as_a_module(folder, name):
    path = folder / name / "learner_group/learner/rl_module/default_policy"
    assert_acts_as_it_did(RLModule.from_checkpoint(path), expected(folder / name))


def assert_filters_as_it_did(policy, then):
    for observation, mask, scores in zip(
        then["observations"], then["masks"], then["filtered"]["scores"], strict=True
    ):
        choice = policy.act_on_observation(np.float32(observation), np.array(mask))
        assert choice.scores == pytest.approx(scores, abs=1e-5)


def assert_trades_as_it_did(env, then):
    """Costs and limits that were pickled by position would show here, if they had moved."""
    for seed, (actions, equity) in enumerate(zip(then["played"], then["equity"], strict=True)):
        env.reset(seed=seed)
        np.testing.assert_allclose([env.step(a)[-1]["equity"] for a in actions], equity, rtol=1e-12)


@pytest.mark.filterwarnings("error:.*no effect")
@pytest.mark.parametrize("name", [*NAMES, FILTERED])
def test_it_loads_as_an_algorithm_and_trains_on(folder, name, tmp_path, ray_cluster):
    then = expected(folder / name)
    algorithm = Algorithm.from_checkpoint(str(folder / name))
    try:
        assert_acts_as_it_did(algorithm.get_module(), then)
        if name in MARKETS:
            assert_trades_as_it_did(TradingEnv(algorithm.config.env_config), then)
        if name == FILTERED:
            save_policy(algorithm, tmp_path / "policy")
            assert_filters_as_it_did(Policy.load(tmp_path / "policy"), then)
        result = algorithm.train()
        with pytest.raises(AssertionError):  # it has learned
            assert_acts_as_it_did(algorithm.get_module(), then)
    finally:
        algorithm.stop()
    assert result["training_iteration"] == 2
    assert result["num_env_steps_sampled_lifetime"] == pytest.approx(2 * then["steps"], abs=2)
    if name == "trading_a2c":
        for episodes in (result["env_runners"], result["evaluation"]["env_runners"]):
            assert 0 < episodes["episode_len_mean"] <= 24  # the Market's own episode length
            assert -0.1 < episodes["episode_return_min"] < episodes["episode_return_max"] < 0.1
