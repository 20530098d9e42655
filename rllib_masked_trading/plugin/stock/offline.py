"""Recorded episodes for BC and MARWIL, which RLlib reads once every action is found legal."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import tree
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import MultiRLModuleSpec
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.offline.offline_prelearner import SCHEMA, OfflinePreLearner
from ray.rllib.utils.compression import unpack_if_needed

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.masking.checks import check_observation, require_legal
from rllib_masked_trading.masking.spaces import layout_of, require_recordable
from rllib_masked_trading.plugin.stock.support import require_masked_modules

Batch = dict[str, np.ndarray]


class MaskedOfflineData(OfflineData):
    """Reads all the data once before the first update, which an illegal action would ruin."""

    def __init__(self, config: AlgorithmConfig) -> None:
        require_masked_modules(config)  # the config may have changed since `add_masking`
        _require_our_classes(config)
        if config.input_read_sample_batches:
            raise MaskError(
                "The old API stack's sample batches hold the mask flattened into the features. "
                "Record the episodes again, with record_episodes or offline_data(output=...)."
            )
        if config.model_config.get("use_lstm") and not config.input_read_episodes:
            raise MaskError(
                "RLlib takes each row of this data for an episode, so the LSTM would learn no "
                "memory. Record whole episodes with offline_data(output=...), and set "
                "input_read_episodes."
            )
        super().__init__(config)

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        if not self.data_is_mapped:
            batches = self.data.iter_batches(batch_size=1024)
            check_steps(self.config, batches, *_spaces(self.module_spec))
        return super().sample(*args, **kwargs)


class MaskedPreLearner(OfflinePreLearner):
    """Gives each row its space's shapes and dtypes, where Parquet gives lists."""

    def __init__(self, *, module_spec: MultiRLModuleSpec, **kwargs: Any) -> None:
        super().__init__(module_spec=module_spec, **kwargs)
        self._spaces = _spaces(module_spec)

    def __call__(self, batch: Batch) -> Batch:
        names, (observations, actions) = SCHEMA | self.config.input_read_schema, self._spaces
        columns = {Columns.OBS: observations, Columns.NEXT_OBS: observations}
        typed = {
            names[column]: [_typed(space, value, cast=True) for value in batch[names[column]]]
            for column, space in (columns | {Columns.ACTIONS: actions}).items()
            if names[column] in batch
        }
        return super().__call__(batch | typed)


def check_recorded_data(config: AlgorithmConfig) -> None:
    """Make `config` read its data through the classes above."""
    if config.offline_data_class in (None, OfflineData):
        config.offline_data(offline_data_class=MaskedOfflineData)
    if config.prelearner_class in (None, OfflinePreLearner):
        config.offline_data(prelearner_class=MaskedPreLearner)
    _require_our_classes(config)


def check_steps(
    config: AlgorithmConfig, batches: Iterable[Batch], observed: gym.Space, actions: gym.Space
) -> None:
    """Raise `MaskError`, with its episode, at the first bad mask or illegal action."""
    require_recordable(observed, actions)
    layout, lengths = layout_of(observed, actions), Counter[str]()
    for batch in batches:
        for episode, observation, action in _steps(config, batch):
            try:
                legal = check_observation(_typed(observed, observation), layout)
                require_legal(_typed(actions, action), legal, layout)
            except MaskError as error:
                place = f"step {lengths[episode]} of recorded episode {episode!r}"
                place = place if episode else f"row {lengths[episode]} of the recorded data"
                raise MaskError(f"At {place}: {error}") from None
            lengths[episode] += 1


def _require_our_classes(config: AlgorithmConfig) -> None:
    ours = {"offline_data_class": MaskedOfflineData, "prelearner_class": MaskedPreLearner}
    for setting, needed in ours.items():
        if not issubclass(getattr(config, setting) or object, needed):
            raise MaskError(
                f"The config's {setting} would not check recorded actions against their masks. "
                f"Derive it from {__name__}.{needed.__name__}, or leave it unset."
            )


def _spaces(specs: MultiRLModuleSpec) -> tuple[gym.Space, gym.Space]:
    spec = specs.rl_module_specs[DEFAULT_MODULE_ID]
    return spec.observation_space, spec.action_space


def _steps(config: AlgorithmConfig, batch: Batch) -> Iterator[tuple[str, Any, Any]]:
    """Each step's episode (empty if the data names none), observation and action, from either of
    RLlib's layouts: a row for each episode, or one for each step."""
    names = SCHEMA | config.input_read_schema
    needed = [names[Columns.OBS], names[Columns.ACTIONS]]
    for column in ["item"] if config.input_read_episodes else needed:
        if column not in batch:
            raise UserError(
                f"The recorded data has no column {column!r}, only {[*batch]}. Set "
                "offline_data(input_read_episodes=True) if, and only if, each row is an episode."
            )
    if not config.input_read_episodes:
        observations, actions = (batch[name] for name in needed)
        episodes = batch.get(names[Columns.EPS_ID], [""] * len(actions))
        yield from zip(map(str, episodes), observations, actions, strict=True)
        return
    import msgpack
    import msgpack_numpy  # RLlib asks for it too, and only for this layout

    for packed in batch["item"]:
        state = msgpack.unpackb(packed, object_hook=msgpack_numpy.decode)
        episode = SingleAgentEpisode.from_state(state)
        for t in range(len(episode)):
            yield episode.id_, episode.get_observations(t), episode.get_actions(t)


def _typed(space: gym.Space, value: Any, *, cast: bool = False) -> Any:
    """A recorded value as arrays of its space's shapes. Only a checked one may be `cast`."""
    value = unpack_if_needed(value)
    if isinstance(space, gym.spaces.Dict):
        if not isinstance(value, dict):
            return value
        return {key: _typed(space[key], value[key], cast=cast) for key in space if key in value}
    array = np.asarray(value)
    if array.dtype == object:  # rows of rows
        array = np.array(tree.flatten(array.tolist()))
    if array.size != np.prod(space.shape or ()):
        raise MaskError(f"A recorded array has shape {array.shape}, and its space is {space}.")
    return array.reshape(space.shape).astype(space.dtype if cast else array.dtype)[()]
