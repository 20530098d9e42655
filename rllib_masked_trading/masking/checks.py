"""What makes a mask valid. Every mask passes through here on its way in from an env."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS


def check_mask(
    mask: Any, size: int | Sequence[int], *, live: bool | NDArray[np.bool_] = True
) -> NDArray[np.bool_]:
    """Return `mask [..., size]` as a boolean copy, or raise `MaskError`.

    `size` is the number of actions, or the size of each branch of a MultiDiscrete space, whose
    masks lie end to end. `live` says which rows will be acted on: only those must allow an
    action (in every branch). The copy is the caller's to keep, since envs reuse their arrays.
    """
    branches = tuple(size) if isinstance(size, Sequence) else (size,)
    legal = _as_booleans(mask, sum(branches))
    start = 0
    for branch, width in enumerate(branches):
        empty = ~legal[..., start : start + width].any(-1) & live
        if empty.any():
            where = f" in branch {branch}" if len(branches) > 1 else ""
            row = f" (row {np.flatnonzero(empty)[0]})" if empty.size > 1 else ""
            raise MaskError(
                f"The action mask is empty{where} on a live step{row}. "
                "Keep one action legal, such as a no-op, or end the episode."
            )
        start += width
    return legal


def check_observation(
    observation: Any,
    size: int | Sequence[int],
    *,
    live: bool | NDArray[np.bool_] = True,
    rows: int | None = None,
) -> NDArray[np.bool_]:
    """`check_mask` for a masked observation: one env's, or with `rows` a vector env's."""
    for key in (ACTION_MASK, OBSERVATIONS):
        if not isinstance(observation, Mapping) or key not in observation:
            raise MaskError(
                f'"{key}" is missing from an observation. Give a dict of "{OBSERVATIONS}" and '
                f'"{ACTION_MASK}" (the action mask) at reset and at every step.'
            )
    mask = check_mask(observation[ACTION_MASK], size, live=False)
    shape = mask.shape[-1:] if rows is None else (rows, mask.shape[-1])
    if mask.shape != shape:
        raise MaskError(f"The action mask has shape {mask.shape}, but must have shape {shape}.")
    return check_mask(mask, size, live=live) if np.any(live) else mask


def _as_booleans(mask: Any, length: int) -> NDArray[np.bool_]:
    if mask is None:
        raise MaskError("The action mask is missing. Give one at reset and at every step.")
    try:
        values = np.asarray(mask)
    except ValueError:
        raise MaskError(
            f"The action mask is ragged. Give one flat array of length {length}."
        ) from None
    if values.shape[-1:] != (length,):
        raise MaskError(
            f"The action mask has shape {values.shape}, but its length must be {length}: "
            "one entry for each action."
        )
    if values.dtype != np.bool_:
        wrong = (values != 0) & (values != 1)
        if wrong.any():
            raise MaskError(
                f"The action mask holds {values[wrong].tolist()[0]!r}, but its values must be "
                "0 and 1 (1 is legal). Keep it away from anything that scales observations."
            )
    return values.astype(np.bool_)
