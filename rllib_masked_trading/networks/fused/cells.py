"""One step of a GRU or an LSTM for one row, as torch defines them, and its gradient.

`inward` is the input's product with its weights, `onward` that of the state, each with its bias.
The state is h, and for an LSTM then c. Each loop touches few arrays, so that it runs in vectors.
"""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined

_ONE, _TWO, _LN2, _LIMIT = map(np.float32, (1, 2, math.log(2), 40))
_SERIES = tuple(np.float32((-1) ** k / math.factorial(k)) for k in range(5, -1, -1))  # of exp(-x)


@inlined
def _squash(x: np.float32, scale: np.float32) -> np.float32:
    """The sigmoid at a `scale` of 1, and tanh at 2. Unlike the library's, it runs in vectors."""
    x *= scale
    x = _LIMIT if x > _LIMIT else -_LIMIT if x < -_LIMIT else x
    exponent = np.int32(np.float32(127.5) - x * (_ONE / _LN2))  # of exp(-x), as a float32 has it
    rest, series = x + (np.float32(exponent) - np.float32(127)) * _LN2, np.float32(1 / 720)
    for coefficient in _SERIES:
        series = series * rest + coefficient
    return scale / (_ONE + series * np.int32(exponent << 23).view(np.float32)) - (scale - _ONE)


@inlined
def step(
    size: int, inward: np.ndarray, onward: np.ndarray, state: np.ndarray, gates: np.ndarray
) -> None:
    """Move `state` on. Writes `gates [4 × size]`, which the gradient needs, and spoils `onward`."""
    lstm = len(state) > size
    second, new, last = gates[size:], gates[2 * size :], gates[3 * size :]
    for gate in range(3 + lstm):
        start = gate * size
        first, other, out = inward[start:], onward[start:], gates[start:]
        if gate == 2 and not lstm:  # the reset gate scales what the state adds
            for j in range(size):
                last[j] = other[j]
                other[j] *= gates[j]
        scale = _TWO if gate == 2 else _ONE
        for j in range(size):
            out[j] = _squash(first[j] + other[j], scale)
    if not lstm:
        for j in range(size):
            state[j] = new[j] + second[j] * (state[j] - new[j])
        return
    cell = state[size:]
    for j in range(size):
        cell[j] = second[j] * cell[j] + gates[j] * new[j]
    for j in range(size):
        state[j] = last[j] * _squash(cell[j], _TWO)


@inlined
def gru_back(
    gates: np.ndarray,
    before: np.ndarray,
    d_h: np.ndarray,
    carry: np.ndarray,
    d_inward: np.ndarray,
    d_onward: np.ndarray,
) -> None:
    """`carry` is the gradient that passes from state to state, and not through `onward`."""
    size = len(carry)
    keep, new, added = gates[size:], gates[2 * size :], gates[3 * size :]
    d_keep, d_new, d_added = d_inward[size:], d_inward[2 * size :], d_onward[2 * size :]
    for j in range(size):
        carry[j] += d_h[j]
    for j in range(size):
        d_new[j] = carry[j] * (_ONE - keep[j]) * (_ONE - new[j] * new[j])
    for j in range(size):
        d_keep[j] = carry[j] * (before[j] - new[j]) * keep[j] * (_ONE - keep[j])
    for j in range(size):
        d_inward[j] = d_new[j] * added[j] * gates[j] * (_ONE - gates[j])
    for j in range(size):
        d_added[j] = d_new[j] * gates[j]
    for j in range(2 * size):
        d_onward[j] = d_inward[j]
    for j in range(size):
        carry[j] *= keep[j]


@inlined
def lstm_back(
    gates: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    d_h: np.ndarray,
    carry: np.ndarray,
    d_gates: np.ndarray,
) -> None:
    """`carry` is the gradient of c. `d_gates` is that of `inward` and of `onward` alike."""
    size = len(carry)
    keep, new, show = gates[size:], gates[2 * size :], gates[3 * size :]
    d_keep, d_new, d_show = d_gates[size:], d_gates[2 * size :], d_gates[3 * size :]
    old, cell = before[size:], after[size:]
    for j in range(size):
        d_show[j] = _squash(cell[j], _TWO)
    for j in range(size):
        carry[j] += d_h[j] * show[j] * (_ONE - d_show[j] * d_show[j])
    for j in range(size):
        d_show[j] *= d_h[j] * show[j] * (_ONE - show[j])
    for j in range(size):
        d_gates[j] = carry[j] * new[j] * gates[j] * (_ONE - gates[j])
    for j in range(size):
        d_keep[j] = carry[j] * old[j] * keep[j] * (_ONE - keep[j])
    for j in range(size):
        d_new[j] = carry[j] * gates[j] * (_ONE - new[j] * new[j])
    for j in range(size):
        carry[j] *= keep[j]
