"""The fast case of `policy_loss` and of the critic's loss: each is one compiled call, from the
rows' observations to the gradient of a perceptron's weights."""

import math
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined, shared
from rllib_masked_trading.networks.fused import ROWS, Fused, Passes, backward_block, forward_block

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


class Coefficients(NamedTuple):
    clip: np.float32  # 0 for A2C
    entropy: np.float32
    kl: np.float32
    share: np.float32  # of one row in the mean


@inlined
def _exp(x: np.float32) -> np.float32:
    """Of x ≤ 0, as 2ⁿ × a Taylor series. Unlike the library's, a loop of it runs in vectors."""
    n = np.int32(x * np.float32(1 / _LN2) - np.float32(0.5)) if x > _UNDERFLOW else np.int32(0)
    f = x - np.float32(n) * np.float32(_LN2)
    series = _ONE + f * np.float32(1 / 7)
    for k in (6, 5, 4, 3, 2, 1):
        series = _ONE + f * np.float32(1 / k) * series
    return _ZERO if x <= _UNDERFLOW else series * np.int32((n + 127) << 23).view(np.float32)


@shared
def masked_exp(
    logits: np.ndarray, mask: np.ndarray, rows: np.ndarray, first: int, count: int, e: np.ndarray
) -> None:
    """The first half of a block's softmax. Each row of `logits` gets a largest value of 0, and
    `ILLEGAL` where it is masked; `e` gets their exp. A branch on the mask would be mispredicted."""
    for r in range(count):
        top = ILLEGAL
        for a in range(mask.shape[1]):
            logits[r, a] += _PENALTY[np.uint8(mask[rows[first + r], a])]
            top = logits[r, a] if logits[r, a] > top else top
        for a in range(mask.shape[1]):
            shifted = logits[r, a] - top
            logits[r, a] = ILLEGAL if shifted < ILLEGAL else shifted
    source, target = logits.flat, e.flat
    for i in range(count * logits.shape[1]):
        target[i] = _exp(source[i])


@compiled(allocates=False)
def _policy_gradient(
    given: tuple, columns: tuple, rows: np.ndarray, numbers: tuple, measure: bool, e: np.ndarray
) -> tuple[float, float, float, float]:
    """Returns the sums of `POLICY_METRICS`. The KL counts only if told to `measure` it."""
    passes, drawn, coeff = Passes(*given), Drawn(*columns), Coefficients(*numbers)
    z, actions = passes.outputs, drawn.mask.shape[1]
    losses = entropies = kl = clipped = 0.0
    for first in range(0, len(rows), ROWS):
        count = forward_block(passes, drawn.features, rows, first)
        masked_exp(z, drawn.mask, rows, first, count, e)
        for r in range(count):
            row = rows[first + r]
            total = mean = _ZERO
            for a in range(actions):  # e is exactly 0 where illegal, and so is each term below
                total += e[r, a]
                mean += e[r, a] * z[r, a]
            log_total, mean = math.log(total), mean / total
            entropies += log_total - mean  # type: ignore[assignment]

            action, d_taken = drawn.action[row], drawn.advantage[row]
            if coeff.clip == 0:
                losses -= d_taken * (z[r, action] - log_total)
            else:
                ratio = math.exp(z[r, action] - log_total - drawn.log_p[row, action])
                d_taken *= ratio
                if abs(ratio - _ONE) > coeff.clip:
                    clipped += 1
                    held = (_ONE + math.copysign(coeff.clip, ratio - _ONE)) * drawn.advantage[row]
                    if held < d_taken:
                        losses, d_taken = losses - held, _ZERO
                losses -= d_taken

            for a in range(actions):  # the formulas are in `policy_loss`
                d = e[r, a] / total * (d_taken + coeff.kl + coeff.entropy * (z[r, a] - mean))
                if measure:
                    old = ILLEGAL if drawn.log_p[row, a] < ILLEGAL else drawn.log_p[row, a]
                    old_p = _exp(old)
                    kl += old_p * (old - z[r, a] + log_total)
                    d -= coeff.kl * old_p
                z[r, a] = d * coeff.share
            z[r, action] -= d_taken * coeff.share
        backward_block(passes, count)
    return losses, entropies, kl, clipped


@compiled(allocates=False)
def _value_gradient(
    given: tuple, features: np.ndarray, target: np.ndarray, rows: np.ndarray, slope: float
) -> float:
    """Returns the sum of the squared errors."""
    passes, squares = Passes(*given), 0.0
    for first in range(0, len(rows), ROWS):
        count = forward_block(passes, features, rows, first)
        for r in range(count):
            error = passes.outputs[r, 0] - target[rows[first + r]]
            passes.outputs[r, 0] = error * slope
            squares += error * error
        backward_block(passes, count)
    return squares


def policy_gradient(
    actor: Fused,
    drawn: Drawn,
    rows: np.ndarray,
    coefficients: tuple[float | None, float, float],
    measure: bool,
) -> dict[str, float]:
    """`coefficients` are `policy_loss`'s last three arguments. Returns its metrics."""
    clip, entropy, kl = coefficients
    share = 1 / max(len(rows), 1)
    numbers = tuple(map(np.float32, (clip or 0, entropy, kl, share)))

    def loss(_: int, passes: tuple, own: np.ndarray) -> tuple[float, ...]:
        e = np.empty_like(Passes(*passes).outputs)
        return _policy_gradient(passes, tuple(drawn), own, numbers, measure or bool(kl), e)

    sums = zip(*actor.differentiate(rows, loss), strict=True)
    names = POLICY_METRICS if clip else POLICY_METRICS[:2]
    return {name: sum(parts) * share for name, parts in zip(names, sums, strict=False)}


def value_gradient(
    critic: Fused, features: np.ndarray, target: np.ndarray, rows: np.ndarray, coefficient: float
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
