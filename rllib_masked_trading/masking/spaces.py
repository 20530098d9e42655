"""The masked observation space: `Dict({"observations": ..., "action_mask": ...})`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.parts import children_of

OBSERVATIONS = "observations"
ACTION_MASK = "action_mask"


def holds_mask(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and ACTION_MASK in space.spaces


def is_masked(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and space.keys() == {OBSERVATIONS, ACTION_MASK}


def without_mask(parts: Mapping[str, Any]) -> Any:
    """What the network sees, of a dict that holds a mask: the one other entry, or all of them."""
    others = {key: part for key, part in parts.items() if key != ACTION_MASK}
    return others.popitem()[1] if len(others) == 1 else others


def with_our_keys(space: Any) -> spaces.Dict:
    """The masked space for a Dict that holds a mask beside keys of any names."""
    inner = without_mask(space.spaces)
    if isinstance(inner, dict) and not inner:
        raise MaskError(
            f'The observation holds only an "{ACTION_MASK}", so a network sees nothing.'
        )
    inner = spaces.Dict(list(inner.items())) if isinstance(inner, dict) else inner
    return spaces.Dict({OBSERVATIONS: inner, ACTION_MASK: space[ACTION_MASK]})


def flat_rows(space: Any, values: Any, leading: tuple[int, ...]) -> np.ndarray:
    """`gymnasium.spaces.flatten` for a whole batch, whose arrays have `leading` dimensions."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return np.asarray(values).reshape(*leading, -1)
    if parts := children_of(space).items():
        return np.concatenate([flat_rows(part, values[key], leading) for key, part in parts], -1)
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    index = np.reshape(values, (*leading, len(sizes))).astype(np.int64) - np.ravel(space.start)
    if ((index < 0) | (index >= sizes)).any():
        raise UserError(f"the env gave an observation outside {space}: {values!r:.200}")
    one_hot = np.zeros((*leading, sizes.sum()), np.float32)
    np.put_along_axis(one_hot, sizes.cumsum() - sizes + index, 1, -1)
    return one_hot


def masked_space(
    inner: spaces.Space, action_space: spaces.Space, mask_space: spaces.Space | None = None
) -> spaces.Dict:
    """The observation space that puts a mask beside `inner`: a flat one, unless told."""
    mask = ActionLayout(action_space, mask_space).mask_space
    return spaces.Dict({OBSERVATIONS: inner, ACTION_MASK: mask})


def layout_of(observation_space: spaces.Space, action_space: spaces.Space) -> ActionLayout:
    """Raises `MaskError` unless the observation holds a mask for these actions."""
    ActionLayout(action_space)  # an action space that no mask can serve is the first fault
    parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
    if ACTION_MASK not in parts:
        raise MaskError(
            f'The action mask is missing: the observation space must be a Dict of "{OBSERVATIONS}" '
            f'and "{ACTION_MASK}", not {observation_space}. If the env gives its mask in info or '
            "through action_masks(), wrap it in rllib_masked_trading.MaskedEnv."
        )
    keys = sorted(parts)
    if keys != [ACTION_MASK, OBSERVATIONS]:
        raise MaskError(
            f'A masked observation has the keys "{OBSERVATIONS}" and "{ACTION_MASK}", not {keys}. '
            f'Put all that the network should see under "{OBSERVATIONS}", which may be nested.'
        )
    return ActionLayout(action_space, parts[ACTION_MASK])


def require_recordable(*given: spaces.Space) -> None:
    for space in given:
        if isinstance(space, spaces.Tuple):
            raise MaskError(f"RLlib's offline batches cannot hold {space}. Make the Tuple a Dict.")
        require_recordable(*children_of(space).values())
