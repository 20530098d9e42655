"""The fast case of `optimizer.py`, on the CPU."""

import math

import numpy as np

from rllib_masked_trading.compiled import compiled

BETAS = (0.9, 0.999)
TINY = 1e-30  # a dead unit's moments would decay into subnormal floats, which are very slow


@compiled(allocates=False, reorders=True)
def adam_step(
    weights: np.ndarray, state: np.ndarray, clip: float, size: float, floor: float
) -> None:
    """`state` is the gradient and its two moments."""
    square = np.float32(0)
    for i in range(len(weights)):
        square += state[0, i] * state[0, i]
    norm = math.sqrt(square)
    kept = np.float32(1 if norm <= clip else clip / norm)
    for i in range(len(weights)):
        state[0, i] = gradient = state[0, i] * kept
        mean = np.float32(BETAS[0]) * state[1, i] + np.float32(1 - BETAS[0]) * gradient
        square = np.float32(BETAS[1]) * state[2, i] + np.float32(1 - BETAS[1]) * gradient * gradient
        state[1, i] = mean = np.float32(TINY) if abs(mean) < TINY else mean
        state[2, i] = square = np.float32(TINY) if square < TINY else square
        weights[i] -= np.float32(size) * mean / (math.sqrt(square) + np.float32(floor))


@compiled(allocates=False)
def blend(target: np.ndarray, weights: np.ndarray, share: float) -> None:
    for i in range(len(target)):
        target[i] += np.float32(share) * (weights[i] - target[i])


@compiled(allocates=False, reorders=True)
def shrink(weight: np.ndarray, step: float, unused: np.ndarray) -> None:
    for i in unused:
        for j in range(weight.shape[1]):
            weight[i, j] = 0
    for i in range(weight.shape[0]):
        square = np.float32(0)
        for j in range(weight.shape[1]):
            square += weight[i, j] * weight[i, j]
        norm = math.sqrt(square)
        kept = np.float32(0 if norm <= step else 1 - step / norm)
        for j in range(weight.shape[1]):
            weight[i, j] *= kept
