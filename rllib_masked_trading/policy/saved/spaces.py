"""An env's spaces as JSON, and what comes between its observation and the network."""

import math
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from gymnasium import spaces
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.parts import children_of
from rllib_masked_trading.settings import Section

MAX_VALUES = 1 << 24  # in one array of a space
Size = Annotated[int, Field(ge=0, le=MAX_VALUES)]
Dtype = Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))$")]
Kind = Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Tuple", "Dict"]
KINDS = get_args(Kind)


class SpaceSpec(Section):
    """A Gymnasium space. Its lists run through an array in C order, or hold one value for all."""

    kind: Kind
    shape: tuple[Size, ...] = ()
    dtype: Dtype | None = None
    low: tuple[int | float | None, ...] = ()  # None is no bound. A discrete space's `start`
    high: tuple[int | float | None, ...] = ()
    sizes: tuple[Size, ...] = ()  # how many values each discrete number has
    keys: tuple[str | int, ...] = ()
    parts: tuple["SpaceSpec", ...] = ()

    @classmethod
    def of(cls, space: Any) -> Self:
        kind = next((name for name in KINDS if isinstance(space, getattr(spaces, name))), None)
        if kind is None:
            raise UserError(f"a policy cannot store the space {space}; use {', '.join(KINDS)}")
        values: dict[str, Any] = {"kind": kind}
        if kind in ("Tuple", "Dict"):
            parts = children_of(space)
            values["parts"] = [cls.of(part) for part in parts.values()]
            values["keys"] = list(parts) if kind == "Dict" else ()
        else:
            values |= {"shape": space.shape, "dtype": space.dtype.name}
        if kind == "Box":
            values |= {"low": _listed(space.low), "high": _listed(space.high)}
        elif kind in ("Discrete", "MultiDiscrete"):
            sizes = space.n if kind == "Discrete" else space.nvec
            values |= {"low": _listed(space.start), "sizes": _listed(sizes)}
        return cls.parse(values, f"a policy cannot store the space {space}")

    def build(self) -> spaces.Space:
        parts = [part.build() for part in self.parts]
        match self.kind:
            case "Tuple":
                return spaces.Tuple(parts)
            case "Dict":
                return spaces.Dict(list(zip(self.keys, parts, strict=True)))  # type: ignore[arg-type]
            case "MultiBinary":
                return spaces.MultiBinary(self.shape[0] if len(self.shape) == 1 else self.shape)
            case "Discrete":
                return spaces.Discrete(
                    int(self._array(self.sizes)), start=int(self._array(self.low))
                )
            case "MultiDiscrete":
                nvec, start = self._array(self.sizes), self._array(self.low)
                return spaces.MultiDiscrete(nvec, self.dtype, start=start)  # type: ignore[arg-type]
        low, high = self._array(self.low, -np.inf), self._array(self.high, np.inf)
        return spaces.Box(low, high, self.shape, self.dtype)  # type: ignore[arg-type]

    def _array(self, values: tuple[Any, ...], unbounded: float = 0) -> np.ndarray:
        flat = np.array([unbounded if value is None else value for value in values], self.dtype)
        return np.full(self.shape, flat[0]) if len(flat) == 1 else flat.reshape(self.shape)

    @model_validator(mode="after")
    def _check_it_builds(self) -> Self:
        if math.prod(self.shape) > MAX_VALUES:
            raise ValueError(f"an array may hold at most {MAX_VALUES:,} values")
        try:
            self.build()
        except (AssertionError, TypeError, ArithmeticError) as error:
            raise ValueError(f"this is no {self.kind} ({error!r:.200})") from None
        return self

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value}


def _listed(array: Any) -> list[Any]:
    flat = np.ravel(array) + 0  # JSON's true would not be read back as a number
    flat = flat[:1] if (flat == flat[:1]).all() else flat
    return [value if math.isfinite(value) else None for value in flat.tolist()]


class InputStep(Section):
    """What one of RLlib's connectors did to the flat observation. Its arrays are tensors.

    `reorder` takes the values at `input.N.order`. `standardise` subtracts `input.N.mean`, divides
    by `input.N.deviation`, clips, and casts to the dtype that the connector was given.
    """

    kind: Literal["reorder", "standardise"]
    clip: float | None = Field(None, gt=0)
    dtype: Dtype = "float32"


class EnvSpec(Section):
    """How an env shows its state and takes its actions."""

    observation: SpaceSpec  # without the mask
    mask: SpaceSpec
    action: SpaceSpec
    steps: tuple[InputStep, ...] = ()
    continuous: Literal["rescaled", "clipped", "raw"] = "rescaled"  # a Box, to fit its bounds

    @classmethod
    def of(cls, observation: spaces.Space, layout: ActionLayout, **others: Any) -> Self:
        mask, action = SpaceSpec.of(layout.mask_space), SpaceSpec.of(layout.action_space)
        return cls(observation=SpaceSpec.of(observation), mask=mask, action=action, **others)

    def layout(self) -> ActionLayout:
        return ActionLayout(self.action.build(), self.mask.build())


class ModuleSpec(Section):
    """With a class and its `model_config`, all that builds an RLModule."""

    observation: SpaceSpec  # after the connectors, and without the mask
    catalog: str | None = Field(None, pattern=":")  # a class of the user's
