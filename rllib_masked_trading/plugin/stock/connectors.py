"""Runs the user's env-to-module connectors without letting them touch the mask."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.common.frame_stacking import FrameStacking
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module import MultiRLModule
from ray.rllib.utils import force_list

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.stock.filters import FilterMerger
from rllib_masked_trading.plugin.stock.standalone import BEHIND_CONNECTORS, PREPARED

SEEN = "seen"  # in the pipeline's state: what each filter has seen on this runner
# Where the driver has no runner, RLlib builds its pipeline just after the evaluation's runner.
_awaiting_drivers_pipeline: list[list["InnerPipeline"]] = []


class InnerPipeline(ConnectorPipelineV2):
    """Connectors that see only the "observations" part of each agent's newest observation."""

    def __call__(self, *, episodes: list[Any], **kwargs: Any) -> dict[str, Any]:
        stepped = list(self.single_agent_episode_iterator(episodes))
        newest = [episode.get_observations(-1) for episode in stepped]
        for episode, masked in zip(stepped, newest, strict=True):
            episode.set_observations(at_indices=-1, new_data=masked[OBSERVATIONS])
        kwargs.pop("data", None)  # an alias of `batch`, which a pipeline adds by itself
        kwargs["metrics_prefix_key"] = (*kwargs.get("metrics_prefix_key", ()), "inner_pipeline")
        batch = super().__call__(episodes=episodes, **kwargs)
        space: Any = self.observation_space
        for episode, masked in zip(stepped, newest, strict=True):
            changed = {**masked, OBSERVATIONS: episode.get_observations(-1)}
            episode.set_observations(at_indices=-1, new_data=changed)
            episode.observation_space = (
                space if episode.agent_id is None else space[episode.agent_id]
            )
        if _prepares_by_itself(kwargs.get("rl_module")):  # which it must not do a second time
            for episode in stepped:
                self.add_batch_item(batch, PREPARED, np.ones(1, bool), episode)
        return batch

    @property
    def observation_space(self) -> gym.Space | None:
        return ConnectorV2.observation_space.fget(self)  # a pipeline gives its last connector's

    def recompute_output_observation_space(
        self, input_observation_space: gym.spaces.Dict, input_action_space: gym.Space
    ) -> gym.Space:
        def chained(inner: gym.Space) -> Any:
            """Each connector gets the spaces of the one before. RLlib starts from the Dict."""
            actions = input_action_space
            for connector in self.connectors:
                connector.input_action_space, connector.input_observation_space = actions, inner
                inner, actions = connector.observation_space, connector.action_space
            return inner

        def beside_mask(inner: gym.Space, masked: Any) -> gym.Space:
            return gym.spaces.Dict({OBSERVATIONS: inner, ACTION_MASK: masked[ACTION_MASK]})

        given: Any = input_observation_space
        if ACTION_MASK in given.spaces:
            return beside_mask(chained(given[OBSERVATIONS]), given)
        inner = chained(gym.spaces.Dict({agent: given[agent][OBSERVATIONS] for agent in given}))
        return gym.spaces.Dict({agent: beside_mask(inner[agent], given[agent]) for agent in given})

    @property
    def action_space(self) -> gym.Space | None:
        return self.input_action_space

    def recompute_output_action_space(
        self, input_observation_space: gym.Space, input_action_space: gym.Space
    ) -> gym.Space:
        return input_action_space

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = super().get_state(*args, **kwargs)
        seen = {name: merger.report() for name, merger in self._mergers.items() if name in state}
        return state | {SEEN: seen} if seen else state

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        # RLlib pairs states with connectors by position, which is wrong after a stateless one.
        merged = {}
        for name, connector in self.get_checkpointable_components():
            if name in self._mergers:
                for state in states:
                    self._mergers[name].add(state[SEEN][name])
                merged[name] = connector.get_state()
            elif states and name in states[0]:
                merged[name] = connector.merge_states([state[name] for state in states])
        return merged

    @functools.cached_property
    def _mergers(self) -> dict[str, FilterMerger]:
        named = self.get_checkpointable_components()
        return {name: FilterMerger(each) for name, each in named if isinstance(each, MeanStdFilter)}


def _prepares_by_itself(module: Any) -> bool:
    modules = module.values() if isinstance(module, MultiRLModule) else [module]
    return any(getattr(each, "preparation", None) for each in modules)


def drivers_pipeline() -> list[InnerPipeline]:
    """A list that will hold it, for the Algorithm that is being built."""
    pipelines: list[InnerPipeline] = []
    _awaiting_drivers_pipeline.append(pipelines)
    return pipelines


@dataclasses.dataclass
class InnerConnectors:
    """An `env_to_module_connector` function that puts another's connectors in `InnerPipeline`."""

    make: Callable[..., ConnectorV2 | list[ConnectorV2]]

    def __call__(
        self,
        env: VectorEnv | None,
        spaces: dict[str, tuple[gym.Space, gym.Space]] | None,
        device: torch.device | None,
    ) -> list[InnerPipeline]:
        takes_env_alone = len(inspect.signature(self.make).parameters) == 1  # RLlib's older form
        connectors = force_list(
            self.make(env) if takes_env_alone else self.make(env, spaces, device)
        )
        if any(isinstance(connector, FrameStacking) for connector in connectors):
            raise MaskError(
                "RLlib's FrameStacking connector would stack or drop the action mask. Stack frames "
                "in the env: MaskedEnv(gymnasium.wrappers.FrameStackObservation(env, n))."
            )
        pipelines = [InnerPipeline(connectors=connectors)] if connectors else []
        if env is None and _awaiting_drivers_pipeline:
            _awaiting_drivers_pipeline.pop().extend(pipelines)
        return pipelines


def keep_mask_from_connectors(config: AlgorithmConfig) -> None:
    """Wrap the config's `env_to_module_connector`, if it has one that is not wrapped yet."""
    given = ray_private.given(config)
    make, model = given.env_to_module_connector, given.model_config
    if make is None:
        return
    if not isinstance(make, InnerConnectors):
        config.env_runners(env_to_module_connector=InnerConnectors(make))
    model = model if isinstance(model, dict) else dataclasses.asdict(model)
    config.rl_module(model_config=model | {BEHIND_CONNECTORS: True})
