"""The masked observation space: `Dict({"observations": ..., "action_mask": ...})`."""

import numpy as np
from gymnasium import spaces

from rllib_masked_trading.errors import MaskError

OBSERVATIONS = "observations"
ACTION_MASK = "action_mask"


def branch_sizes(action_space: spaces.Space) -> tuple[int, ...]:
    """The number of actions in each branch; a Discrete space has one branch."""
    if isinstance(action_space, spaces.Discrete):
        sizes = (int(action_space.n),)
    elif isinstance(action_space, spaces.MultiDiscrete) and action_space.nvec.ndim == 1:
        sizes = tuple(action_space.nvec.tolist())
    else:
        kind = "continuous " if isinstance(action_space, spaces.Box) else ""
        raise MaskError(
            f"The {kind}action space {action_space} cannot be masked. "
            "Use Discrete, or a one-dimensional MultiDiscrete."
        )
    if np.any(action_space.start != 0):
        raise MaskError(
            f"The actions of {action_space} must start at 0, because entry i of the mask stands "
            "for action i. Shift them with gymnasium.wrappers.TransformAction."
        )
    return sizes


def masked_space(inner: spaces.Space, action_space: spaces.Space) -> spaces.Dict:
    """The observation space that puts a mask for `action_space` beside `inner`."""
    mask = spaces.Box(0, 1, (sum(branch_sizes(action_space)),), np.int8)
    return spaces.Dict({OBSERVATIONS: inner, ACTION_MASK: mask})


def split_space(
    observation_space: spaces.Space, action_space: spaces.Space
) -> tuple[spaces.Space, int]:
    """Return the space of what the network sees and the mask's length, or raise `MaskError`."""
    length = sum(branch_sizes(action_space))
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
    mask = parts[ACTION_MASK]
    if mask.shape != (length,):
        raise MaskError(
            f"The action mask's space is {mask}, but its length must be {length}: "
            f"one entry for each action of {action_space}, in one flat Box or MultiBinary."
        )
    return parts[OBSERVATIONS], length
