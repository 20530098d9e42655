"""The fast case of DQN on the CPU, each in one compiled call: linking new steps in replay,
gathering a batch, and its targets, `q_loss.scalar_loss` and the gradient of a perceptron."""

import math
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, copy, inlined
from rllib_masked_trading.compiled.hints import prefetch
from rllib_masked_trading.learning.dqn.transitions import NO_ROW, Steps, Transitions
from rllib_masked_trading.learning.fused_masking import greedy, rows_at, softmax
from rllib_masked_trading.learning.guidance import Q_WEIGHT, TEMPERATURE
from rllib_masked_trading.networks.fused import lanes
from rllib_masked_trading.networks.fused.lanes import LANES, Vector, keep, kept, put, take, where
from rllib_masked_trading.networks.fused.passes import Fused, backward_block, forward_block
from rllib_masked_trading.networks.fused.workspace import ROWS, Passes


class Switches(NamedTuple):
    double: bool
    dueling: bool
    huber: bool
    cap: float  # infinity for none


@compiled(allocates=False)
def link(
    real: np.ndarray,
    ended: np.ndarray,
    ends: np.ndarray,
    counts: tuple,
    ring: tuple,
    rows: np.ndarray,
) -> None:
    """`Replay._link_on_device`, for `[T, N]` steps, whose `rows` it writes. `counts` are of the
    steps ever added, before these and after."""
    (onward, back), (added, total) = ring, counts
    capacity = len(onward) - 1
    oldest = max(total - capacity, 0)
    for serial in range(max(added, oldest, capacity), total):  # the rows that are overwritten
        back[onward[serial % capacity]] = NO_ROW
    serial, row = added, added % capacity
    for t in range(len(real)):
        for n in range(len(ends)):
            rows[t * len(ends) + n] = NO_ROW
            if real[t, n] and serial >= oldest:
                before = ends[n] % capacity if ends[n] >= oldest else NO_ROW
                rows[t * len(ends) + n], onward[row], back[row] = row, NO_ROW, before
                onward[before] = row
            ends[n] = serial if real[t, n] and not ended[t, n] else NO_ROW
            serial, row = serial + real[t, n], row + real[t, n]
            row = 0 if row == capacity else row


@inlined
def _observation(
    rest: np.ndarray, row: int, bars: np.ndarray, end: int, out: np.ndarray, i: int
) -> None:
    """`out[i]` is the window of `bars` before `end`, and then `rest[row]`."""
    size = out.shape[1] - rest.shape[1]
    copy(bars, end - size if end > size else 0, out, i * out.shape[1], size)
    copy(rest, row * rest.shape[1], out, i * out.shape[1] + size, rest.shape[1])


@compiled(allocates=False)
def gather(
    columns: tuple, links: np.ndarray, table: tuple, rows: np.ndarray, summing: tuple, batch: tuple
) -> None:
    """`transitions.n_step`, into `batch` and then its spans. `table` is a `WindowTable`'s values
    and width, or 0 for none, and `summing` is n and gamma."""
    steps, out, spans = Steps(*columns), Transitions(*batch[0]), batch[1]
    (bars, width), (n, gamma), actions = table, summing, steps.mask.shape[1]
    guides = steps.guide.shape[1]
    for row in rows:  # or each would wait for its own dozen cache misses
        for numbers in (steps.reward, steps.continuation, steps.label):
            prefetch(numbers, row)
        for masks in (steps.mask, steps.next_mask):
            prefetch(masks, row)
        for vectors in (steps.observation, steps.next_observation, steps.guide):
            prefetch(vectors, row)
        prefetch(steps.action, row)
        prefetch(bars, steps.row[row] * width if width else 0)
    for i in range(len(rows)):
        first = last = rows[i]
        reward, discount, spans[i] = steps.reward[first], steps.continuation[first] * gamma, 1
        while spans[i] < n and links[last] != NO_ROW:
            last = links[last]
            reward += discount * steps.reward[last]
            discount *= steps.continuation[last] * gamma
            spans[i] += 1
        out.reward[i], out.discount[i] = reward, discount
        out.action[i], out.label[i] = steps.action[first], steps.label[first]
        copy(steps.mask, first * actions, out.mask, i * actions, actions)
        copy(steps.next_mask, last * actions, out.next_mask, i * actions, actions)
        copy(steps.guide, first * guides, out.guide, i * guides, guides)
        now, then = (steps.row[first] + 1, steps.row[last] + 2) if width else (0, 0)
        _observation(steps.observation, first, bars, now * width, out.observation, i)
        _observation(steps.next_observation, last, bars, then * width, out.next_observation, i)


