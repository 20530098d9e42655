"""The fast case of `policy_loss` and of the critic's loss: each is one compiled call, from the
rows' observations to the gradient of the weights of a perceptron or a set network."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rllib_masked_trading.compiled import compiled, shared
from rllib_masked_trading.compiled.hints import prefetch
from rllib_masked_trading.learning.fused_masking import ILLEGAL, normalise, rows_at
from rllib_masked_trading.networks.fused import blocks, lanes
from rllib_masked_trading.networks.fused.lanes import LANES, LINE, keep, kept, where
from rllib_masked_trading.networks.fused.passes import Fused
from rllib_masked_trading.networks.fused.sets import FusedSet
from rllib_masked_trading.networks.fused.workspace import ROWS

POLICY_METRICS = ("policy_loss", "entropy", "kl", "clip_fraction")
# A step's numbers lie side by side, or each would miss the cache. From `_LOG_P` on, there come
# each action's log p, which is -inf only if it was illegal, and then any guide's probabilities.
_ACTION, _ADVANTAGE, _LOG_P = range(3)


@compiled(allocates=False)
def _pack(columns: tuple, steps: np.ndarray, forced: np.ndarray) -> None:
    """Also writes whether each row has but one legal action."""
    mask, action, log_p, advantage, guide = columns
    for row in range(len(mask)):
        steps[row, _ACTION], steps[row, _ADVANTAGE], legal = action[row], advantage[row], 0
        for a in range(mask.shape[1]):
            steps[row, _LOG_P + a] = max(log_p[row, a], ILLEGAL) if mask[row, a] else -math.inf
            legal += mask[row, a]
        for a in range(guide.shape[1]):
            steps[row, _LOG_P + mask.shape[1] + a] = guide[row, a]
        forced[row] = legal == 1


@shared
def _policy_loss(
    logits: np.ndarray, steps: np.ndarray, rows: np.ndarray, numbers: tuple, out: tuple
) -> None:
    """`policy_loss`, which has the formulas. Turns the `logits [rows, A]` into their gradient, and
    adds to the `sums` of `POLICY_METRICS` if there are any.

    `clip` is 0 for A2C, and `share` is that of one row in the mean.
    """
    (clip, entropy_coeff, kl_coeff, share), (sums, room, step) = numbers, out
    guided, measure = len(step) > _LOG_P + len(room), len(sums) > 0
    for r in range(0, len(rows), LANES):
        here, own = rows_at(rows, 0, r, len(rows))
        lanes.take_all(steps, own, step)
        lanes.take_all(logits, here, room)
        for a in range(len(room)):
            keep(room, a, where(kept(step, _LOG_P + a) == -math.inf, -math.inf, kept(room, a)))
        total, mean = normalise(room)
        action, advantage = kept(step, _ACTION), kept(step, _ADVANTAGE)
        log_total = lanes.log(total) if measure else total
        taken = before = kl = clipped = lanes.full(0)
        for a in range(len(room)):
            taken = where(action == a, kept(room, a), taken)
            before = where(action == a, kept(step, _LOG_P + a), before)
        gain, d_taken = advantage * (taken - log_total), advantage
        if clip:
            ratio = lanes.exp(taken - before) / total
            near, free = lanes.clip(ratio, 1 - clip, 1 + clip), ratio * advantage
            held, clipped = near * advantage < free, where(near == ratio, 0, 1)
            gain, d_taken = where(held, near * advantage, free), where(held, 0, free)
        for a in range(len(room)):
            z = kept(room, a)
            pull = d_taken + kl_coeff + int(guided) + entropy_coeff * (z - mean)
            d = lanes.exp(z) / total * pull - where(action == a, d_taken, 0)
            if guided:
                d -= kept(step, _LOG_P + len(room) + a)
            if measure and clip:
                old = lanes.clip(kept(step, _LOG_P + a), ILLEGAL, 0)
                kl += lanes.exp(old) * (old - z + log_total)
                d -= kl_coeff * lanes.exp(old)
            lanes.put(logits, here, a, d * share)
        metrics = (0 - gain, log_total - mean, kl, clipped)
        for i in range(len(sums)):
            sums[i] += lanes.total(metrics[i], len(rows) - r)


@compiled(allocates=False)
def _policy_gradient(
    given: tuple, steps: np.ndarray, rows: np.ndarray, numbers: tuple, out: tuple
) -> None:
    passes, features, first = blocks.passes_of(given[0]), given[1], 0
    while first < len(rows):
        count = blocks.forward(passes, features, rows, first)
        _policy_loss(passes.outputs, steps, rows[first : first + count], numbers, out)
        for row in rows[first + count : first + count + ROWS]:  # they arrive during the pass
            prefetch(steps, row)
        blocks.backward(passes, count)
        first += count


@compiled(allocates=False)
def _logits_gradient(
    logits: np.ndarray, steps: np.ndarray, rows: np.ndarray, numbers: tuple, out: tuple
) -> None:
    _policy_loss(logits, steps, rows, numbers, out)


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


class PolicyGradient:
    """Of any of the rows of `columns`: the mask, action, log p, advantage and guide, as in `Rows`.
    The numbers are `policy_loss`'s. Each method returns that loss's metrics, if told to `measure`
    them."""

    def __init__(
        self, columns: Sequence[np.ndarray], clip: float | None, entropy: float, kl: float
    ) -> None:
        count, self._actions = columns[0].shape
        self._width = _LOG_P + self._actions + columns[-1].shape[1]
        size = count * (stride := -(-self._width // LINE) * LINE)
        self._steps = lanes.aligned_zeros(size, np.float32)[:size].reshape(count, stride)
        _pack(tuple(columns), self._steps, forced := np.empty(count, bool))
        self._forced = forced if forced.any() else None
        self._numbers = float(clip or 0), entropy, float(kl)
        self._names = POLICY_METRICS[: 4 if clip else 2]

    def of_weights(
        self, actor: Fused | FusedSet, features: np.ndarray, rows: np.ndarray, measure: bool
    ) -> dict[str, float]:
        def loss(_: int, passes: tuple, own: np.ndarray) -> np.ndarray:
            return self._run(_policy_gradient, (passes, features), own, len(rows), measure)

        # A forced move has a ratio of 1 and no gradient, so it needs no pass through the network.
        forced, clip = self._forced, self._numbers[0]
        free = rows if forced is None else rows.compress(~forced.take(rows))  # sooner than [ ]
        sums = actor.differentiate(free, loss)
        if measure and clip and forced is not None:
            sums[0][0] -= self._steps[rows, _ADVANTAGE] @ forced[rows]
        return self._means(sums, len(rows)) if measure else {}

    def of_logits(self, logits: np.ndarray, rows: np.ndarray, measure: bool) -> dict[str, float]:
        """For any other tower. The gradient takes the place of the `logits [rows, A]`."""
        assert logits.shape == (len(rows), self._actions)
        sums = self._run(_logits_gradient, logits, rows, len(rows), measure)
        return self._means([sums], len(rows)) if measure else {}

    def _run(
        self, loss: Any, given: Any, rows: np.ndarray, count: int, measure: bool
    ) -> np.ndarray:
        sums = np.zeros(len(self._names) if measure or self._numbers[2] else 0)
        numbers = *self._numbers, 1 / max(count, 1)
        out = sums, lanes.room(self._actions), lanes.room(self._width)
        loss(given, self._steps, rows, numbers, out)
        return sums

    def _means(self, sums: list[np.ndarray], count: int) -> dict[str, float]:
        return dict(
            zip(self._names, (sum(sums[1:], sums[0]) / max(count, 1)).tolist(), strict=True)
        )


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
def write_advantages(columns: tuple, gamma: Any, decay: Any, estimate: np.ndarray) -> int:
    """`advantages`, where `decay` is γ λ. Returns how many final values were left over."""
    reward, terminated, truncated, value, final_value = columns
    finals = len(final_value)
    for t in range(len(reward) - 1, -1, -1):
        for env in range(reward.shape[1] - 1, -1, -1):
            following, ended = value[t + 1, env], terminated[t, env] | truncated[t, env]
            if ended:
                finals -= 1
                following = np.float32(0) if terminated[t, env] else final_value[finals]
            estimate[t, env] = reward[t, env] + gamma * following - value[t, env]
            if t + 1 < len(reward) and not ended:
                estimate[t, env] += decay * estimate[t + 1, env]
    return finals
