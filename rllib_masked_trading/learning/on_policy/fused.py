"""The fast case of `policy_loss` and of the critic's loss: each is one compiled call, from the
rows' observations to the gradient of the weights of a perceptron or a set network."""

import math
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined, shared
from rllib_masked_trading.networks.fused import blocks
from rllib_masked_trading.networks.fused.passes import ROWS, Fused
from rllib_masked_trading.networks.fused.prefetch import prefetch
from rllib_masked_trading.networks.fused.sets import FusedSet

POLICY_METRICS = ("policy_loss", "entropy", "kl", "clip_fraction")
ILLEGAL = np.float32(-1e37)  # as a logit. Unlike -inf, it can be multiplied by 0
_ZERO, _ONE, _LN2 = np.float32(0), np.float32(1), math.log(2)
_PENALTY = np.array([-np.inf, 0], np.float32)
_UNDERFLOW = np.float32(-60)  # smaller probabilities are 0, or gradients would be subnormal


class Drawn(NamedTuple):
    """With a row for each step."""

    features: np.ndarray
    mask: np.ndarray
    action: np.ndarray
    log_p: np.ndarray
    advantage: np.ndarray
    guide: np.ndarray


class Coefficients(NamedTuple):
    clip: np.float32  # 0 for A2C
    entropy: np.float32
    kl: np.float32
    share: np.float32  # of one row in the mean


@inlined
def _exp(x: np.float32) -> np.float32:
    """2ⁿ × a Taylor series, up to x = 60. Unlike the library's, a loop of it runs in vectors."""
    x = -_UNDERFLOW if x > -_UNDERFLOW else x
    above = x * np.float32(1 / _LN2) + np.float32(127.5) if x > _UNDERFLOW else np.float32(127)
    n = np.int32(np.int32(above) - 127)
    f = x - np.float32(n) * np.float32(_LN2)
    series = _ONE + f * np.float32(1 / 7)
    for k in (6, 5, 4, 3, 2, 1):
        series = _ONE + f * np.float32(1 / k) * series
    return _ZERO if x <= _UNDERFLOW else series * np.int32((n + 127) << 23).view(np.float32)


class Softmax(NamedTuple):
    """Of a block. A column for each row, so that loops over the rows run in vectors."""

    z: np.ndarray  # [A, ROWS]: logits, with a largest of 0, and `ILLEGAL` where they are masked
    e: np.ndarray  # [A, ROWS]: their exp, which is exactly 0 where they are masked
    total: np.ndarray  # [ROWS]: the sum of e
    mean: np.ndarray  # [ROWS]: of z, under the policy


def softmax_room(actions: int) -> tuple:
    return *np.zeros((2, actions, ROWS), np.float32), *np.zeros((2, ROWS), np.float32)


@shared
def masked_softmax(
    logits: np.ndarray, mask: np.ndarray, rows: np.ndarray, first: int, count: int, out: Softmax
) -> None:
    """A branch on the mask would be mispredicted."""
    z, e, total, mean = out
    top = mean
    for r in range(count):
        top[r] = ILLEGAL
    for a in range(len(z)):
        for r in range(count):
            z[a, r] = logits[r, a] + _PENALTY[np.uint8(mask[np.uint64(rows[first + r]), a])]
        for r in range(count):
            top[r] = z[a, r] if z[a, r] > top[r] else top[r]
    for a in range(len(z)):
        for r in range(count):
            shifted = z[a, r] - top[r]
            z[a, r] = shifted = ILLEGAL if shifted < ILLEGAL else shifted
            e[a, r] = _exp(shifted)
    for r in range(count):
        total[r] = mean[r] = _ZERO
    for a in range(len(z)):
        for r in range(count):
            total[r] += e[a, r]
            mean[r] += e[a, r] * z[a, r]
    for r in range(count):
        mean[r] /= total[r]


