"""A module that `RLModule.from_checkpoint` loads acts as it did behind its connectors."""

import shutil

import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import (
    EnvToModulePipeline,
    FlattenObservations,
    MeanStdFilter,
)
from ray.rllib.core.rl_module import MultiRLModule, RLModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_masked_trading import UserError, add_masking
from tests.masking.games import Simultaneous
from tests.plugin.arrays import built
from tests.plugin.stock.configs import filter_statistics, stock_dqn, stock_ppo

pytestmark = pytest.mark.usefixtures("ray_cluster")

MODULE = "learner_group/learner/rl_module/default_policy"
PRICES = spaces.Box(100, 101, (2, 2))
NESTED = spaces.Dict([("z", PRICES), ("a", spaces.Discrete(3))])


def behind(config, *kinds):
    return config.env_runners(env_to_module_connector=lambda *_: [kind() for kind in kinds])


def scores(module, batch):
    if hasattr(module, "compute_q_values"):
        return module.compute_q_values(batch)["qf_preds"].detach()
    return module.forward_inference(batch)["action_dist_inputs"].detach()


def through(pipeline, module, seen):
    """As RLlib's manual says to."""
    episodes = [SingleAgentEpisode(observations=[seen])]
    return scores(module, pipeline(rl_module=module, batch={}, episodes=episodes, explore=False))


@pytest.mark.parametrize(
    ("stock", "inner", "kinds"),
    [
        (stock_ppo, PRICES, [MeanStdFilter]),
        (stock_dqn, NESTED, [FlattenObservations, MeanStdFilter]),
    ],
)
def test_it_takes_the_envs_observations_and_filters_them_once(stock, inner, kinds, tmp_path):
    config = add_masking(stock(inner=inner))  # before the connectors, which is the harder order
    with built(behind(config, *kinds)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
    inner.seed(0)
    seen = {"observations": inner.sample(), "action_mask": np.ones(5, np.int8)}
    raw = {"obs": tree.map_structure(lambda part: torch.tensor(part)[None], seen)}

    def by_pipeline(module):
        pipeline = EnvToModulePipeline.from_checkpoint(
            tmp_path / "env_runner/env_to_module_connector"
        )
        for connector in pipeline.connectors[0].connectors:
            connector._update_stats = False
        return through(pipeline, module, seen)

    expected = by_pipeline(RLModule.from_checkpoint(tmp_path / MODULE, connectors=False))
    module = RLModule.from_checkpoint(tmp_path / MODULE)
    among = MultiRLModule.from_checkpoint((tmp_path / MODULE).parent)["default_policy"]
    for got in (by_pipeline(module), scores(module, raw), scores(among, raw)):
        torch.testing.assert_close(got, expected)

    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:  # its connectors filter what it learns from
        (own,) = restored.learner_group.foreach_learner(lambda each: each.module["default_policy"])
        torch.testing.assert_close(by_pipeline(own.get()), expected)
        assert own.get().preparation is None
    finally:
        restored.stop()


class Halve(ConnectorV2):
    def __call__(self, *, episodes, batch, **_):
        for episode in episodes:
            episode.set_observations(at_indices=-1, new_data=episode.get_observations(-1) / 2)
        return batch


def with_a_filter_for_each_agent():
    config = stock_ppo(Simultaneous).multi_agent(
        policies={"default_policy", "bob"},
        policy_mapping_fn=lambda agent, *_, **__: "bob" if agent == "bob" else "default_policy",
    )
    return behind(config, lambda: MeanStdFilter(multi_agent=True))


@pytest.mark.parametrize(
    ("config", "moved", "cause"),
    [
        (lambda: behind(stock_ppo(), MeanStdFilter), True, "not in the module's folder"),
        (lambda: behind(stock_ppo(), Halve), False, "the connector Halve"),
        (with_a_filter_for_each_agent, False, "treat the agents"),
    ],
    ids=["a folder by itself", "the user's connector", "a filter for each agent"],
)
def test_it_is_refused_if_it_cannot_do_its_connectors_work(config, moved, cause, tmp_path):
    with built(add_masking(config())) as algorithm:
        algorithm.env_runner.sample(num_timesteps=8)
        algorithm.save_to_path(tmp_path)
    path = shutil.move(tmp_path / MODULE, tmp_path / "moved") if moved else tmp_path / MODULE
    with pytest.raises(UserError, match=f"{cause}.*connectors=False"):
        RLModule.from_checkpoint(path)
    assert RLModule.from_checkpoint(path, connectors=False).preparation is None


def test_a_local_evaluation_gets_the_filter_of_a_driver_that_has_no_runner():
    config = behind(stock_ppo(inner=PRICES), MeanStdFilter)
    config.env_runners(num_env_runners=1, create_local_env_runner=False)
    config.evaluation(evaluation_interval=1, evaluation_duration=1)
    with built(add_masking(config)) as algorithm:
        algorithm.train(), algorithm.train()
        assert filter_statistics(algorithm.eval_env_runner).n > 64  # one episode has 8 at most