@inlined
def _q(
    outputs: np.ndarray, here: tuple, mask: np.ndarray, own: tuple, action: Vector, dueling: bool
) -> tuple[Vector, Vector]:
    """As `heads.q_head`. Also returns each legal action's share in a dueling head's mean."""
    q = total = count = lanes.full(0)
    for a in range(mask.shape[1]):
        value = take(outputs, here, a)
        q = where(action == a, value, q)
        if dueling:
            legal = take(mask, own, a)
            total, count = total + where(legal > 0, value, 0), count + legal
    share = where(count > 0, 1 / count, 0)
    return q + take(outputs, here, mask.shape[1]) - total * share if dueling else q, share


@compiled(allocates=False)
def _gradient(
    towers: tuple, columns: tuple, weights: np.ndarray, rows: np.ndarray, on: tuple, out: tuple
) -> tuple[float, float]:
    """Writes the TD errors, first in `out`, and returns the sums of the loss and of Q."""
    online, target = Passes(*towers[0]), Passes(*towers[1])
    batch, (double, dueling, huber, cap), (td, room) = Transitions(*columns), on, out
    chooser, outputs = online.outputs if double else target.outputs, online.outputs
    guided, limit, losses, values = batch.guide.shape[1] > 0, 1.0 if huber else math.inf, 0.0, 0.0
    for first in range(0, len(rows), ROWS):
        count = forward_block(target, batch.next_observation, rows, first)
        if double:
            forward_block(online, batch.next_observation, rows, first)
        for r in range(0, count, LANES):
            here, own = rows_at(rows, first, r, count)
            for a in range(len(room)):
                keep(room, a, take(chooser, here, a))
            best = greedy(room, batch.next_mask, own)
            following, _ = _q(target.outputs, here, batch.next_mask, own, best, dueling)
            put(td, own, 0, take(batch.reward, own, 0) + take(batch.discount, own, 0) * following)

        forward_block(online, batch.observation, rows, first)
        for r in range(0, count, LANES):
            here, own = rows_at(rows, first, r, count)
            action, weight = take(batch.action, own, 0), take(weights, own, 0)
            q, share = _q(outputs, here, batch.mask, own, action, dueling)
            error = lanes.clip(q - take(td, own, 0), -cap, cap)
            put(td, own, 0, error)
            slope, total = lanes.clip(error, -limit, limit), lanes.full(1)
            losses += lanes.total(weight * slope * (error - slope / 2), count - r)
            values += lanes.total(q, count - r)
            weight /= len(weights)
            if guided:
                total, _ = softmax(outputs, here, batch.mask, own, 1 / TEMPERATURE, room)
            for a in range(len(room)):
                d = where(action == a, slope, 0)
                if guided:  # as `guidance.q_guidance`
                    d += Q_WEIGHT * (lanes.exp(kept(room, a)) / total - take(batch.guide, own, a))
                if dueling:
                    d -= slope * share * take(batch.mask, own, a)
                put(outputs, here, a, weight * d)
            if dueling:
                put(outputs, here, len(room), weight * slope)
        backward_block(online, count)
    return losses, values


def q_gradient(
    online: Fused, target: Fused, batch: Transitions, weight: np.ndarray, switches: Switches
) -> tuple[np.ndarray, dict[str, float]]:
    """Returns the TD errors, and metrics."""
    td, columns = np.empty_like(weight), tuple(batch)

    def loss(thread: int, passes: tuple, rows: np.ndarray) -> tuple[float, float]:
        towers = (passes, target.passes(thread))
        out = td, lanes.room(batch.mask.shape[1])
        return _gradient(towers, columns, weight, rows, tuple(switches), out)

    losses, values = zip(*online.differentiate(online.rows_of(columns[0]), loss), strict=True)
    return td, {"q_loss": sum(losses) / len(td), "q_mean": sum(values) / len(td)}
