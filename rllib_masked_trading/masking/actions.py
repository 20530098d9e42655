"""How an action space and its mask lie in flat arrays. Nothing here imports torch.

Whatever the spaces, inside the package a mask is one row of flags, a network's output is one row
of numbers, and an action is one row of columns: the discrete ones, then the continuous ones.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.parts import (
    Choices,
    Path,
    children_of,
    flat_mask_space,
    has_choices,
    leaves_of,
    match,
)

MAX_MASK_SIZE = 1 << 22  # a network has an output for each flag, and float32 columns stay exact


class ActionLayout:
    """Raises `MaskError` unless `mask_space` can mask `action_space`.

    Methods with an `xp` take NumPy's arrays or torch's tensors, with any leading dimensions.
    """

    def __init__(self, action_space: spaces.Space, mask_space: spaces.Space | None = None) -> None:
        self.leaves = list(leaves_of(action_space))
        if not has_choices(action_space):
            raise MaskError(
                f"The continuous action space {action_space} cannot be masked. Use Discrete, "
                "MultiDiscrete or MultiBinary, alone or beside a Box in a Tuple or Dict."
            )
        self.action_space = action_space
        self.mask_space = flat_mask_space(action_space) if mask_space is None else mask_space
        self.parts, self.slots = match(action_space, self.mask_space, ())
        self.choices = [part for part in self.parts if isinstance(part, Choices)]
        self.is_flat = isinstance(action_space, spaces.Discrete)
        self.mask_sizes = [part.repeats * part.cells for part in self.choices]
        self.mask_size = sum(self.mask_sizes)
        if self.mask_size > MAX_MASK_SIZE:
            raise MaskError(
                f"The action mask has {self.mask_size:,} entries; the limit is {MAX_MASK_SIZE:,}."
            )
        self.output_sizes = [
            part.repeats * sum(part.tables) if isinstance(part, Choices) else 2 * part.size
            for part in self.parts
        ]
        self.parameter_sizes = [
            part.repeats * part.cells if isinstance(part, Choices) else 2 * part.size
            for part in self.parts
        ]
        self.output_size = sum(self.output_sizes)  # of a network
        self.parameter_size = sum(self.parameter_sizes)  # of the masked distribution
        self._by_column = sorted(self.leaves, key=lambda leaf: isinstance(leaf[1], spaces.Box))
        self.columns = sum(math.prod(space.shape) for _, space in self.leaves)

    def flat_mask(self, mask: Any, xp: Any = np) -> Any:
        """`[..., mask_size]` from a mask as the env gives it, unchecked and in its own dtype."""
        return self.joined([entry(mask, slot.path) for slot in self.slots], xp)

    def joined(self, arrays: list[Any], xp: Any = np) -> Any:
        """The same, from an array for each slot."""
        rows = []
        for slot, array in zip(self.slots, arrays, strict=True):
            leading = array.shape[: array.ndim - len(slot.shape)]
            flags = xp.stack([xp.ones_like(array), array], -1) if slot.may_set else array
            rows.append(flags.reshape(*leading, math.prod(slot.shape) * (1 + slot.may_set)))
        return rows[0] if len(rows) == 1 else xp.concatenate(rows, -1)

    def nested_mask(self, flat: Any) -> Any:
        """The inverse of `flat_mask`. NumPy's arrays are copied, in the mask space's dtypes."""
        if self.is_flat and isinstance(flat, np.ndarray):
            return flat.astype(self.mask_space.dtype)
        arrays, start = {}, 0
        for slot in self.slots:
            stop = start + math.prod(slot.shape) * (1 + slot.may_set)
            flags = flat[..., start + 1 : stop : 2] if slot.may_set else flat[..., start:stop]
            array = flags.reshape(*flat.shape[:-1], *slot.shape)
            if isinstance(array, np.ndarray):
                array = array.astype(entry(self.mask_space, slot.path).dtype)
            arrays[slot.path], start = array, stop
        return _nested(self.mask_space, arrays)

    def to_columns(self, action: Any, xp: Any = np) -> Any:
        """`[..., columns]` from actions in the space's own structure."""
        rows = []
        for path, space in self._by_column:
            array = np.asarray(entry(action, path)) if xp is np else entry(action, path)
            rows.append(
                array.reshape(*array.shape[: array.ndim - len(space.shape)], math.prod(space.shape))
            )
        return xp.concatenate(rows, -1)

    def from_columns(self, columns: Any, *, rescale: bool = False, clip: bool = False) -> Any:
        """The inverse of `to_columns`. NumPy's arrays are copied, in the space's dtypes.

        `rescale` takes a bounded Box's numbers from [-1, 1] to its bounds, as RLlib's
        `normalize_actions` does. Either it or `clip` keeps every Box within its bounds. Both are
        for NumPy alone.
        """
        arrays, start = {}, 0
        for path, space in self._by_column:
            stop, is_box = start + math.prod(space.shape), isinstance(space, spaces.Box)
            array = columns[..., start:stop].reshape((*columns.shape[:-1], *space.shape))
            if isinstance(array, np.ndarray):
                if is_box and (rescale or clip):
                    array = _within_bounds(array, space, rescale)
                array = np.array(array, space.dtype)
                array = array if is_box else array[()]
            elif not is_box:
                array = array.long()
            arrays[path], start = array, stop
        return _nested(self.action_space, arrays)

    def flags(self, flat: NDArray[np.bool_]) -> Iterator[tuple[Choices, NDArray[np.bool_]]]:
        """Each discrete part with its `[..., repeats, cells]` of a flat mask."""
        leading, start = flat.shape[:-1], 0
        for part, size in zip(self.choices, self.mask_sizes, strict=True):
            yield part, flat[..., start : start + size].reshape(*leading, part.repeats, part.cells)
            start += size

    def random_action(
        self, flat: NDArray[np.bool_], rng: np.random.Generator, *, rescale: bool = True
    ) -> Any:
        """Uniform over what a flat mask `[..., mask_size]` allows, and within a Box's bounds."""
        leading, columns = flat.shape[:-1], []
        for part, legal in self.flags(flat):
            cell = np.where(legal, rng.random(legal.shape), -1.0).argmax(-1)
            columns.append(np.stack(np.unravel_index(cell, part.sizes), -1).reshape(*leading, -1))
        rest = self.columns - sum(column.shape[-1] for column in columns)
        columns.append(rng.uniform(-1, 1, (*leading, rest)))
        return self.from_columns(np.concatenate(columns, -1), rescale=rescale)

    def allows(self, flat: NDArray[np.bool_], action: Any) -> NDArray[np.bool_]:
        """`[...]`: whether each action is legal. One outside the space is not."""
        columns, allowed, start = self.to_columns(action), np.ones(flat.shape[:-1], np.bool_), 0
        for part, legal in self.flags(flat):
            stop = start + part.repeats * len(part.sizes)
            given = columns[..., start:stop].reshape(*legal.shape[:-1], -1)
            index = np.nan_to_num(given).clip(0, np.subtract(part.sizes, 1)).astype(np.int64)
            cell = np.ravel_multi_index(tuple(np.moveaxis(index, -1, 0)), part.sizes)
            flag = np.take_along_axis(legal, cell[..., None], -1)
            allowed, start = allowed & (flag & (index == given)).all((-2, -1)), stop
        return allowed


def entry(nested: Any, path: Path) -> Any:
    """What lies at `path`. In a tuple, None holds the place of a continuous part's mask."""
    for key in path:
        if isinstance(nested, tuple | list):
            nested = [part for part in nested if part is not None]
        nested = nested[key]
    return nested


def _nested(space: spaces.Space, arrays: dict[Path, Any], path: Path = ()) -> Any:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return arrays[path]
    parts = {key: _nested(part, arrays, (*path, key)) for key, part in children_of(space).items()}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def _within_bounds(values: np.ndarray, box: spaces.Box, rescale: bool) -> np.ndarray:
    if rescale and box.is_bounded():
        values = box.low + (values + 1.0) * (box.high - box.low) / 2.0
    return np.clip(values, box.low, box.high)
