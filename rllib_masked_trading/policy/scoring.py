"""The scoring part of a decision: a network's values, and the greedy choice among them.

One row at a time and in a fixed order of additions, so that a backtest, `Policy.act` and a server
agree to the last bit whatever their batch sizes. A perceptron needs no torch.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
from numba.extending import register_jitable

from rllib_masked_trading.compiled import compiled


class Scorer(Protocol):
    """A trained network, as the decision step uses it."""

    @property
    def state_size(self) -> int:
        """How many numbers it carries from bar to bar for an account. They start at 0."""

    @property
    def temperature(self) -> float:
        """Of the softmax that gives its confidence: 1 for a policy network."""

    def values(self, observations: np.ndarray, masks: np.ndarray, state: np.ndarray) -> np.ndarray:
        """float64 `[N, A]` logits or Q-values, from float32 `[N, size]` and bool `[N, A]`.

        Moves `state` (float32 `[N, state_size]`) on in place. No row's result may depend on the
        other rows, even in its last bit.
        """


class Perceptron(NamedTuple):
    """A `Scorer` that compiled loops can call, through `action_values`.

    Its weights are flat: each layer's `[inputs, outputs]` matrix, then its biases.
    """

    weights: np.ndarray = np.zeros(0, np.float32)
    sizes: np.ndarray = np.zeros(0, np.int64)
    forecaster_weights: np.ndarray = np.zeros(0, np.float32)
    forecaster_sizes: np.ndarray = np.zeros(0, np.int64)  # empty without a forecaster
    tanh: bool = False
    dueling: bool = False  # the output has one more row of atoms, the last, for the state's value
    support: np.ndarray = np.zeros(0, np.float32)  # of C51; empty otherwise
    temperature: float = 1.0

    @property
    def state_size(self) -> int:
        return 0

    def values(self, observations: np.ndarray, masks: np.ndarray, state: np.ndarray) -> np.ndarray:
        return _values_of_all(self, observations, masks)


class Scored(NamedTuple):
    actions: np.ndarray  # [N], greedy
    scores: np.ndarray  # [N, A]: the softmax over legal actions
    values: np.ndarray  # [N, A]


def score_batch(
    scorer: Scorer, observations: np.ndarray, masks: np.ndarray, state: np.ndarray | None = None
) -> Scored:
    """For ready observations, from a new state unless one is given. No mask may be empty."""
    if state is None:
        state = np.zeros((len(masks), scorer.state_size), np.float32)
    return _choose_all(scorer.values(observations, masks, state), masks, scorer.temperature)


@register_jitable
def _forward(weights: np.ndarray, sizes: np.ndarray, tanh: bool, x: np.ndarray) -> np.ndarray:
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
def action_values(scorer: Perceptron, observation: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Logits or Q-values of every action. The mask enters the dueling mean only."""
    x = observation.copy()
    if len(scorer.forecaster_sizes):
        forecast = _forward(scorer.forecaster_weights, scorer.forecaster_sizes, scorer.tanh, x)
        x = np.append(x, forecast)
    output = _forward(scorer.weights, scorer.sizes, scorer.tanh, x)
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


@compiled
def _values_of_all(scorer: Perceptron, observations: np.ndarray, masks: np.ndarray) -> np.ndarray:
    values = np.empty(masks.shape)
    for i in range(len(masks)):
        values[i] = action_values(scorer, observations[i], masks[i])
    return values


@compiled
def _choose_all(values: np.ndarray, masks: np.ndarray, temperature: float) -> Scored:
    actions, scores = np.empty(len(masks), np.int64), np.empty(masks.shape)
    for i in range(len(masks)):
        actions[i] = choose(values[i], masks[i], temperature, scores[i])
    return Scored(actions, scores, values)
