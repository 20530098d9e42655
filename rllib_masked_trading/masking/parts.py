"""Which choices an action space holds, and which arrays of a mask rule them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rllib_masked_trading.errors import MaskError

Path = tuple[Any, ...]  # keys and indices, into a nested value


class Choices(NamedTuple):
    """`repeats` independent choices. With several `sizes`, each is a chain of dependent ones."""

    sizes: tuple[int, ...]
    repeats: int = 1

    @property
    def cells(self) -> int:
        """The combinations of one chain, each of which has a flag."""
        return math.prod(self.sizes)

    @property
    def tables(self) -> list[int]:
        """The logits of each link of a chain: a row of them for each way to get there."""
        return list(itertools.accumulate(self.sizes, lambda ways, size: ways * size))


class Continuous(NamedTuple):
    """A Box: a mean for each number, then the log of its deviation."""

    size: int


class Slot(NamedTuple):
    """One array of a mask as the env gives it."""

    path: Path
    shape: tuple[int, ...]
    branches: tuple[int, ...] = ()  # if it holds their masks end to end
    may_set: bool = False  # it says which bits may be 1, and 0 is always legal


def flat_mask_space(action_space: spaces.Space) -> spaces.Box:
    """The masks of all branches end to end, each by itself."""
    parts = _independent(action_space)
    size = sum(part.repeats * part.cells for part in parts if isinstance(part, Choices))
    return spaces.Box(0, 1, (size,), np.int8)


def mask_space_of(mask: Any, action_space: spaces.Space) -> spaces.Space:
    """The space of masks like this one, for an env that declares none.

    A mask that fits no form gets the flat one, against which its check will name the fault.
    """
    children = {key: part for key, part in children_of(action_space).items() if has_choices(part)}
    if isinstance(action_space, spaces.Dict) and isinstance(mask, Mapping):
        return spaces.Dict([(k, mask_space_of(mask.get(k), part)) for k, part in children.items()])
    flat = flat_mask_space(action_space)
    if isinstance(mask, tuple | list):
        given = [part for part in mask if part is not None]
        if isinstance(action_space, spaces.Tuple) and len(given) == len(children):
            each = list(map(mask_space_of, given, children.values()))
            if all(shape_of(a) == b.shape or not b.shape for a, b in zip(given, each, strict=True)):
                return spaces.Tuple(each)
        if [shape_of(part) for part in given] == [(size,) for size in _branches(action_space)]:
            return flat
    if (shape := shape_of(mask)) in _forms(action_space):
        return spaces.Box(0, 1, shape, np.int8)
    return flat


def shape_of(value: Any) -> tuple[int, ...]:
    try:
        return np.shape(value)
    except ValueError:  # ragged
        return ()


def children_of(space: spaces.Space) -> dict[Any, spaces.Space]:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def leaves_of(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in children_of(space).items():
            yield from leaves_of(part, (*path, key))
        return
    if not (
        isinstance(space, spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete)
        or (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating))
    ):
        raise MaskError(
            f"The action space {space} cannot be masked. Use Discrete, MultiDiscrete or "
            "MultiBinary, alone or beside a Box of floats in a Tuple or Dict."
        )
    if np.any(getattr(space, "start", 0) != 0):
        raise MaskError(
            f"The actions of {space} must start at 0, because entry i of the mask stands "
            "for action i. Shift them with gymnasium.wrappers.TransformAction."
        )
    yield path, space


def has_choices(space: spaces.Space) -> bool:
    return any(not isinstance(leaf, spaces.Box) for _, leaf in leaves_of(space))


def _independent(space: spaces.Space) -> list[Choices | Continuous]:
    parts: list[Choices | Continuous] = []
    for _, leaf in leaves_of(space):
        if isinstance(leaf, spaces.Box):
            parts.append(Continuous(math.prod(leaf.shape)))
        elif isinstance(leaf, spaces.MultiBinary):
            parts.append(Choices((2,), math.prod(leaf.shape)))
        elif len(leaf.shape) > 1:  # a grid has many branches, so like ones are computed together
            runs = itertools.groupby(leaf.nvec.ravel().tolist())
            parts += [Choices((size,), len(list(run))) for size, run in runs]
        else:
            sizes = [leaf.n] if isinstance(leaf, spaces.Discrete) else np.ravel(leaf.nvec)
            parts += [Choices((int(size),)) for size in sizes]
    return parts


def _branches(space: spaces.Space) -> tuple[int, ...]:
    choices = (part for part in _independent(space) if isinstance(part, Choices))
    return tuple(size for part in choices for size in part.sizes * part.repeats)


def _forms(space: spaces.Space) -> dict[tuple[int, ...], str]:
    """The shapes that one array may have to mask all of `space`, and what each then holds."""
    branches = _branches(space)
    discrete = [leaf for _, leaf in leaves_of(space) if not isinstance(leaf, spaces.Box)]
    forms: dict[tuple[int, ...], str] = {(sum(branches),): "branches"}
    if not any(isinstance(leaf, spaces.MultiBinary) for leaf in discrete):
        rows = _rows(discrete[0]) if len(discrete) == 1 else {}
        is_grid = any(len(leaf.shape) > 1 for leaf in discrete)
        return rows | ({} if is_grid else {branches: "combinations"}) | forms
    if len(discrete) == 1:
        return forms | {(*discrete[0].shape, 2): "bits", discrete[0].shape: "may_set"}
    return forms


def _rows(space: Any) -> dict[tuple[int, ...], str]:
    """The flat mask of a MultiDiscrete, folded into a row for each branch or each cell."""
    sizes = getattr(space, "nvec", np.zeros(1))
    widths = [sizes, sizes.sum(-1)][: sizes.ndim] if sizes.size > 1 else []
    return {(*each.shape, int(each.max())): "rows" for each in widths if not np.ptp(each)}


def match(
    space: spaces.Space, mask: spaces.Space, path: Path
) -> tuple[list[Choices | Continuous], list[Slot]]:
    if isinstance(mask, spaces.Dict | spaces.Tuple):
        return _match_each(space, mask, path)
    forms, parts, branches = _forms(space), _independent(space), _branches(space)
    if mask.shape not in forms:
        meanings = {
            "combinations": "which combinations are legal",
            "rows": "the same, in rows",
            "bits": "whether 0 and whether 1 is legal for each bit",
            "may_set": "which bits may be 1",
        }
        others = [f" Shape {s} says {meanings[f]}." for s, f in forms.items() if f in meanings]
        raise MaskError(
            f"The action mask's space{where(path)} is {mask}, but its length must be "
            f"{sum(branches)}: one entry for each action of {space}, in one flat Box or "
            f"MultiBinary.{''.join(others)}"
        )
    form = forms[mask.shape]
    if form == "combinations":
        parts = [Choices(branches), *(part for part in parts if isinstance(part, Continuous))]
    return parts, [Slot(path, mask.shape, branches * (form == "branches"), form == "may_set")]


def _match_each(
    space: spaces.Space, mask: spaces.Dict | spaces.Tuple, path: Path
) -> tuple[list[Choices | Continuous], list[Slot]]:
    if isinstance(space, spaces.MultiDiscrete):
        space = spaces.Tuple(spaces.Discrete(size) for size in space.nvec.flat)
    children, by_name = children_of(space), isinstance(space, spaces.Dict)
    discrete = [key for key, part in children.items() if has_choices(part)]
    keys = {key: key if by_name else place for place, key in enumerate(discrete)}
    if by_name != isinstance(mask, spaces.Dict) or {*keys.values()} != {*children_of(mask)}:
        wanted = f"a Dict of {discrete}" if by_name else f"a Tuple of {len(discrete)}"
        raise MaskError(
            f"The action mask's space{where(path)} is {mask}, which does not fit {space}. Give "
            + (f"{wanted}: a mask for each discrete part, and none for a Box, or " * bool(discrete))
            + "one flat array."
        )
    parts: list[Choices | Continuous] = []
    slots: list[Slot] = []
    for key, child in children.items():
        if key in keys:
            found = match(child, children_of(mask)[keys[key]], (*path, keys[key]))
            parts, slots = parts + found[0], slots + found[1]
        else:
            parts += _independent(child)
    return parts, slots


def where(path: Path) -> str:
    return " at " + "".join(f"[{key!r}]" for key in path) if path else ""
