"""One step of a GRU or an LSTM for one row, as torch defines them, and its gradient.

`inward` is the input's product with its weights, `onward` that of the state, each with its bias.
The state is h, and for an LSTM then c. Each of these arrays is some parts of `size` numbers, and
`at` picks the same lanes of any part.
"""

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.networks.fused import lanes
from rllib_masked_trading.networks.fused.lanes import LANES, Vector, sigmoid, tanh

At = tuple[int, int]  # the first lane's place in a part, and `size`


@inlined
def _get(array: np.ndarray, part: int, at: At) -> Vector:
    return lanes.load(array, part * at[1] + at[0], at[1] - at[0])


@inlined
def _set(array: np.ndarray, part: int, at: At, x: Vector) -> None:
    lanes.store(array, part * at[1] + at[0], at[1] - at[0], x)


@inlined
def _parts(array: np.ndarray, at: At) -> tuple[Vector, ...]:
    return _get(array, 0, at), _get(array, 1, at), _get(array, 2, at), _get(array, 3, at)


@inlined
def _set_parts(array: np.ndarray, at: At, parts: tuple) -> None:
    for part in range(len(parts)):
        _set(array, part, at, parts[part])


@inlined
def step(
    size: int, inward: np.ndarray, onward: np.ndarray, state: np.ndarray, gates: np.ndarray
) -> None:
    """Move `state` on. Writes `gates [4 × size]`, which the gradient needs."""
    for first in range(0, size, LANES):
        at = first, size
        gate = sigmoid(_get(inward, 0, at) + _get(onward, 0, at))
        keep = sigmoid(_get(inward, 1, at) + _get(onward, 1, at))
        if len(state) > size:  # an LSTM, whose first gate lets the new values in
            new = tanh(_get(inward, 2, at) + _get(onward, 2, at))
            show = sigmoid(_get(inward, 3, at) + _get(onward, 3, at))
            cell = keep * _get(state, 1, at) + gate * new
            _set_parts(state, at, (show * tanh(cell), cell))
            _set_parts(gates, at, (gate, keep, new, show))
        else:  # a GRU, whose first gate scales what the state adds
            added = _get(onward, 2, at)
            new = tanh(_get(inward, 2, at) + gate * added)
            _set(state, 0, at, new + keep * (_get(state, 0, at) - new))
            _set_parts(gates, at, (gate, keep, new, added))


@inlined
def step_back(
    gates: np.ndarray, states: tuple, d_hs: tuple, carry: np.ndarray, d_products: tuple
) -> None:
    """Write the gradients of `inward` and `onward`, from the two parts of that of h.

    `states` are before and after the step. `carry` is the gradient that passes from state to state
    and not through `onward`: an LSTM's is that of c.
    """
    (before, after), (d_inward, d_onward), size = states, d_products, len(carry)
    for first in range(0, size, LANES):
        at = first, size
        gate, keep, new, last = _parts(gates, at)
        d_h, d = _get(d_hs[0], 0, at) + _get(d_hs[1], 0, at), _get(carry, 0, at)
        if len(before) > size:
            shown = tanh(_get(after, 1, at))
            d += d_h * last * (1 - shown * shown)
            d_gates = (
                d * new * gate * (1 - gate),
                d * _get(before, 1, at) * keep * (1 - keep),
                d * gate * (1 - new * new),
                d_h * shown * last * (1 - last),
            )
            _set_parts(d_inward, at, d_gates)
            _set_parts(d_onward, at, d_gates)
        else:
            d += d_h
            d_new = d * (1 - keep) * (1 - new * new)
            d_gate = d_new * last * gate * (1 - gate)
            d_keep = d * (_get(before, 0, at) - new) * keep * (1 - keep)
            _set_parts(d_inward, at, (d_gate, d_keep, d_new))
            _set_parts(d_onward, at, (d_gate, d_keep, d_new * gate))
        _set(carry, 0, at, d * keep)
