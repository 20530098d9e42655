"""The masked observation space: `Dict({"observations": ..., "action_mask": ...})`."""

from gymnasium import spaces

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.parts import children_of

OBSERVATIONS = "observations"
ACTION_MASK = "action_mask"


def masked_space(
    inner: spaces.Space, action_space: spaces.Space, mask_space: spaces.Space | None = None
) -> spaces.Dict:
    """The observation space that puts a mask beside `inner`: a flat one, unless told."""
    mask = ActionLayout(action_space, mask_space).mask_space
    return spaces.Dict({OBSERVATIONS: inner, ACTION_MASK: mask})


def split_space(
    observation_space: spaces.Space, action_space: spaces.Space
) -> tuple[spaces.Space, int]:
    """Return the space of what the network sees and the flat mask's length."""
    length = layout_of(observation_space, action_space).mask_size
    return observation_space[OBSERVATIONS], length  # type: ignore[index]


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
