"""A policy's network as an ONNX graph, with the mask inside it."""

import json
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import write_file
from rllib_masked_trading.masking.parts import Choices
from rllib_masked_trading.outputs import output_file
from rllib_masked_trading.policy.ensemble import members
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.store import layers

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto

PRODUCER = "rllib-masked-trading"
OPSET, IR_VERSION = 17, 8  # old enough for the runtimes that trading terminals embed
TORCH_OPSET = 18  # the oldest that torch's exporter writes
END = 2**31 - 1  # of a slice: as far as there is


def export_onnx(policy: Policy, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a graph from `observations` and `action_mask` to `action`, `scores` and `values`.

    Features, rules and the confidence gate stay outside it; its metadata holds their settings.
    `action` is -1 for a row whose mask is empty. A recurrent policy also takes `state` and gives
    `next_state`. For other actions than Discrete, `action` has a column for each discrete choice,
    there are no `scores`, and any continuous parts are in `amounts`. An ensemble is one graph.
    A set network's takes any number of items.
    """
    path = output_file(path, overwrite, "an exported policy", _is_exported)
    network, layout = policy.manifest.network, policy.interface.layout
    if network.rl_module:
        raise UserError(
            f"this policy's network is the RLModule {network.name}, which cannot be exported; "
            "only a perceptron, or a network given to an array algorithm, can"
        )
    try:
        import onnx
        from onnx import TensorProto, helper
    except ImportError:
        raise UserError(
            "exporting needs ONNX; install it with: pip install onnx onnxscript"
        ) from None

    graph = _Graph(onnx)
    values, tensor = _mean_values(graph, policy), helper.make_tensor_value_info
    fixed = network.observation_size, network.actions, layout.mask_size
    size, actions, flags = ("features", "actions", "actions") if network.items else fixed
    if layout.is_flat:
        _choose(graph, values, policy.scorer.temperature)
        outputs = [
            tensor("action", TensorProto.INT64, ["batch"]),
            tensor("scores", TensorProto.FLOAT, ["batch", actions]),
        ]
    else:
        amounts = _choose_parts(graph, values, policy)
        outputs = [tensor("action", TensorProto.INT64, ["batch", layout.columns - amounts])]
        outputs += [tensor("amounts", TensorProto.FLOAT, ["batch", amounts])] * bool(amounts)
    outputs.append(tensor("values", TensorProto.FLOAT, ["batch", actions]))
    inputs = [
        tensor("observations", TensorProto.FLOAT, ["batch", size]),
        tensor("action_mask", TensorProto.BOOL, ["batch", flags]),
    ]
    if memory := policy.scorer.state_size:
        inputs.append(tensor("state", TensorProto.FLOAT, ["batch", memory]))
        outputs.append(tensor("next_state", TensorProto.FLOAT, ["batch", memory]))
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET if network.name == "mlp" else TORCH_OPSET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )
    # Not the whole manifest, which names the training data's location.
    features = policy.manifest.model_dump(mode="json", include={"format_version", "features"})
    if policy.manifest.data:
        features["volatility"] = policy.manifest.data.volatility
    helper.set_model_props(model, {"policy": json.dumps(policy.describe() | features)})
    onnx.checker.check_model(model, full_check=True)
    try:
        write_file(path, model.SerializeToString())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _is_exported(path: Path) -> bool:
    """An ONNX file begins with its version, in two bytes, and then its producer."""
    with path.open("rb") as file:
        return file.read(4 + len(PRODUCER))[4:] == PRODUCER.encode()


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
        graph = self._onnx.compose.add_prefix(model, f"network_{len(self.nodes)}/").graph
        for given, own in zip(inputs, graph.input, strict=True):
            self("Identity", given, name=own.name)
        self.nodes += graph.node
        self.constants += graph.initializer
        return [output.name for output in graph.output]

    def cast(self, x: str, dtype: str) -> str:
        return self("Cast", x, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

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


def _actor(node: _Graph, policy: Policy, x: str, *state: str) -> list[str]:
    """Its output, and its next state if it has one."""
    spec = policy.manifest.network
    if spec.name == "mlp":
        return [_perceptron(node, policy, "policy", x)]
    from rllib_masked_trading.networks.tracing import traced_actor  # these import torch
    from rllib_masked_trading.policy.saved.network import load_network

    inputs = (x, *state)
    if items := spec.items:
        legal = node("Slice", "action_mask", [0], [-items.others or END], [1])
        inputs = (node("Reshape", x, [0, -1, items.features]), legal)
    network = load_network(spec, policy.tensors, policy.manifest.env)
    return node.splice(traced_actor(network, TORCH_OPSET), *inputs)


def _network_input(node: _Graph, policy: Policy) -> str:
    """As `EnvInterface.network_input` computes it."""
    x = "observations"
    for step, arrays in policy.interface.steps:
        if step.kind == "reorder":
            x = node("Gather", x, arrays[0], axis=1)
            continue
        limit = float(step.clip or np.inf)
        x = node("Clip", node("Div", node("Sub", x, arrays[0]), arrays[1]), -limit, limit)
        if not step.dtype.startswith("float"):
            x = node.cast(node.cast(node.cast(x, "int64"), step.dtype), "float32")
    return x


def _mean_values(node: _Graph, policy: Policy) -> str:
    """Logits or Q-values, as `scoring.write_values` computes them."""
    outputs = []
    for i, member in enumerate(members(policy).values() or [policy]):
        size = member.scorer.state_size
        state = [node("Slice", "state", [i * size], [(i + 1) * size], [1])] if size else []
        outputs.append(_values(node, member, *state))
    values, *states = zip(*outputs, strict=True)
    if states:
        node("Concat", *states[0], axis=1, name="next_state")
    return node("Mean" if len(values) > 1 else "Identity", *values, name="values")


def _values(node: _Graph, policy: Policy, *state: str) -> list[str]:
    """Of one network, followed by its next state if it has one."""
    spec, support = policy.manifest.network, policy.tensors.get("support", np.zeros(1))
    x = _network_input(node, policy)
    if layers(policy.tensors, "forecaster"):
        x = node("Concat", x, _perceptron(node, policy, "forecaster", x), axis=1)
    x, *after = _actor(node, policy, x, *state)
    rows = (0, -1) if spec.items else (-1, spec.actions + spec.dueling)
    x = node("Reshape", x, [*rows, len(support)])
    if spec.dueling:
        advantage, value = node("Slice", x, [0], [-1], [1]), node("Slice", x, [-1], [END], [1])
        legal = node("Unsqueeze", node("Where", "action_mask", 1.0, 0.0), [2])
        total = node("ReduceSum", node("Mul", advantage, legal), [1])
        mean = node("Div", total, node("Max", node("ReduceSum", legal, [1]), 1.0))
        x = node("Add", advantage, node("Sub", value, mean))
    if len(support) > 1:
        x = node("Mul", node("Softmax", x, axis=2), support)
    return [node("ReduceSum", x, [2], keepdims=0), *after]


def _choose(node: _Graph, values: str, temperature: float) -> None:
    masked = node("Where", "action_mask", values, -np.inf)
    scores = node("Softmax", node("Div", masked, temperature), axis=1)
    node("Where", "action_mask", scores, 0.0, name="scores")
    _answer(node, node("ArgMax", masked, axis=1, keepdims=0), keepdims=0)


def _answer(node: _Graph, best: str, keepdims: int) -> None:
    legal = node("ReduceSum", node("Where", "action_mask", 1.0, 0.0), [1], keepdims=keepdims)
    node("Where", node("Greater", legal, 0.0), best, -1, name="action")


def _choose_parts(node: _Graph, values: str, policy: Policy) -> int:
    """`MaskedDistribution.greedy`. Returns how many continuous numbers the action has."""
    layout, columns, means, output, flag = policy.interface.layout, [], [], 0, 0
    flags = node("Where", "action_mask", 1.0, 0.0)
    for part, size in zip(layout.parts, layout.output_sizes, strict=True):
        piece, output = node("Slice", values, [output], [output + size], [1]), output + size
        if isinstance(part, Choices):
            first, flag = flag, flag + part.repeats * part.cells
            columns.append(_chain(node, part, piece, node("Slice", flags, [first], [flag], [1])))
        else:
            means.append(node("Slice", piece, [0], [part.size], [1]))
    _answer(node, node("Concat", *columns, axis=1), keepdims=1)
    boxes = [space for _, space in layout.leaves if isinstance(space, Box)]
    if boxes:
        fit = policy.interface.continuous
        amounts = (_fitted(node, *pair, fit) for pair in zip(means, boxes, strict=True))
        node("Concat", *amounts, axis=1, name="amounts")
    return sum(box.low.size for box in boxes)


def _chain(node: _Graph, part: Choices, logits: str, legal: str) -> str:
    """Each link takes its best choice, and `legal` is narrowed to what follows from that."""
    logits, indices, start = node("Reshape", logits, [0, part.repeats, -1]), [], 0
    for size, ways in zip(part.sizes, part.tables, strict=True):
        legal = node("Reshape", legal, [0, part.repeats, ways, -1])
        leads_on = node("Greater", node("ReduceSum", legal, [3], keepdims=0), 0.0)
        table, start = node("Slice", logits, [start], [start + ways], [2]), start + ways
        best = node("ArgMax", node("Where", leads_on, table, -np.inf), axis=2)
        indices.append(node("Mod", best, size))  # 0 if none is legal
        chosen = node("Unsqueeze", node("Equal", best, np.arange(ways)), [3])
        legal = node("Where", chosen, legal, 0.0)
    return node("Reshape", node("Concat", *indices, axis=2), [0, -1])


def _fitted(node: _Graph, mean: str, box: Box, fit: str) -> str:
    low, high = box.low.ravel(), box.high.ravel()
    if fit == "rescaled" and box.is_bounded():
        mean = node("Add", node("Mul", node("Add", mean, 1.0), (high - low) / 2), low)
    return mean if fit == "raw" else node("Min", node("Max", mean, low), high)
