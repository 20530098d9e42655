"""The fast case of a `RecurrentTower`: a block of sequences goes through all of its steps.

A step is three perceptrons, with the cell between them: one of the input, one of the state, and
the head.
"""

from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, copy, inlined
from rllib_masked_trading.networks.fused import cells
from rllib_masked_trading.networks.fused.parts import Parts
from rllib_masked_trading.networks.fused.passes import (
    backward_block,
    forward_block,
    forward_inputs,
    give_row,
)
from rllib_masked_trading.networks.fused.workspace import ROWS, Passes


class Unrolled(NamedTuple):
    features: np.ndarray  # [L, B, D]
    states: np.ndarray  # [L + 1, B, S]
    gates: np.ndarray  # [L, B, 4 × size]


@inlined
def _load(passes: Passes, table: np.ndarray, first: int, count: int, width: int) -> None:
    """The inputs, from the start of each of `count` rows of `table`."""
    for r in range(count):
        give_row(passes, r, table, first + r, width)


@compiled(allocates=False)
def _forward(parts: tuple, unrolled: tuple, rows: np.ndarray, output: np.ndarray) -> None:
    """`rows` follow one another. `output` is `[outputs, L, B]`."""
    inward, onward, head = Passes(*parts[0]), Passes(*parts[1]), Passes(*parts[2])
    features, states, gates = unrolled
    size, width = gates.shape[2] // 4, states.shape[2]
    for start in range(0, len(rows), ROWS):
        first = rows[start]
        for t in range(len(features)):
            before, after = states[t], states[t + 1]
            count = forward_block(inward, features[t], rows, start)
            _load(onward, before, first, count, size)
            forward_inputs(onward, count)
            copy(before, first * width, after, first * width, count * width)
            for r in range(count):
                b = first + r
                cells.step(size, inward.outputs[r], onward.outputs[r], after[b], gates[t, b])
            _load(head, after, first, count, size)
            forward_inputs(head, count)
            for r in range(count):
                for o in range(len(output)):
                    output[o, t, first + r] = head.outputs[r, o]


@compiled(allocates=False)
def _backward(
    parts: tuple, unrolled: tuple, rows: np.ndarray, d_output: np.ndarray, carry: np.ndarray
) -> None:
    """`carry` is `[B, size]` zeros. Each part leaves the gradient of its inputs in their place."""
    inward, onward, head = Passes(*parts[0]), Passes(*parts[1]), Passes(*parts[2])
    features, states, gates = unrolled
    size = carry.shape[1]
    for start in range(0, len(rows), ROWS):
        first, count = rows[start], min(ROWS, len(rows) - start)
        _load(onward, carry, first, count, size)  # nothing comes from beyond the last step
        for t in range(len(features) - 1, -1, -1):
            before, after = states[t], states[t + 1]
            _load(head, after, first, count, size)
            forward_inputs(head, count)  # again, as nothing was stored
            for r in range(count):
                for o in range(len(d_output)):
                    head.outputs[r, o] = d_output[o, t, first + r]
            backward_block(head, count)
            for r in range(count):
                b, d_hs = first + r, (head.inputs[r, 1:], onward.inputs[r, 1:])
                d_products = inward.outputs[r], onward.outputs[r]
                cells.step_back(gates[t, b], (before[b], after[b]), d_hs, carry[b], d_products)
            _load(inward, features[t], first, count, features.shape[2])
            backward_block(inward, count)
            _load(onward, before, first, count, size)
            backward_block(onward, count)


def forward(parts: Parts, features: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, Unrolled]:
    """`[outputs, L × B]`, from `features [L, B, D]` and the `state [B, S]` before them. The next
    call writes over the `Unrolled`."""
    (length, count, width), (size, gated) = features.shape, parts.sizes[1]
    if (width, state.shape) != (parts.sizes[0][0], (count, gated - 2 * size)):
        raise ValueError(f"{features.shape} and a state of {state.shape} do not fit the network")
    kept = (length + 1) * state.size
    spare = parts.spare(kept + length * count * 4 * size)
    states = spare[:kept].reshape(length + 1, *state.shape)
    states[0] = state
    unrolled = Unrolled(features, states, spare[kept:].reshape(length, count, 4 * size))
    output = np.empty((parts.sizes[2][-1], length, count), np.float32)
    parts.run(lambda own, rows: _forward(own, tuple(unrolled), rows, output), count, length)
    return output.reshape(len(output), length * count), unrolled


def backward(parts: Parts, unrolled: Unrolled, d_output: np.ndarray) -> None:
    length, count, _ = unrolled.features.shape
    d_output = d_output.reshape(parts.sizes[2][-1], length, count)
    carry = np.zeros((count, parts.sizes[1][0]), np.float32)
    parts.differentiate(
        lambda own, rows: _backward(own, tuple(unrolled), rows, d_output, carry), count, length
    )
