"""The fast case of a `RecurrentTower`: a block of sequences goes through all of its steps.

A step is three perceptrons, with the cell between them: one of the input, one of the state, and
the head.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, copy, inlined
from rllib_masked_trading.networks.fused import cells
from rllib_masked_trading.networks.fused.passes import (
    ROWS,
    Fused,
    Passes,
    Workspace,
    backward_block,
    forward_block,
    forward_inputs,
)


class Unrolled(NamedTuple):
    features: np.ndarray  # [L, B, D]
    states: np.ndarray  # [L + 1, B, S]
    gates: np.ndarray  # [L, B, 4 × size]


@inlined
def _load(passes: Passes, table: np.ndarray, first: int, count: int, width: int) -> None:
    """The inputs, from the start of each of `count` rows of `table`."""
    for r in range(count):
        place = r * passes.inputs.shape[1] + 1
        copy(table, (first + r) * table.shape[1], passes.inputs, place, width)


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
    size, stride = carry.shape[1], inward.outputs.shape[1]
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
                b, d_h, later = first + r, head.inputs[r, 1:], onward.inputs[r, 1:]
                for j in range(size):
                    d_h[j] += later[j]
                own, d_inward = gates[t, b], inward.outputs[r]
                if states.shape[2] > size:
                    cells.lstm_back(own, before[b], after[b], d_h, carry[b], d_inward)
                    copy(d_inward, 0, onward.outputs, r * stride, 4 * size)
                else:
                    cells.gru_back(own, before[b], d_h, carry[b], d_inward, onward.outputs[r])
            _load(inward, features[t], first, count, features.shape[2])
            backward_block(inward, count)
            _load(onward, before, first, count, size)
            backward_block(onward, count)


class FusedRecurrent:
    """`sizes` are those of the three perceptrons. `order` has, for each of them, the places in
    `weights` of its own, as a `Perceptron` lays them out."""

    def __init__(
        self,
        sizes: Sequence[Sequence[int]],
        tanh: bool,
        order: Sequence[np.ndarray],
        weights: np.ndarray,
        gradient: np.ndarray | None,
        bfloat16: bool,
    ) -> None:
        self._sizes, self._tanh, self._order, self._bfloat16 = sizes, tanh, order, bfloat16
        self._weights, self._gradient, self._size = weights, gradient, sizes[1][0]
        self._state_size = sizes[1][1] - 2 * self._size
        self._split = Fused(sizes[0], tanh, weights, None).split
        self._spaces: dict[int, list[Workspace]] = {}

    def forward(self, features: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, Unrolled]:
        """`[outputs, L × B]`, from `features [L, B, D]` and the `state [B, S]` before them."""
        length, count, width = features.shape
        if (width, state.shape) != (self._sizes[0][0], (count, self._state_size)):
            raise ValueError(f"{features.shape} and a state of {state.shape} misfit the network")
        states = np.empty((length + 1, *state.shape), np.float32)
        states[0] = state
        unrolled = Unrolled(features, states, np.empty((length, count, 4 * self._size), np.float32))
        output = np.empty((self._sizes[2][-1], length, count), np.float32)
        self._split(
            np.arange(count),
            lambda thread, rows: _forward(self._parts(thread), tuple(unrolled), rows, output),
            length,
        )
        return output.reshape(len(output), length * count), unrolled

    def backward(self, unrolled: Unrolled, d_output: np.ndarray) -> None:
        assert self._gradient is not None
        length, count, _ = unrolled.features.shape
        d_output = d_output.reshape(self._sizes[2][-1], length, count)
        carry = np.zeros((count, self._size), np.float32)

        def work(thread: int, rows: np.ndarray) -> list[np.ndarray]:
            _backward(self._parts(thread, learning=True), tuple(unrolled), rows, d_output, carry)
            gradients = [np.empty(len(places), np.float32) for places in self._order]
            for space, gradient in zip(self._spaces[thread], gradients, strict=True):
                space.store(gradient)
            return gradients

        shares = self._split(np.arange(count), work, length)
        for places, first, *others in zip(self._order, *shares, strict=True):
            self._gradient[places] = sum(others, first)

    def _parts(self, thread: int, learning: bool = False) -> tuple:
        if thread not in self._spaces:
            self._spaces[thread] = [
                Workspace(sizes, self._tanh, to_inputs=i > 0, bfloat16=self._bfloat16)
                for i, sizes in enumerate(self._sizes)
            ]
        pairs = zip(self._spaces[thread], self._order, strict=True)
        return tuple(space.load(self._weights.take(own), learning) for space, own in pairs)
