"""What a `CompiledEnv` declares, checked and laid out in memory."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numba
import numpy as np
from gymnasium.spaces import Box, Discrete

from rllib_masked_trading.envs.compiled_env.draws import WORDS
from rllib_masked_trading.errors import UserError

# Without it Numba cannot lay out an array of booleans in a record. As bytes, `~` would be wrong.
numba.types.Boolean.bitwidth = 8

MAX_BYTES = 1 << 26  # of one env's state and observation
_PARAMETERS = {
    "start": ("state", "constants", "rng"),
    "advance": ("state", "constants", "action", "rng"),
    "observe": ("state", "constants", "observation", "mask"),
}


@dataclass(frozen=True)
class Definition:
    functions: tuple[Callable[..., Any], ...]  # start, advance and observe
    slot: np.dtype  # all that one env has
    constants: tuple
    max_steps: int  # 0 for no limit
    reported: tuple[str, ...]

    @classmethod
    def of(cls, env: Any) -> Self:
        try:
            state = _state(getattr(env, "state", None))
            return cls(
                tuple(_function(env, name) for name in _PARAMETERS),
                _slot(state, env),
                _constants(env.constants),
                _max_steps(env.max_steps),
                _reported(env.reported, state),
            )
        except UserError as error:
            raise UserError(f"{type(env).__name__}: {error}") from None


def _function(env: Any, name: str) -> Callable[..., Any]:
    function = getattr(env, name, None)
    function = getattr(function, "__func__", function)
    function = getattr(function, "py_func", function)
    wanted = _PARAMETERS[name]
    if inspect.isfunction(function):
        given = list(inspect.signature(function).parameters)
        if function.__code__.co_argcount == len(wanted) and given[0] not in ("self", "cls"):
            return function
    raise UserError(
        f"it needs `@staticmethod def {name}({', '.join(wanted)})`. Compiled code has no `self`: "
        "give it what it needs in self.constants"
    )


def _state(declared: Any) -> np.dtype:
    try:
        state = np.dtype(declared)
    except (TypeError, ValueError) as error:
        raise UserError(f"self.state is no NumPy dtype ({error})") from None
    if not state.names:
        raise UserError('self.state must name its fields, as np.dtype([("at", "i4")]) does')
    return _aligned(state, "self.state")


def _aligned(kind: np.dtype, name: str) -> np.dtype:
    """A GPU cannot read a number from just any address."""
    if kind.names:
        fields = [(each, _aligned(kind[each], f"{name}[{each!r}]")) for each in kind.names]
        return np.dtype(fields, align=True)
    if kind.subdtype and kind.base.names:
        raise UserError(f"{name} is an array of records; make an array of each of their fields")
    if kind.subdtype:
        return np.dtype((_aligned(kind.base, name), kind.shape))
    if kind.kind not in "biu" and kind.char not in "fd":
        raise UserError(f"{name} is {kind}; use booleans, integers, float32 or float64")
    return kind.newbyteorder("=")


def _slot(state: np.dtype, env: Any) -> np.dtype:
    """The state, the observation and the mask each end at a word, so they are cleared in words."""
    seen, actions = (getattr(env, f"{name}_space", None) for name in ("observation", "action"))
    if not isinstance(seen, Box) or not seen.shape or 0 in seen.shape:
        raise UserError(f"self.observation_space must be a Box with a shape, not {seen}")
    if not isinstance(actions, Discrete) or actions.start:
        raise UserError(f"self.action_space must be Discrete, from 0, not {actions}")
    kind = _aligned(np.dtype(seen.dtype), "self.observation_space")
    fields = [
        ("state", state),
        ("steps", "i8"),
        ("observation", kind, seen.shape),
        ("mask", "?", (int(actions.n),)),
        ("random", "i8", (WORDS,)),
    ]
    slot = np.dtype(fields, align=True)
    if slot.itemsize > MAX_BYTES:
        raise UserError(
            f"one env's state and observation take {slot.itemsize:,} bytes, and the limit is "
            f"{MAX_BYTES:,}; put what never changes in self.constants"
        )
    return slot


def _constants(declared: Any) -> tuple:
    """Read-only, since envs on several threads share them."""
    if not isinstance(declared, tuple | list):
        raise UserError(
            f"self.constants must be a tuple, as (distances,) is, not {type(declared).__name__}"
        )
    constants = []
    for index, given in enumerate(declared):
        name = f"self.constants[{index}]"
        try:
            array = np.asarray(given)
        except ValueError:
            raise UserError(f"{name} is ragged; pad it into one array") from None
        array = array.astype(_aligned(array.dtype, name), "C", copy=False).view()
        array.flags.writeable = False
        constants.append(array if array.ndim else array.item())
    return getattr(declared, "_make", tuple)(constants)


def _max_steps(declared: Any) -> int:
    if declared is not None and not (isinstance(declared, int | np.integer) and declared > 0):
        raise UserError(f"self.max_steps must be a whole number from 1, or None, not {declared!r}")
    return int(declared or 0)


def _reported(declared: Any, state: np.dtype) -> tuple[str, ...]:
    names = (declared,) if isinstance(declared, str) else tuple(declared)
    numbers = [name for name in state.names or () if state[name].kind != "V"]
    for name in names:
        if name not in numbers:
            raise UserError(
                f"self.reported names {name!r}, which is not among the state's single numbers: "
                f"{', '.join(numbers) or 'it has none'}"
            )
    return names
