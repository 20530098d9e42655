"""From an architecture to a tower."""

import copy
import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from gymnasium.spaces import Box
from torch import nn

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.flatten import Structured
from rllib_masked_trading.networks.checks import check_restored, try_out
from rllib_masked_trading.networks.encoded import EncodedTower, RecurrentTower
from rllib_masked_trading.networks.encoders import ENCODERS, Recurrent, dense
from rllib_masked_trading.networks.perceptron import Perceptron
from rllib_masked_trading.networks.sets import SetTower
from rllib_masked_trading.networks.settings import (
    RECURRENT,
    Architecture,
    complete_options,
    import_class,
    network_name,
)
from rllib_masked_trading.networks.tower import ModuleTower, Tower, blamed

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


def build_tower(
    architecture: Architecture,
    space: Box,
    outputs: int,
    output_gain: float,
    generator: torch.Generator,
) -> Tower:
    """`output_gain` scales the first weights of a built-in network's last layer."""
    if architecture.network == "mlp":
        sizes = (math.prod(space.shape), *architecture.hidden, outputs)
        return Perceptron(sizes, architecture.activation == "tanh", output_gain, generator)
    with seeded(generator):
        if architecture.network in ENCODERS:
            return _built_in(architecture, space, outputs, output_gain)
        return _users_own(architecture, space, outputs)


def build_set_towers(
    architecture: Architecture, space: Box, actions: int | None, generator: torch.Generator
) -> list[Tower]:
    """The actor, and any critic. `actions` is None unless they are Discrete."""
    if len(space.shape) < 2:
        raise UserError(
            "the network set reads one Box of shape [items, features], and this observation is "
            f"{space.shape[0]} values in a row; give each item a row of its own, or use mlp"
        )
    items, features, atoms = space.shape[0], math.prod(space.shape[1:]), architecture.atoms
    if actions is None or actions < items:
        raise UserError(
            f"the network set scores each of the observation's {items} rows, so the actions must "
            f"be Discrete({items}), or Discrete with extra actions that do not pick an item"
        )
    others = (actions - items + architecture.dueling) * atoms
    shapes = [(atoms, others, 0.01), (0, 1, 0.1)][: 1 + architecture.critic]
    return [SetTower(architecture, features, *shape, generator) for shape in shapes]


@contextmanager
def seeded(generator: torch.Generator) -> Iterator[None]:
    """Modules draw from torch's global generator: seed it from ours, and give it back after."""
    device = generator.device
    seed = int(torch.randint(2**62, (), generator=generator, device=device))
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def _built_in(architecture: Architecture, space: Box, outputs: int, output_gain: float) -> Tower:
    name, activation = str(architecture.network), ACTIVATIONS[architecture.activation]
    if name not in RECURRENT and architecture.window and not architecture.window.width:
        raise UserError(f"the network {name} reads a window of features, and there are none")
    options = complete_options(name, architecture.options)
    encoder = ENCODERS[name](math.prod(space.shape), architecture.window, activation, **options)
    head = dense((encoder.size, *architecture.hidden, outputs), activation, output_gain)
    module = nn.Sequential(OrderedDict(encoder=encoder, head=head))
    tower = (RecurrentTower if isinstance(encoder, Recurrent) else EncodedTower)(module)
    tower.state_size = getattr(encoder, "state_size", 0)
    tower.input_names = [f"encoder.{name}" for name in encoder.input_names]
    return tower


def _users_own(architecture: Architecture, space: Box, outputs: int) -> Tower:
    kind, name = import_class(architecture.network), network_name(architecture.network)
    if not issubclass(kind, nn.Module):
        raise UserError(f"the network {name} must be a subclass of torch.nn.Module")
    seen = getattr(space, "original", space) if getattr(kind, "structured", False) else space
    with blamed(name, "cannot be built as Class(observation_space, outputs, **network_options)"):
        modules = [kind(seen, outputs, **copy.deepcopy(architecture.options)) for _ in range(2)]
    modules = modules if seen is space else [Structured(module, seen) for module in modules]
    tower, other = (ModuleTower(module, space.shape) for module in modules)
    tower.name = name
    try_out(tower, space, outputs)
    check_restored(tower, other, space)
    return tower
