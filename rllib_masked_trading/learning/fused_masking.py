"""The fast case of `masking.categorical`, for a row in each lane.

`own` are the rows of the mask, and `here` the same ones among a block's outputs. `room` is from
`lanes.room`, with a vector for each action.
"""

import math

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.networks.fused import lanes
from rllib_masked_trading.networks.fused.lanes import Vector, keep, kept, take, where

ILLEGAL = -1e37  # as a logit. Unlike -inf, it can be multiplied by 0


@inlined
def rows_at(rows: np.ndarray, first: int, r: int, count: int) -> tuple[tuple, tuple]:
    """`here` and `own`, from row `r` of a block of `count` that begins at `rows[first]`."""
    return lanes.span(r, count), lanes.pick(rows, lanes.span(first + r, first + count))


@inlined
def softmax(
    logits: np.ndarray, here: tuple, mask: np.ndarray, own: tuple, scale: float, room: np.ndarray
) -> tuple[Vector, Vector]:
    """`normalise`, of `scale` × the legal logits."""
    lanes.take_all(logits, here, room)
    for a in range(len(room)):
        keep(room, a, where(take(mask, own, a) > 0, kept(room, a) * scale, -math.inf))
    return normalise(room)


@inlined
def normalise(room: np.ndarray) -> tuple[Vector, Vector]:
    """Turn the kept logits, which are -inf where masked, into z. That is 0 at its largest and
    `ILLEGAL` where masked, and p = exp(z) / total. Returns the total, and z's mean under p."""
    top = lanes.full(ILLEGAL)
    for a in range(len(room)):
        top = where(kept(room, a) > top, kept(room, a), top)
    total = weighted = lanes.full(0)
    for a in range(len(room)):
        z = lanes.clip(kept(room, a) - top, ILLEGAL, 0)
        keep(room, a, z)
        total, weighted = total + lanes.exp(z), weighted + lanes.exp(z) * z
    return total, weighted / total


@inlined
def greedy(room: np.ndarray, mask: np.ndarray, own: tuple) -> Vector:
    """The legal action whose kept score is highest. It is legal whatever the scores are, and 0 if
    none is."""
    best, top = lanes.full(-1), lanes.full(0)
    for a in range(len(room)):
        better = (take(mask, own, a) > 0) & ((best < 0) | (kept(room, a) > top))
        best, top = where(better, a, best), where(better, kept(room, a), top)
    return where(best < 0, 0, best)
