"""A trained network's greedy decision, in compiled scalar code.

One row at a time and in a fixed order of additions, so that a backtest, `Policy.act` and a server
agree to the last bit whatever their batch sizes, and none of them needs torch.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.market.ledger import toward_flat

ACTIVATIONS = ("relu", "tanh")


class Scorer(NamedTuple):
    """A network as flat arrays. Each layer is its `[inputs, outputs]` weights, then its biases."""

    weights: np.ndarray
    sizes: np.ndarray
    forecaster_weights: np.ndarray
    forecaster_sizes: np.ndarray  # empty without a forecaster
    tanh: bool
    dueling: bool  # the output has one more row of atoms, the last, for the state's value
    support: np.ndarray  # of C51; empty otherwise
    temperature: float  # 1 for a policy network


@register_jitable
def _perceptron(weights: np.ndarray, sizes: np.ndarray, tanh: bool, x: np.ndarray) -> np.ndarray:
    start = 0
    for layer in range(1, len(sizes)):
        inputs, outputs = sizes[layer - 1], sizes[layer]
        stop = start + inputs * outputs
        matrix = weights[start:stop].reshape(inputs, outputs)
        y = weights[stop : stop + outputs].copy()
        for i in range(inputs):
            value, row = x[i], matrix[i]
            for j in range(outputs):
                y[j] += value * row[j]
        if layer < len(sizes) - 1:
            for j in range(outputs):
                y[j] = math.tanh(y[j]) if tanh else max(y[j], 0)
        x, start = y, stop + outputs
    return x


@register_jitable
def action_values(scorer: Scorer, observation: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Logits or Q-values of every action. The mask enters the dueling mean only."""
    x = observation.copy()
    if len(scorer.forecaster_sizes):
        forecast = _perceptron(scorer.forecaster_weights, scorer.forecaster_sizes, scorer.tanh, x)
        x = np.append(x, forecast)
    output = _perceptron(scorer.weights, scorer.sizes, scorer.tanh, x)
    actions, atoms = len(mask), max(len(scorer.support), 1)
    if scorer.dueling:
        for atom in range(atoms):
            total, legal = 0.0, 0
            for action in range(actions):
                if mask[action]:
                    total, legal = total + output[action * atoms + atom], legal + 1
            shift = output[actions * atoms + atom] - total / max(legal, 1)
            for action in range(actions):
                output[action * atoms + atom] += shift
    values = np.empty(actions)
    for action in range(actions):
        values[action] = output[action]
        if atoms > 1:
            logits = output[action * atoms : (action + 1) * atoms]
            top, mass, moment = logits.max(), 0.0, 0.0
            for atom in range(atoms):
                weight = math.exp(logits[atom] - top)
                mass, moment = mass + weight, moment + weight * scorer.support[atom]
            values[action] = moment / mass
    return values


@register_jitable
def choose(values: np.ndarray, mask: np.ndarray, temperature: float, scores: np.ndarray) -> int:
    """The best legal action. Writes the softmax over legal actions to `scores`."""
    best = -1
    for action in range(len(mask)):
        if mask[action] and (best < 0 or values[action] > values[best]):
            best = action
    total = 0.0
    for action in range(len(mask)):
        gap = (values[action] - values[best]) / temperature
        scores[action] = math.exp(gap) if mask[action] else 0.0
        total += scores[action]
    for action in range(len(mask)):
        scores[action] /= total
    return best


@register_jitable
def gate(action: int, confidence: float, threshold: float, level: float, levels: np.ndarray) -> int:
    """Turn an unsure action that adds exposure into a hold. `levels` holds LEVEL records."""
    if confidence >= threshold or toward_flat(level, levels[action].value):
        return action
    for hold in range(len(levels)):
        if levels[hold].value == level:
            return hold
    return action


@compiled
def score_batch(
    scorer: Scorer, observations: np.ndarray, masks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Greedy actions `[N]`, scores `[N, A]` and raw values `[N, A]`. No mask may be empty."""
    actions = np.empty(len(masks), np.int64)
    scores, values = np.empty(masks.shape), np.empty(masks.shape)
    for i in range(len(masks)):
        values[i] = action_values(scorer, observations[i], masks[i])
        actions[i] = choose(values[i], masks[i], scorer.temperature, scores[i])
    return actions, scores, values
