"""The fast case of `policy_loss` and of the critic's loss: each is one compiled call, from the
rows' observations to the gradient of the weights of a perceptron or a set network."""

from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, shared
from rllib_masked_trading.compiled.hints import prefetch
from rllib_masked_trading.learning.fused_masking import ILLEGAL, rows_at, softmax
from rllib_masked_trading.networks.fused import blocks, lanes
from rllib_masked_trading.networks.fused.lanes import LANES, kept, take, where
from rllib_masked_trading.networks.fused.passes import ROWS, Fused
from rllib_masked_trading.networks.fused.sets import FusedSet

POLICY_METRICS = ("policy_loss", "entropy", "kl", "clip_fraction")


class Drawn(NamedTuple):
    """With a row for each step."""

    features: np.ndarray
    mask: np.ndarray
    action: np.ndarray
    log_p: np.ndarray
    advantage: np.ndarray
    guide: np.ndarray
    taken: np.ndarray  # `log_p` of the action


@compiled
def _forced_moves(mask: np.ndarray) -> np.ndarray:
    """Whether each row has but one legal action."""
    forced = np.empty(len(mask), np.bool_)
    for row in range(len(mask)):
        legal = 0
        for a in range(mask.shape[1]):
            legal += mask[row, a]
        forced[row] = legal == 1
    return forced


@shared
def _policy_loss(
    logits: np.ndarray, drawn: Drawn, rows: np.ndarray, numbers: tuple, out: tuple
) -> None:
    """`policy_loss`, which has the formulas. Turns the `logits [rows, A]` into their gradient, and
    adds to the `sums` of `POLICY_METRICS` if there are any.

    `clip` is 0 for A2C, and `share` is that of one row in the mean.
    """
    (clip, entropy_coeff, kl_coeff, share), (sums, room) = numbers, out
    guides, measure = drawn.guide.shape[1], len(sums) > 0
    for r in range(0, len(rows), LANES):
        here, own = rows_at(rows, 0, r, len(rows))
        total, mean = softmax(logits, here, drawn.mask, own, 1.0, room)
        action, advantage = take(drawn.action, own, 0), take(drawn.advantage, own, 0)
        log_total = lanes.log(total) if measure else total
        taken = kl = clipped = lanes.full(0)
        for a in range(len(room)):
            taken = where(action == a, kept(room, a), taken)
        gain, d_taken = advantage * (taken - log_total), advantage
        if clip:
            ratio = lanes.exp(taken - take(drawn.taken, own, 0)) / total
            near, free = lanes.clip(ratio, 1 - clip, 1 + clip), ratio * advantage
            held, clipped = near * advantage < free, where(near == ratio, 0, 1)
            gain, d_taken = where(held, near * advantage, free), where(held, 0, free)
        for a in range(len(room)):
            z = kept(room, a)
            pull = d_taken + kl_coeff + min(guides, 1) + entropy_coeff * (z - mean)
            d = lanes.exp(z) / total * pull - where(action == a, d_taken, 0)
            if guides:
                d -= take(drawn.guide, own, a)
            if measure and clip:
                old = lanes.clip(take(drawn.log_p, own, a), ILLEGAL, 0)
                kl += lanes.exp(old) * (old - z + log_total)
                d -= kl_coeff * lanes.exp(old)
            lanes.put(logits, here, a, d * share)
        metrics = (0 - gain, log_total - mean, kl, clipped)
        for i in range(len(sums)):
            sums[i] += lanes.total(metrics[i], len(rows) - r)


@compiled(allocates=False)
def _policy_gradient(
    given: tuple, columns: tuple, rows: np.ndarray, numbers: tuple, out: tuple
) -> None:
    passes, drawn, first = blocks.passes_of(given), Drawn(*columns), 0
    while first < len(rows):
        for row in rows[first : first + ROWS]:  # they arrive during the pass
            prefetch(drawn.mask, row)
            prefetch(drawn.guide, row)
            prefetch(drawn.action, row)
            prefetch(drawn.advantage, row)
            prefetch(drawn.taken, row)
            if len(out[0]):
                prefetch(drawn.log_p, row)
        count = blocks.forward(passes, drawn.features, rows, first)
        _policy_loss(passes.outputs, drawn, rows[first : first + count], numbers, out)
        blocks.backward(passes, count)
        first += count


@compiled(allocates=False)
def _logits_gradient(
    logits: np.ndarray, columns: tuple, rows: np.ndarray, numbers: tuple, out: tuple
) -> None:
    _policy_loss(logits, Drawn(*columns), rows, numbers, out)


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
    """Of any of the rows that were `drawn`. The numbers are `policy_loss`'s. Each method returns
    that loss's metrics, if told to `measure` them."""

    def __init__(self, drawn: Drawn, clip: float | None, entropy: float, kl: float) -> None:
        self._drawn, self._columns, self._numbers = (
            drawn,
            tuple(drawn),
            (float(clip or 0), entropy, float(kl)),
        )
        self._names, forced = POLICY_METRICS[: 4 if clip else 2], _forced_moves(drawn.mask)
        self._forced = forced if forced.any() else None

    def of_weights(
        self, actor: Fused | FusedSet, rows: np.ndarray, measure: bool
    ) -> dict[str, float]:
        def loss(_: int, passes: tuple, own: np.ndarray) -> np.ndarray:
            return self._run(_policy_gradient, passes, own, len(rows), measure)

        # A forced move has a ratio of 1 and no gradient, so it needs no pass through the network.
        forced, clip = self._forced, self._numbers[0]
        sums = actor.differentiate(rows if forced is None else rows[~forced[rows]], loss)
        if measure and clip and forced is not None:
            sums[0][0] -= self._drawn.advantage[rows] @ forced[rows]
        return self._means(sums, len(rows)) if measure else {}

    def of_logits(self, logits: np.ndarray, rows: np.ndarray, measure: bool) -> dict[str, float]:
        """For any other tower. The gradient takes the place of the `logits [rows, A]`."""
        assert logits.shape == (len(rows), self._drawn.mask.shape[1])
        sums = self._run(_logits_gradient, logits, rows, len(rows), measure)
        return self._means([sums], len(rows)) if measure else {}

    def _run(self, loss: Any, given: Any, rows: np.ndarray, count: int, measure: bool) -> Any:
        sums = np.zeros(len(self._names) if measure or self._numbers[2] else 0)
        numbers, room = (*self._numbers, 1 / max(count, 1)), lanes.room(self._drawn.mask.shape[1])
        loss(given, self._columns, rows, numbers, (sums, room))
        return sums

    def _means(self, sums: list[np.ndarray], count: int) -> dict[str, float]:
        return dict(zip(self._names, (np.sum(sums, 0) / max(count, 1)).tolist(), strict=True))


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
