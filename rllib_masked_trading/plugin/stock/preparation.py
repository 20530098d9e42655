"""An algorithm's connectors, as the steps that a saved policy takes in their place."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tree
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.utils.filter import RunningStat
from ray.rllib.utils.numpy import SMALL_NUMBER

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.parts import children_of
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.policy.saved.spaces import InputStep
from rllib_masked_trading.policy.saved.store import Tensors, checksum

# RLlib adds these by itself, and they only move data.
PLUMBING = (
    env_to_module.AddObservationsFromEpisodesToBatch,
    env_to_module.AddStatesFromEpisodesToBatch,
    env_to_module.AddTimeDimToBatchAndZeroPad,
    env_to_module.AgentToModuleMapping,
    env_to_module.BatchIndividualItems,
    env_to_module.NumpyToTensor,
    module_to_env.GetActions,
    module_to_env.ListifyDataForVectorEnv,
    module_to_env.ModuleToAgentUnmapping,
    module_to_env.NormalizeAndClipActions,
    module_to_env.RemoveSingleTsTimeRankFromBatch,
    module_to_env.TensorToNumpy,
    module_to_env.UnBatchToIndividualItems,
)


class Preparation(NamedTuple):
    """From an env's observation, without its mask, to a module's."""

    space: spaces.Space
    steps: tuple[InputStep, ...]
    tensors: Tensors


def preparation_of(
    algorithm: Algorithm, module_id: str, agent_id: Hashable | None, inner: spaces.Space
) -> Preparation:
    """`inner` is the space that the module's networks see."""
    inward, outward = ray_private.connector_pipelines(algorithm)
    for connector in _chosen(outward):
        raise _refusal(connector, "it changes actions")
    connectors = list(_chosen(inward))
    if not connectors:
        return Preparation(inner, (), {})
    given = inward.input_observation_space
    if not algorithm.config.is_multi_agent:
        return _prepared(connectors, given[OBSERVATIONS], None)
    if agent_id is not None and agent_id not in given.spaces:
        raise UserError(f"there is no agent {agent_id!r}; the env has {[*given]}")
    agents = _agents_of(algorithm, module_id, given) if agent_id is None else [agent_id]
    return _alike_for(agents, connectors, given)


def preparation_for_any_agent(
    inward: ConnectorPipelineV2, inner: spaces.Space
) -> Preparation | None:
    """None if the module needs none, or could not take an unprepared observation by mistake."""
    connectors, given = list(_chosen(inward)), inward.input_observation_space
    if not connectors:
        return None
    agents = {None: given} if ACTION_MASK in given.spaces else given.spaces
    has_filter = any(isinstance(each, env_to_module.MeanStdFilter) for each in connectors)
    if not has_filter and all(own[OBSERVATIONS].shape != inner.shape for own in agents.values()):
        return None
    preparation = _alike_for([*agents], connectors, agents)
    return preparation if preparation.steps else None


def _alike_for(agents: list[Any], connectors: list[Any], given: Any) -> Preparation:
    first, *others = (_prepared(connectors, given[agent][OBSERVATIONS], agent) for agent in agents)
    if any((*own[:2], checksum(own[2])) != (*first[:2], checksum(first[2])) for own in others):
        raise UserError(
            f"the connectors treat the agents {agents} differently, and a policy holds one "
            "treatment; say whose with save_policy's agent_id="
        )
    return first


def _chosen(pipeline: ConnectorPipelineV2 | None) -> Iterator[Any]:
    """The connectors that the user added."""
    for connector in pipeline.connectors if pipeline else ():
        if isinstance(connector, ConnectorPipelineV2):
            yield from _chosen(connector)
        elif type(connector) not in PLUMBING:
            yield connector


def _agents_of(algorithm: Algorithm, module_id: str, given: spaces.Dict) -> list[Hashable]:
    try:
        mapped = [a for a in given if algorithm.config.policy_mapping_fn(a, None) == module_id]
    except (AttributeError, TypeError):  # the mapping reads the episode
        mapped = []
    return mapped or list(given)


def _prepared(connectors: list[Any], space: spaces.Space, agent: Hashable | None) -> Preparation:
    steps: list[InputStep] = []
    tensors: Tensors = {}
    before: Any = space
    for connector in connectors:
        after = connector.observation_space if agent is None else connector.observation_space[agent]
        if type(connector) is env_to_module.MeanStdFilter:
            step, arrays = _standardising(connector, before, agent)
        elif type(connector) is not FlattenObservations:
            raise _refusal(connector, "only MeanStdFilter and FlattenObservations can")
        elif after is before or after == before:  # flat already, or not this agent's
            continue
        else:
            order = _sorted_order(before, connector)
            if after.shape != order.shape:
                raise _refusal(connector, "it removes keys")
            step, arrays = InputStep(kind="reorder"), {"order": order}
        tensors |= {f"input.{len(steps)}.{name}": array for name, array in arrays.items()}
        steps.append(step)
        before = after
    return Preparation(space, tuple(steps), tensors)


def _standardising(
    connector: env_to_module.MeanStdFilter, space: spaces.Space, agent: Hashable | None
) -> tuple[InputStep, Tensors]:
    if not isinstance(space, spaces.Box):
        raise _refusal(connector, f"it is given {space} and no Box")
    (moments,) = map(RunningStat.from_state, connector.get_state()[agent]["running_stats"])
    mean = moments.mean if connector.de_mean_to_zero else np.zeros(space.shape)
    deviation = moments.std + SMALL_NUMBER if connector.de_std_to_one else np.ones(space.shape)
    step = InputStep(
        kind="standardise", clip=connector.clip_by_value or None, dtype=space.low.dtype.name
    )
    return step, {"mean": np.ravel(mean).copy(), "deviation": np.ravel(deviation).astype(float)}


def _sorted_order(space: spaces.Space, connector: Any) -> np.ndarray:
    """Where RLlib's flat values lie among Gymnasium's. RLlib sorts a Dict's keys."""
    taken = 0

    def places(part: spaces.Space) -> Any:
        nonlocal taken
        if isinstance(part, spaces.Dict | spaces.Tuple):
            return {key: places(child) for key, child in children_of(part).items()}
        if np.any(getattr(part, "start", 0)):
            raise _refusal(connector, f"it misreads {part}, which does not start at 0")
        taken += spaces.flatdim(part)
        return np.arange(taken - spaces.flatdim(part), taken)

    return np.concatenate(tree.flatten(places(space)))


def _refusal(connector: object, reason: str) -> UserError:
    return UserError(
        f"the connector {type(connector).__name__} cannot be saved in a policy: {reason}. Do its "
        "work in an env wrapper, or keep RLlib's own checkpoint"
    )
