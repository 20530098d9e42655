"""`gymnasium.spaces.flatten` for batches of tensors."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import one_hot

from rllib_masked_trading.errors import UserError


class FlatSpace(spaces.Box):
    """The rows into which the values of `original` are flattened."""

    def __init__(self, original: spaces.Space, size: int) -> None:
        super().__init__(-torch.inf, torch.inf, (size,))
        self.original = original


class Structured(torch.nn.Module):
    """Gives `module` its rows in the structure of their space."""

    def __init__(self, module: torch.nn.Module, space: spaces.Space) -> None:
        super().__init__()
        self.module, self._space = module, space

    def forward(self, rows: Tensor) -> Tensor:
        return self.module(unflatten(self._space, rows))


def flat_space(space: spaces.Space) -> FlatSpace:
    """The space of `flatten`'s rows. Raises `UserError` if they would have no fixed size."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        size = sum(flat_space(part).shape[0] for part in parts)
    elif isinstance(
        space, spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete
    ):
        size = spaces.flatdim(space)
    else:
        raise UserError(
            f"A network cannot read the observation space {space}. Use Box, Discrete, "
            "MultiDiscrete or MultiBinary, nested in Dict or Tuple if you wish."
        )
    return FlatSpace(space, size)


def box_space(space: spaces.Space) -> spaces.Box:
    """What a network is shown: a Box keeps its shape and bounds, and all else is flattened."""
    if isinstance(space, spaces.Box) and space.shape:
        with np.errstate(over="ignore"):
            return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return flat_space(space)


def flatten(space: spaces.Space, values: Any) -> Tensor:
    """Turn `values`, with any leading dimensions, into float32 rows; discrete parts are one-hot."""
    if isinstance(space, spaces.Dict):
        return torch.cat([flatten(part, values[key]) for key, part in space.items()], -1)
    if isinstance(space, spaces.Tuple):
        return torch.cat([flatten(*pair) for pair in zip(space, values, strict=True)], -1)
    if isinstance(space, spaces.Discrete):
        return _one_hot(values, int(space.start), int(space.n))
    assert space.shape is not None
    rows = values.reshape(*values.shape[: values.ndim - len(space.shape)], -1)
    if isinstance(space, spaces.MultiDiscrete):
        columns = zip(rows.unbind(-1), space.start.flat, space.nvec.flat, strict=True)
        return torch.cat([_one_hot(column, int(start), int(n)) for column, start, n in columns], -1)
    return rows.float()


def unflatten(space: spaces.Space, rows: Tensor) -> Any:
    """The inverse of `flatten`, for `rows [B, D]`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = list(space.values() if isinstance(space, spaces.Dict) else space)
        columns = rows.split([int(spaces.flatdim(part)) for part in parts], 1)
        values = tuple(unflatten(*pair) for pair in zip(parts, columns, strict=True))
        return dict(zip(space, values, strict=True)) if isinstance(space, spaces.Dict) else values
    if isinstance(space, spaces.Discrete):
        return rows.argmax(1) + int(space.start)
    assert space.shape is not None
    if isinstance(space, spaces.MultiDiscrete):
        each = [column.argmax(1) for column in rows.split(space.nvec.flatten().tolist(), 1)]
        rows = torch.stack(each, 1) + torch.tensor(space.start.flatten(), device=rows.device)
    dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
    return rows.reshape(rows.shape[0], *space.shape).to(
        rows.dtype if dtype.is_floating_point else dtype
    )


def _one_hot(values: Tensor, start: int, size: int) -> Tensor:
    # Sequences are padded with 0, which can lie outside a space that starts elsewhere.
    index = values.long() - start
    return one_hot(torch.where(values == 0, index.clamp(0, size - 1), index), size).float()
