"""The built-in encoders for one row, without torch. `networks/encoders.py` defines them.

Each finds its input at the start of `space`, and leaves its result there. Its `weights` are flat,
as a perceptron's are.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.networks.fused import cells
from rllib_masked_trading.networks.settings import WindowShape

Shapes = dict[str, tuple[int, ...]]


class Plan(NamedTuple):
    shapes: Shapes  # of the stored tensors, in the order in which it reads them
    sizes: tuple[int, ...]
    outputs: int
    room: int  # that it needs in `space`


@inlined
def affine(weights: np.ndarray, start: int, x: np.ndarray, y: np.ndarray) -> int:
    """`y` from `x`, by the `[inputs, outputs]` matrix at `start` and the biases after it. Returns
    where those end."""
    inputs, outputs = len(x), len(y)
    biases = weights[start + inputs * outputs :]
    for j in range(outputs):
        y[j] = biases[j]
    for i in range(0, inputs - 3, 4):  # the same additions, with a quarter of the stores
        a, b, c, d, p = x[i], x[i + 1], x[i + 2], x[i + 3], weights[start + i * outputs :]
        q, r, s = p[outputs:], p[2 * outputs :], p[3 * outputs :]
        for j in range(outputs):
            y[j] = y[j] + a * p[j] + b * q[j] + c * r[j] + d * s[j]
    for i in range(inputs - inputs % 4, inputs):
        value, row = x[i], weights[start + i * outputs :]
        for j in range(outputs):
            y[j] += value * row[j]
    return start + (inputs + 1) * outputs


@inlined
def activate(y: np.ndarray, tanh: bool) -> None:
    for j in range(len(y)):
        y[j] = math.tanh(y[j]) if tanh else max(y[j], 0)


@inlined
def _put(source: np.ndarray, target: np.ndarray) -> None:
    for j in range(len(source)):
        target[j] = source[j]


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _plan_recurrent(gates: int) -> Callable[..., Plan]:
    def plan(inputs: int, window: WindowShape, size: int) -> Plan:
        shapes: Shapes = {}
        for part, width in (("ih", inputs), ("hh", size)):
            shapes[f"cell.weight_{part}_l0"] = gates * size, width
            shapes[f"cell.bias_{part}_l0"] = (gates * size,)
        return Plan(shapes, (inputs, size), size, inputs + 12 * size)

    return plan


def _recurrent(
    weights: np.ndarray, sizes: np.ndarray, tanh: bool, state: np.ndarray, space: np.ndarray
) -> None:
    inputs, size = sizes[0], sizes[1]
    width, spare = len(state) + 2 * size, space[inputs:]
    inward, onward = spare[:width], spare[width : 2 * width]
    affine(weights, affine(weights, 0, space[:inputs], inward), state[:size], onward)
    cells.step(size, inward, onward, state, spare[2 * width :])
    _put(state[:size], space)


def _plan_conv(inputs: int, window: WindowShape, channels: int, kernel: int, layers: int) -> Plan:
    shapes: Shapes = {}
    for layer, width in enumerate([window.width] + [channels] * (layers - 1)):
        shapes |= _linear(f"filters.{layer}", kernel * width, channels)
    part = inputs + (window.bars + kernel) * max(channels, window.width)
    sizes = inputs, window.bars, window.width, channels, kernel, layers, part
    return Plan(shapes, sizes, inputs + window.bars * (channels - window.width), 3 * part)


def _conv(
    weights: np.ndarray, sizes: np.ndarray, tanh: bool, state: np.ndarray, space: np.ndarray
) -> None:
    inputs, bars, width, channels, kernel, layers, part = sizes
    padded, rest, start = space[part:], space[2 * part :][: inputs - bars * width], 0
    _put(space[bars * width : inputs], rest)
    for _ in range(layers):
        for j in range((kernel - 1) * width):
            padded[j] = 0
        _put(space[: bars * width], padded[(kernel - 1) * width :])
        for bar in range(bars):
            taps = padded[bar * width : (bar + kernel) * width]
            affine(weights, start, taps, space[bar * channels : (bar + 1) * channels])
        activate(space[: bars * channels], tanh)
        start, width = start + (kernel * width + 1) * channels, channels
    _put(rest, space[bars * channels :])


def _plan_attention(inputs: int, window: WindowShape, size: int, heads: int) -> Plan:
    bars, width = window.bars, window.width
    shapes = _linear("present", inputs - (bars - 1) * width, size) | _linear("query", size, size)
    shapes |= _linear("embedding", width, size) | {"position": (bars, size)}
    sizes = inputs, bars, width, size, heads
    return Plan(shapes, sizes, 2 * size, inputs + (4 + bars) * size + bars)


def _attention(
    weights: np.ndarray, sizes: np.ndarray, tanh: bool, state: np.ndarray, space: np.ndarray
) -> None:
    inputs, bars, width, size, heads = sizes
    spare, each = space[inputs + 2 * size :], size // heads
    present, query = spare[:size], spare[size : 2 * size]
    logits, values = spare[2 * size :][:bars], spare[2 * size + bars :]
    start = affine(weights, 0, space[(bars - 1) * width : inputs], present)
    activate(present, tanh)
    start = affine(weights, start, present, query)
    for bar in range(bars):
        affine(weights, start, space[bar * width :][:width], values[bar * size :][:size])
    position = weights[start + (width + 1) * size :]
    for first in range(0, size, each):
        top, total, asks, heard = -math.inf, 0.0, query[first:], space[first:]
        for bar in range(bars):
            logit, value, place = 0.0, values[bar * size + first :], position[bar * size + first :]
            for j in range(each):
                logit += (value[j] + place[j]) * asks[j]
            logits[bar] = logit / math.sqrt(each)
            top = max(top, logits[bar])
        for bar in range(bars):
            logits[bar] = math.exp(logits[bar] - top)
            total += logits[bar]
        for j in range(each):
            heard[j] = 0
        for bar in range(bars):
            share, value = np.float32(logits[bar] / total), values[bar * size + first :]
            for j in range(each):
                heard[j] += share * value[j]
    _put(present, space[size:])


class Encoder(NamedTuple):
    plan: Callable[..., Plan]  # of the inputs' count, the window and the `network_options`
    encode: Callable[..., None]
    states: int = 0  # numbers that it keeps for each of its outputs


ENCODERS = {
    "gru": Encoder(_plan_recurrent(3), _recurrent, 1),
    "lstm": Encoder(_plan_recurrent(4), _recurrent, 2),
    "conv": Encoder(_plan_conv, _conv),
    "attention": Encoder(_plan_attention, _attention),
}
