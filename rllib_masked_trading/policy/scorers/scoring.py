"""The scoring part of a decision: a network's values, and the greedy choice among them.

One row at a time and in a fixed order of additions, so that a backtest, `Policy.act` and a server
agree to the last bit whatever their batch sizes. A built-in network needs no torch, but for `set`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined
from rllib_masked_trading.compiled.pointers import address_of, call_at
from rllib_masked_trading.policy.scorers.encoders import ENCODERS, activate, affine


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


class Space(NamedTuple):
    """What `write_values` works in, so that a compiled loop need allocate nothing."""

    layers: np.ndarray
    encode: int  # the address of the encoder's code, or 0


class Perceptron(NamedTuple):
    """A `Scorer` that compiled loops can call, through `write_values`. It may follow an encoder.

    Its weights are flat: each layer's `[inputs, outputs]` matrix, then its biases. An ensemble's
    members have the same sizes, and their weights and supports follow one another.
    """

    weights: np.ndarray = np.zeros(0, np.float32)
    sizes: np.ndarray = np.zeros(0, np.int64)
    forecaster_weights: np.ndarray = np.zeros(0, np.float32)
    forecaster_sizes: np.ndarray = np.zeros(0, np.int64)  # empty without a forecaster
    tanh: bool = False
    dueling: bool = False  # the output has one more row of atoms, the last, for the state's value
    support: np.ndarray = np.zeros(0, np.float32)  # of C51; empty otherwise
    temperature: float = 1.0
    members: int = 1
    encoder: int = -1  # its place in `ENCODERS`
    encoder_weights: np.ndarray = np.zeros(0, np.float32)
    encoder_sizes: np.ndarray = np.zeros(0, np.int64)
    encoder_room: int = 0
    state_size: int = 0  # the members' states, side by side

    def values(self, observations: np.ndarray, masks: np.ndarray, state: np.ndarray) -> np.ndarray:
        if self.state_size and state.shape != (len(masks), self.state_size):  # nothing else checks
            raise ValueError(f"a state of shape {state.shape} does not fit the network")
        values, moved = np.empty(masks.shape), np.array(state, np.float32, order="C")
        _write_all_values(tuple(self), observations, masks, moved, tuple(self.new_space()), values)
        state[:] = moved
        return values

    def new_space(self) -> Space:
        room = self.encoder_room + sum(self.sizes.tolist() + self.forecaster_sizes.tolist())
        layers = np.empty(room, np.float32)
        if self.encoder < 0:
            return Space(layers, 0)
        encode = [*ENCODERS.values()][self.encoder].encode
        kinds = self.encoder_weights, self.encoder_sizes, self.tanh, layers, layers
        return Space(layers, address_of(encode, *kinds))


class Ensemble:
    """The mean of its members' values. Its state is theirs, side by side."""

    def __init__(self, members: Sequence[Scorer]) -> None:
        self.members, self.temperature = members, members[0].temperature
        self.state_size = sum(member.state_size for member in members)

    def values(self, observations: np.ndarray, masks: np.ndarray, state: np.ndarray) -> np.ndarray:
        total = np.zeros(masks.shape)
        for member, own in zip(self.members, np.split(state, len(self.members), 1), strict=True):
            total += member.values(observations, masks, own)
        return total / len(self.members)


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


@inlined
def _forward(weights: np.ndarray, sizes: np.ndarray, tanh: bool, space: np.ndarray) -> slice:
    """`space` begins with the input, and each layer follows the one before. Returns the last."""
    x, start, used = space[: sizes[0]], 0, sizes[0]
    for layer in range(1, len(sizes)):
        y = space[used : used + sizes[layer]]
        start = affine(weights, start, x, y)
        if layer < len(sizes) - 1:
            activate(y, tanh)
        x, used = y, used + len(y)
    return slice(used - len(x), used)


@inlined
def write_values(
    scorer: Perceptron,
    observation: np.ndarray,
    mask: np.ndarray,
    state: np.ndarray,
    space: Space,
    values: np.ndarray,
) -> None:
    """Logits or Q-values of every action: the mean over the members. Moves `state` on."""
    for action in range(len(mask)):
        values[action] = 0
    for member in range(scorer.members):
        _add_values(scorer, member, observation, mask, state, space, values)
    for action in range(len(mask)):
        values[action] /= scorer.members


@inlined
def _part(flat: np.ndarray, member: int, members: int) -> slice:
    size = len(flat) // members
    return slice(member * size, (member + 1) * size)


@inlined
def _add_values(
    scorer: Perceptron,
    member: int,
    observation: np.ndarray,
    mask: np.ndarray,
    state: np.ndarray,
    room: Space,
    values: np.ndarray,
) -> None:
    """The mask enters the dueling mean only."""
    members, space = scorer.members, room.layers
    for i in range(len(observation)):
        space[i] = observation[i]
    if len(scorer.forecaster_sizes):
        weights = scorer.forecaster_weights[_part(scorer.forecaster_weights, member, members)]
        forecast = space[_forward(weights, scorer.forecaster_sizes, scorer.tanh, space)]
        for i in range(len(forecast)):
            space[len(observation) + i] = forecast[i]
    if room.encode:
        weights = scorer.encoder_weights[_part(scorer.encoder_weights, member, members)]
        own = state[_part(state, member, members)]
        call_at(room.encode, (weights, scorer.encoder_sizes, scorer.tanh, own, space))
    weights = scorer.weights[_part(scorer.weights, member, members)]
    output = space[_forward(weights, scorer.sizes, scorer.tanh, space)]
    support = scorer.support[_part(scorer.support, member, members)]
    actions, atoms = len(mask), max(len(support), 1)
    if scorer.dueling:
        for atom in range(atoms):
            total, legal = 0.0, 0
            for action in range(actions):
                if mask[action]:
                    total, legal = total + output[action * atoms + atom], legal + 1
            shift = output[actions * atoms + atom] - total / max(legal, 1)
            for action in range(actions):
                output[action * atoms + atom] += shift
    for action in range(actions):
        if atoms == 1:
            values[action] += output[action]
        else:
            logits = output[action * atoms : (action + 1) * atoms]
            top, mass, moment = logits[0], 0.0, 0.0
            for atom in range(atoms):
                top = max(top, logits[atom])
            for atom in range(atoms):
                weight = math.exp(logits[atom] - top)
                mass, moment = mass + weight, moment + weight * support[atom]
            values[action] += moment / mass


@inlined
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


@compiled(allocates=False)
def _write_all_values(
    fields: tuple,
    observations: np.ndarray,
    masks: np.ndarray,
    states: np.ndarray,
    room: tuple,
    values: np.ndarray,
) -> None:
    scorer, space = Perceptron(*fields), Space(*room)  # Numba is slower to recognise named tuples
    for i in range(len(masks)):
        write_values(scorer, observations[i], masks[i], states[i], space, values[i])


@compiled
def _choose_all(values: np.ndarray, masks: np.ndarray, temperature: float) -> Scored:
    actions, scores = np.empty(len(masks), np.int64), np.empty(masks.shape)
    for i in range(len(masks)):
        actions[i] = choose(values[i], masks[i], temperature, scores[i])
    return Scored(actions, scores, values)
