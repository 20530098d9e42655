"""A policy's network as an ONNX graph, with the mask inside it."""

import json
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import write_file
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.store import layers

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto

OPSET, IR_VERSION = 17, 8  # old enough for the runtimes that trading terminals embed
TORCH_OPSET = 18  # the oldest that torch's exporter writes


def export_onnx(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Write a graph from `observations` and `action_mask` to `action`, `scores` and `values`.

    Features, rules and the confidence gate stay outside it; its metadata holds their settings.
    `action` is -1 for a row whose mask is empty. A recurrent policy also takes `state` and gives
    `next_state`.
    """
    try:
        import onnx
        from onnx import TensorProto, helper
    except ImportError:
        raise UserError(
            "exporting needs ONNX; install it with: pip install onnx onnxscript"
        ) from None

    graph = _Graph(onnx)
    _choose(graph, _values(graph, policy), policy.scorer.temperature)
    network, tensor = policy.manifest.network, helper.make_tensor_value_info
    per_action: list[str | int] = ["batch", network.actions]
    inputs = [
        tensor("observations", TensorProto.FLOAT, ["batch", network.observation_size]),
        tensor("action_mask", TensorProto.BOOL, per_action),
    ]
    outputs = [
        tensor("action", TensorProto.INT64, ["batch"]),
        tensor("scores", TensorProto.FLOAT, per_action),
        tensor("values", TensorProto.FLOAT, per_action),
    ]
    if size := policy.scorer.state_size:
        inputs.append(tensor("state", TensorProto.FLOAT, ["batch", size]))
        outputs.append(tensor("next_state", TensorProto.FLOAT, ["batch", size]))
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET if network.name == "mlp" else TORCH_OPSET)],
        ir_version=IR_VERSION,
        producer_name="rllib-masked-trading",
    )
    # Not the whole manifest, which names the training data's location.
    features = policy.manifest.model_dump(mode="json", include={"format_version", "features"})
    if policy.manifest.data:
        features["volatility"] = policy.manifest.data.volatility
    helper.set_model_props(model, {"policy": json.dumps(policy.describe() | features)})
    onnx.checker.check_model(model, full_check=True)
    if Path(path).is_dir():
        raise UserError(f"{path} is a folder; name a file, such as policy.onnx")
    try:
        write_file(Path(path), model.SerializeToString())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


class _Graph:
    """Calling it adds a node and returns the name of its output. Arrays become constants."""

    def __init__(self, onnx: ModuleType) -> None:
        self._onnx = onnx
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, operator: str, *inputs: ArrayLike, name: str = "", **attributes: int) -> str:
        names = [item if isinstance(item, str) else self._constant(item) for item in inputs]
        name = name or f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def splice(self, model: "ModelProto", *inputs: str) -> list[str]:
        """Add a whole model that reads `inputs`. Returns the names of its outputs."""
        graph = self._onnx.compose.add_prefix(model, "network/").graph
        for given, own in zip(inputs, graph.input, strict=True):
            self("Identity", given, name=own.name)
        self.nodes += graph.node
        self.constants += graph.initializer
        return [output.name for output in graph.output]

    def _constant(self, value: ArrayLike) -> str:
        array, name = np.asarray(value), f"constant_{len(self.constants)}"
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(self._onnx.numpy_helper.from_array(array, name))
        return name


def _perceptron(node: _Graph, policy: Policy, name: str, x: str) -> str:
    for i, (weight, bias) in enumerate(layers(policy.tensors, name)):
        if i:
            x = node(policy.manifest.network.activation.title(), x)
        x = node("Gemm", x, weight, bias, transB=1)
    return x


def _actor(node: _Graph, policy: Policy, x: str) -> str:
    spec = policy.manifest.network
    if spec.name == "mlp":
        return _perceptron(node, policy, "policy", x)
    from rllib_masked_trading.networks.tracing import traced_actor  # these import torch
    from rllib_masked_trading.policy.torch_scorer import load_network

    model = traced_actor(load_network(spec, policy.tensors), TORCH_OPSET)
    if not policy.scorer.state_size:
        return node.splice(model, x)[0]
    output, state = node.splice(model, x, "state")
    node("Identity", state, name="next_state")
    return output


def _values(node: _Graph, policy: Policy) -> str:
    """Logits or Q-values, as `scoring.action_values` computes them."""
    spec, support = policy.manifest.network, policy.tensors.get("support", np.zeros(1))
    x, actions = "observations", spec.actions
    if layers(policy.tensors, "forecaster"):
        x = node("Concat", x, _perceptron(node, policy, "forecaster", x), axis=1)
    x = node("Reshape", _actor(node, policy, x), [-1, actions + spec.dueling, len(support)])
    if spec.dueling:
        advantage = node("Slice", x, [0], [actions], [1])
        value = node("Slice", x, [actions], [actions + 1], [1])
        legal = node("Unsqueeze", node("Where", "action_mask", 1.0, 0.0), [2])
        total = node("ReduceSum", node("Mul", advantage, legal), [1])
        mean = node("Div", total, node("Max", node("ReduceSum", legal, [1]), 1.0))
        x = node("Add", advantage, node("Sub", value, mean))
    if len(support) > 1:
        x = node("Mul", node("Softmax", x, axis=2), support)
    return node("ReduceSum", x, [2], keepdims=0, name="values")


def _choose(node: _Graph, values: str, temperature: float) -> None:
    masked = node("Where", "action_mask", values, -np.inf)
    scores = node("Softmax", node("Div", masked, temperature), axis=1)
    node("Where", "action_mask", scores, 0.0, name="scores")
    legal = node("ReduceSum", node("Where", "action_mask", 1.0, 0.0), [1], keepdims=0)
    best = node("ArgMax", masked, axis=1, keepdims=0)
    node("Where", node("Greater", legal, 0.0), best, -1, name="action")
