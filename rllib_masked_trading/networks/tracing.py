"""A network's actor as an ONNX model, by torch's exporter."""

import logging
import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.sets import SetTower
from rllib_masked_trading.networks.settings import network_name
from rllib_masked_trading.networks.tower import Inputs, ModuleTower, blamed

if TYPE_CHECKING:
    from onnx import ModelProto


class _Actor(nn.Module):
    def __init__(self, tower: ModuleTower) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, features: Tensor, state: Tensor | None = None) -> tuple[Tensor, ...]:
        output, after = self.tower.call(Inputs(features, None, state))
        return (output,) if after is None else (output, after)


class _SetActor(nn.Module):
    def __init__(self, tower: SetTower) -> None:
        super().__init__()
        self.tower, self.weights = tower, nn.Buffer(tower.initial().clone())

    def forward(self, items: Tensor, legal: Tensor) -> Tensor:
        return self.tower.of_items(self.weights, items, legal).T


def traced_actor(network: Network, opset: int) -> "ModelProto":
    """From features `[B, D]`, and any state, to the output `[B, outputs]` and the next state.

    A set network takes `[B, items, features]` and the items' mask, with any number of items.
    """
    tower, sizes = network.actor, {0: torch.export.Dim("batch")}
    if isinstance(tower, SetTower):
        actor: nn.Module = _SetActor(tower)
        examples: tuple = torch.zeros(3, 7, tower.features), torch.ones(3, 7, dtype=torch.bool)
        sizes[1] = torch.export.Dim("items")
    else:
        assert isinstance(tower, ModuleTower)
        widths = filter(None, (network.observation_size + network.forecasts, tower.state_size))
        actor, examples = _Actor(tower), tuple(torch.zeros(3, width) for width in widths)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    name = network_name(network.architecture.network)
    with blamed(name, "cannot be exported to ONNX"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            actor.eval(),
            examples,
            dynamic_shapes=[sizes] * len(examples),
            opset_version=opset,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    if not model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise UserError(
            f"the network {name} cannot be exported to ONNX, since it fixes the size of the batch; "
            "write x.shape[0] in place of len(x)"
        )
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exported it
    return model
