"""What says how a network is built. Nothing here imports torch."""

import math
import pkgutil
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.settings import Section

Width = Annotated[int, Field(ge=1, le=8192)]
Hidden = Annotated[tuple[Width, ...], Field(max_length=16)]
Activation = Literal["relu", "tanh"]


class RecurrentOptions(Section):
    size: Width = 64


class ConvOptions(Section):
    channels: Width = 16
    kernel: int = Field(3, ge=1, le=64)
    layers: int = Field(1, ge=1, le=16)


class AttentionOptions(Section):
    size: Width = 32
    heads: int = Field(4, ge=1)

    @property
    def attends(self) -> bool:
        return True

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.attends and self.size % self.heads:
            raise ValueError(f"size {self.size} must be a multiple of heads {self.heads}")
        return self


class SetOptions(AttentionOptions):
    size: Width = 64
    layers: int = Field(2, ge=1, le=16)
    attention: int = Field(0, ge=0, le=16)
    padding: Literal["masked", "zeros"] = "masked"

    @property
    def attends(self) -> bool:
        return self.attention > 0


# The built-in networks, and what each takes in `network_options`.
OPTIONS: dict[str, type[Section]] = {
    "mlp": Section,
    "gru": RecurrentOptions,
    "lstm": RecurrentOptions,
    "conv": ConvOptions,
    "attention": AttentionOptions,
    "set": SetOptions,
}
RECURRENT = ("gru", "lstm")


class WindowShape(Section):
    """How an observation begins: `bars` rows of `width` values, oldest first."""

    bars: int = Field(ge=1)
    width: int = Field(ge=0)

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> Self:
        """For an env that does not say: the first axis, or else each value by itself."""
        return cls(bars=shape[0] if shape else 1, width=math.prod(shape[1:]))


class Items(NamedTuple):
    """What a set network was trained on. Only `rows` may be another when it acts."""

    rows: int  # of the observation, each with an action of its own
    features: int
    others: int  # actions after those, such as to wait


class Architecture(Section):
    """With the spaces and the weights, this is the whole of a network."""

    network: str | type = "mlp"
    options: dict[str, Any] = Field(default={})
    hidden: Hidden = (64, 64)
    activation: Activation = "relu"
    window: WindowShape | None = None
    forecaster: Hidden | None = None
    """The widths of its hidden layers, if there is one."""
    critic: bool = False
    dueling: bool = False
    noisy: bool = False
    atoms: int = Field(1, ge=1, le=1001)
    support: tuple[float, float] = (-1, 1)


def network_name(network: str | type) -> str:
    return network if isinstance(network, str) else f"{network.__module__}:{network.__qualname__}"


def _check_network(network: Any) -> str | type:
    if isinstance(network, type) or (
        isinstance(network, str)
        and (network in OPTIONS or re.fullmatch(r"\w+(\.\w+)*:[\w.<>]+", network))
    ):
        return network
    raise ValueError(
        f"give {', '.join(OPTIONS)}, or a class of your own as module:Class, not {network!r:.80}"
    )


# A class is kept as it is, so that one with no import path still trains. Files hold its name.
NetworkKind = Annotated[
    str | type, PlainValidator(_check_network), PlainSerializer(network_name, when_used="json")
]


def complete_options(network: str | type, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, checked and with the defaults of a built-in network filled in."""
    if network not in OPTIONS:
        return options
    model = OPTIONS[str(network)]
    if unknown := options.keys() - model.model_fields.keys():
        takes = ", ".join(model.model_fields) or "none; its widths are algorithm.hidden"
        raise UserError(f"network_options has {min(unknown)!r}, but {network} takes {takes}")
    return model.parse(options, f"network_options of {network}").model_dump()


def import_class(network: str | type) -> type:
    """A user's class. Importing it runs its module."""
    try:
        found = network if isinstance(network, type) else pkgutil.resolve_name(network)
    except Exception as error:
        raise UserError(
            f"algorithm.network: cannot import {network} ({error!r}); put its module in the "
            "working directory or on PYTHONPATH, or for training beside the experiment file"
        ) from error
    if not isinstance(found, type):
        raise UserError(f"algorithm.network: {network} is not a class")
    return found
