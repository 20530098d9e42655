"""What makes a mask valid. Every mask passes through here on its way in from an env."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.parts import Path, Slot, children_of, shape_of, where
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS

# The number of actions, the size of each branch of a MultiDiscrete space, or any layout.
Actions = int | Sequence[int] | ActionLayout
Live = bool | NDArray[np.bool_]


def check_mask(
    mask: Any, size: Actions, *, live: Live = True, leading: tuple[int, ...] | None = None
) -> NDArray[np.bool_]:
    """Return a mask, as the env gives it, as a flat boolean copy. Or raise `MaskError`.

    It may have any leading dimensions, unless told which. `live` says which rows will be acted on:
    only those go through `make_playable`. The copy is the caller's to keep, since envs reuse their
    arrays.
    """
    layout = size if isinstance(size, ActionLayout) else _layout(*np.atleast_1d(size).tolist())
    if layout.is_flat and type(mask) is np.ndarray and mask.dtype.kind in "biuf":
        # The usual case, which every step of every env pays for. Faults are named below.
        legal = mask.astype(np.bool_)
        sound = mask.shape == (*(leading or ()), layout.mask_size) and (legal == mask).all()
        if sound and (live is False or legal.any(-1).all()):
            return legal
    given = _arrays(mask, layout.mask_space, ())
    arrays = [_as_booleans(given[slot.path], slot) for slot in layout.slots]
    for slot, array in zip(layout.slots, arrays, strict=True):
        leading = array.shape[: array.ndim - len(slot.shape)] if leading is None else leading
        if array.shape != (shape := (*leading, *slot.shape)):
            raise MaskError(
                f"The action mask{where(slot.path)} has shape {array.shape}, but must have shape "
                f"{shape}."
            )
    legal = layout.joined(arrays)
    if live is not False:
        make_playable(legal, layout, live)
    return legal


def make_playable(legal: NDArray[np.bool_], layout: ActionLayout, live: Live = True) -> None:
    """Raise `MaskError` unless each live row of a flat mask allows an action.

    A branch that allows none, such as a unit that cannot move, is given 0 in place. A forced choice
    adds nothing to a loss or an entropy.
    """
    empty = ~legal.any(-1) & live
    if empty.any():
        row = f" (row {empty.argmax()})" * (empty.size > 1)
        raise MaskError(
            f"The action mask is empty on a live step{row}. "
            "Keep one action legal, such as a no-op, or end the episode."
        )
    for _, flags in layout.flags(legal):  # which are views of `legal`
        flags[..., 0] |= ~flags.any(-1) & np.asarray(live)[..., None]


def require_legal(action: Any, legal: NDArray[np.bool_], layout: ActionLayout) -> None:
    """Raise `MaskError` unless one flat mask allows one action."""
    if layout.is_flat and isinstance(action, int | np.integer):  # at a twentieth of the cost
        allowed = 0 <= action < len(legal) and legal[action]
    else:
        try:
            allowed = layout.allows(legal, action)
        except (LookupError, TypeError, ValueError):
            raise MaskError(f"{action!r} is not an action of {layout.action_space}.") from None
    if not allowed:
        raise MaskError(
            f"The action {action} is illegal under its mask {layout.nested_mask(legal)}."
        )


def check_observation(
    observation: Any, size: Actions, *, live: Live = True, rows: int | None = None
) -> NDArray[np.bool_]:
    """`check_mask` for a masked observation: one env's, or with `rows` a vector env's."""
    for key in (ACTION_MASK, OBSERVATIONS):
        if not isinstance(observation, Mapping) or key not in observation:
            raise MaskError(
                f'"{key}" is missing from an observation. Give a dict of "{OBSERVATIONS}" and '
                f'"{ACTION_MASK}" (the action mask) at reset and at every step.'
            )
    leading = () if rows is None else (rows,)
    return check_mask(observation[ACTION_MASK], size, live=live, leading=leading)


@lru_cache(64)
def _layout(*branches: int) -> ActionLayout:
    return ActionLayout(spaces.MultiDiscrete(list(branches)))


def _arrays(mask: Any, space: spaces.Space, path: Path) -> dict[Path, Any]:
    """The arrays of a nested mask. One too many would be a mask that is not honoured."""
    if mask is None:
        raise MaskError(
            f"The action mask{where(path)} is missing. Give one at reset and at every step."
        )
    if not (wanted := children_of(space)):
        return {path: mask}
    if isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list | np.ndarray):
        mask = dict(enumerate(part for part in mask if part is not None))
    keys = {k for k, part in mask.items() if part is not None} if isinstance(mask, Mapping) else ()
    if keys != wanted.keys():
        form = (
            f"a dict of {[*wanted]}" if isinstance(space, spaces.Dict) else f"{len(wanted)} masks"
        )
        raise MaskError(
            f"The action mask{where(path)} must be {form}: a mask for each discrete part."
        )
    found = (_arrays(mask[key], part, (*path, key)) for key, part in wanted.items())
    return {at: array for arrays in found for at, array in arrays.items()}


def _as_booleans(mask: Any, slot: Slot) -> NDArray[np.bool_]:
    name = f"The action mask{where(slot.path)}"
    listed = isinstance(mask, tuple | list) and len(mask) == len(slot.branches) > 1
    if listed and shape_of(mask[0])[-1:] not in ((), slot.shape):  # a mask for each branch
        each = zip(mask, slot.branches, strict=True)
        return np.concatenate([_as_booleans(m, Slot(slot.path, (n,))) for m, n in each], -1)
    try:
        values = np.asarray(mask)
    except ValueError:
        raise MaskError(f"{name} is ragged. Give one array of shape {slot.shape}.") from None
    if values.shape[-len(slot.shape) :] != slot.shape:
        wanted = f"length must be {slot.shape[0]}" if len(slot.shape) == 1 else None
        raise MaskError(
            f"{name} has shape {values.shape}, but its {wanted or f'shape must be {slot.shape}'}: "
            "one entry for each action."
        )
    if values.dtype != np.bool_:
        wrong = (values != 0) & (values != 1)
        if wrong.any():
            raise MaskError(
                f"{name} holds {values[wrong].tolist()[0]!r:.60}, but its values must be "
                "0 and 1 (1 is legal). Keep it away from anything that scales observations."
            )
    return values.astype(np.bool_)