@compiled(allocates=False)
def _choices(
    mask: np.ndarray, advantage: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> tuple[int, float]:
    """Write the `rows` that have several legal actions. Returns their count, and the sum of the
    others' advantages."""
    count, forced = 0, 0.0
    for row in rows:
        legal = 0
        for a in range(mask.shape[1]):
            legal += mask[np.uint64(row), a]
        out[count] = row
        count += legal != 1
        forced += advantage[np.uint64(row)] * (legal == 1)
    return count, forced


@compiled(allocates=False)
def _policy_gradient(
    given: tuple, columns: tuple, rows: np.ndarray, numbers: tuple, measure: bool, room: tuple
) -> tuple[float, float, float, float]:
    """Returns the sums of `POLICY_METRICS`, if told to `measure` them. What reads a row's own
    memory is kept apart from the arithmetic, whose loops then run in vectors."""
    passes, drawn, coeff = blocks.passes_of(given), Drawn(*columns), Coefficients(*numbers)
    softmax, own = Softmax(*room[0]), room[2]
    log_total, old, ratio, advantage, d_taken, kl = room[1]
    (z, e, total, mean), outputs = softmax, passes.outputs
    losses = entropies = divergence = clipped = 0.0
    guided = drawn.guide.shape[1] > 0
    pull = coeff.kl + (_ONE if guided else _ZERO)
    low, high = _ONE - coeff.clip, _ONE + coeff.clip
    first = 0
    while first < len(rows):
        for r in range(min(ROWS, len(rows) - first)):  # they arrive during the pass
            own[r] = row = rows[first + r]
            prefetch(drawn.mask, row * len(z))
            prefetch(drawn.log_p, row * len(z))
            prefetch(drawn.guide, row * drawn.guide.shape[1])
            prefetch(drawn.action, row)
            prefetch(drawn.advantage, row)
        count = blocks.forward(passes, drawn.features, rows, first)
        masked_softmax(outputs, drawn.mask, rows, first, count, softmax)
        for r in range(count):
            action = np.uint64(drawn.action[own[r]])
            d_taken[r] = advantage[r] = drawn.advantage[own[r]]
            old[r] = z[action, r] - (drawn.log_p[own[r], action] if coeff.clip else _ZERO)
        for r in range(count if coeff.clip else 0):
            ratio[r] = _exp(old[r]) / total[r]
        for r in range(count if coeff.clip else 0):
            free = ratio[r] * advantage[r]
            d_taken[r] = _ZERO if min(max(ratio[r], low), high) * advantage[r] < free else free
        for r in range(count * measure):
            log_total[r], kl[r] = math.log(total[r]), 0
            entropies += log_total[r] - mean[r]
            if coeff.clip:
                near = min(max(ratio[r], low), high)
                losses -= min(ratio[r] * advantage[r], near * advantage[r])
                clipped += near != ratio[r]
            else:
                losses -= advantage[r] * (old[r] - log_total[r])

        for a in range(len(z)):  # the formulas are in `policy_loss`
            for r in range(count):
                e[a, r] *= (d_taken[r] + pull + coeff.entropy * (z[a, r] - mean[r])) / total[r]
            if measure and coeff.clip:
                for r in range(count):
                    old[r] = drawn.log_p[own[r], a]
                for r in range(count):
                    old[r] = log_p = ILLEGAL if old[r] < ILLEGAL else old[r]
                    ratio[r] = _exp(log_p)
                for r in range(count):
                    kl[r] += ratio[r] * (old[r] - z[a, r] + log_total[r])
                for r in range(count):
                    e[a, r] -= coeff.kl * ratio[r]
            for r in range(count):
                outputs[r, a] = (
                    e[a, r] - (drawn.guide[own[r], a] if guided else _ZERO)
                ) * coeff.share
        for r in range(count):
            outputs[r, np.uint64(drawn.action[own[r]])] -= d_taken[r] * coeff.share
            divergence += kl[r]
        blocks.backward(passes, count)
        first += count
    return losses, entropies, divergence, clipped


@compiled(allocates=False)
def _value_gradient(
    given: tuple, features: np.ndarray, target: np.ndarray, rows: np.ndarray, slope: float
) -> float:
    """Returns the sum of the squared errors."""
    passes, squares, first = blocks.passes_of(given), 0.0, 0
    while first < len(rows):
        for r in range(first, min(first + ROWS, len(rows))):  # they arrive during the pass
            prefetch(target, rows[r])
        count = blocks.forward(passes, features, rows, first)
        for r in range(count):
            error = passes.outputs[r, 0] - target[rows[first + r]]
            passes.outputs[r, 0] = error * slope
            squares += error * error
        blocks.backward(passes, count)
        first += count
    return squares


def policy_gradient(
    actor: Fused | FusedSet,
    drawn: Drawn,
    rows: np.ndarray,
    coefficients: tuple[float | None, float, float],
    measure: bool,
) -> dict[str, float]:
    """`coefficients` are `policy_loss`'s last three arguments. Returns its metrics, if told to
    `measure` them."""
    clip, entropy, kl = coefficients
    share = 1 / max(len(rows), 1)
    numbers = tuple(map(np.float32, (clip or 0, entropy, kl, share)))

    def loss(_: int, passes: tuple, own: np.ndarray) -> tuple[float, ...]:
        each = tuple(np.zeros((6, ROWS), np.float32))
        room = softmax_room(drawn.mask.shape[1]), each, np.empty(ROWS, np.uint64)
        return _policy_gradient(passes, tuple(drawn), own, numbers, measure or bool(kl), room)

    # A forced move has a ratio of 1 and no gradient, so it needs no pass through the network.
    count, forced = _choices(drawn.mask, drawn.advantage, rows, free := np.empty_like(rows))
    unmoved = (-forced if clip else 0, 0, 0, 0)
    sums = zip(*actor.differentiate(free[:count], loss), unmoved, strict=True)
    names = POLICY_METRICS[: 4 if clip else 2] if measure else ()
    return {name: sum(parts) * share for name, parts in zip(names, sums, strict=False)}


def value_gradient(
    critic: Fused | FusedSet,
    features: np.ndarray,
    target: np.ndarray,
    rows: np.ndarray,
    coefficient: float,
) -> float:
    """Of `coefficient` times the mean squared error. Returns that mean."""
    share = 1 / max(len(rows), 1)
    slope = 2 * coefficient * share
    squares = critic.differentiate(
        rows, lambda _, passes, own: _value_gradient(passes, features, target, own, slope)
    )
    return sum(squares) * share


@compiled(allocates=False)
def carry_back(estimate: np.ndarray, carry: np.ndarray) -> None:
    """The recursion of `advantages`, in place. Both are `[T, N]`."""
    for t in range(len(estimate) - 2, -1, -1):
        for env in range(estimate.shape[1]):
            estimate[t, env] += carry[t, env] * estimate[t + 1, env]
