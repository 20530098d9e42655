"""The fast case of DQN on the CPU, each in one compiled call: linking new steps in replay,
gathering a batch, and its targets, `q_loss.scalar_loss` and the gradient of a perceptron."""

import math
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, copy, inlined
from rllib_masked_trading.learning.dqn.transitions import NO_ROW, Steps, Transitions
from rllib_masked_trading.learning.guidance import Q_WEIGHT, TEMPERATURE
from rllib_masked_trading.learning.on_policy.fused import Softmax, masked_softmax, softmax_room
from rllib_masked_trading.networks.fused.passes import (
    ROWS,
    Fused,
    Passes,
    backward_block,
    forward_block,
)
from rllib_masked_trading.networks.fused.prefetch import prefetch

_LOWEST = np.float32(-np.inf)
_Row = np.uint64  # as an index, it needs no test for a negative one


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
    kept: np.ndarray, row: int, bars: np.ndarray, end: int, out: np.ndarray, i: int
) -> None:
    """`out[i]` is the window of `bars` before `end`, and then `kept[row]`."""
    size = out.shape[1] - kept.shape[1]
    copy(bars, end - size if end > size else 0, out, i * out.shape[1], size)
    copy(kept, row * kept.shape[1], out, i * out.shape[1] + size, kept.shape[1])


@compiled(allocates=False)
def gather(
    columns: tuple, links: np.ndarray, table: tuple, rows: np.ndarray, summing: tuple, batch: tuple
) -> None:
    """`transitions.n_step`, into `batch` and then its spans. `table` is a `WindowTable`'s values
    and width, or 0 for none, and `summing` is n and gamma."""
    steps, out, spans = Steps(*columns), Transitions(*batch[0]), batch[1]
    (bars, width), (n, gamma), actions = table, summing, steps.mask.shape[1]
    kept, guides = steps.observation.shape[1], steps.guide.shape[1]
    for row in rows:  # or each would wait for its own dozen cache misses
        for numbers in (steps.reward, steps.continuation, steps.label):
            prefetch(numbers, row)
        for masks in (steps.mask, steps.next_mask):
            prefetch(masks, row * actions)
        for observations in (steps.observation, steps.next_observation):
            prefetch(observations, row * kept)
        prefetch(steps.action, row)
        prefetch(steps.guide, row * guides)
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
def _q(outputs: np.ndarray, r: int, mask: np.ndarray, row: _Row, action: int, duel: bool) -> float:
    """As `heads.q_head`."""
    if not duel:
        return outputs[r, action]
    total, legal = 0.0, 0
    for a in range(mask.shape[1]):
        if mask[row, a]:
            total, legal = total + outputs[r, a], legal + 1
    return outputs[r, action] + outputs[r, mask.shape[1]] - (total / legal if legal else 0.0)


@inlined
def _best(values: np.ndarray, r: int, mask: np.ndarray, row: _Row) -> int:
    """The legal action of the highest value. A branch would be mispredicted."""
    best, top = 0, _LOWEST
    for a in range(mask.shape[1]):
        value = values[r, a] if mask[row, a] else _LOWEST
        best += (a - best) * (value > top)  # type: ignore[assignment]
        top = value if value > top else top
    return best


@compiled(allocates=False)
def _gradient(
    towers: tuple, columns: tuple, weight: np.ndarray, rows: np.ndarray, on: tuple, room: tuple
) -> tuple[float, float]:
    """Writes the TD errors, first in `room`, and returns the sums of the loss and of Q."""
    online, target = Passes(*towers[0]), Passes(*towers[1])
    batch, (double, dueling, huber, cap) = Transitions(*columns), on
    td, slopes, softmax = room[0], room[1], Softmax(*room[2])
    chooser, out = online.outputs if double else target.outputs, online.outputs
    actions, guided, losses, values = batch.mask.shape[1], batch.guide.shape[1] > 0, 0.0, 0.0
    limit, share = 1.0 if huber else math.inf, np.float32(1 / len(weight))
    for first in range(0, len(rows), ROWS):
        count = forward_block(target, batch.next_observation, rows, first)
        if double:
            forward_block(online, batch.next_observation, rows, first)
        for r in range(count):
            row = np.uint64(rows[first + r])
            best = _best(chooser, r, batch.next_mask, row)
            following = _q(target.outputs, r, batch.next_mask, row, best, dueling)
            td[row] = batch.reward[row] + batch.discount[row] * following

        forward_block(online, batch.observation, rows, first)
        for r in range(count):
            row = np.uint64(rows[first + r])
            q = _q(out, r, batch.mask, row, batch.action[row], dueling)
            td[row] = error = _within(q - td[row], cap)
            slope = _within(error, limit)
            losses += weight[row] * slope * (error - slope / 2)
            values += q
            slopes[r] = weight[row] * slope * share
        for a in range(actions):
            for r in range(count):
                out[r, a] = out[r, a] * np.float32(1 / TEMPERATURE) if guided else 0
        if guided:  # as `guidance.q_guidance`
            masked_softmax(out, batch.mask, rows, first, count, softmax)
            for a in range(actions):
                for r in range(count):
                    row = np.uint64(rows[first + r])
                    pull = softmax.e[a, r] / softmax.total[r] - batch.guide[row, a]
                    out[r, a] = np.float32(Q_WEIGHT) * share * weight[row] * pull
        for r in range(count):
            row = np.uint64(rows[first + r])
            out[r, np.uint64(batch.action[row])] += slopes[r]
            if dueling:
                out[r, actions], legal = slopes[r], 0
                for a in range(actions):
                    legal += batch.mask[row, a]
                for a in range(actions):
                    out[r, a] -= slopes[r] / legal if batch.mask[row, a] else 0.0
        backward_block(online, count)
    return losses, values


@inlined
def _within(x: float, limit: float) -> float:
    """A NaN passes through."""
    x = limit if x > limit else x
    return -limit if x < -limit else x


def q_gradient(
    online: Fused, target: Fused, batch: Transitions, weight: np.ndarray, switches: Switches
) -> tuple[np.ndarray, dict[str, float]]:
    """Returns the TD errors, and metrics."""
    td, columns = np.empty_like(weight), tuple(batch)

    def loss(thread: int, passes: tuple, rows: np.ndarray) -> tuple[float, float]:
        towers = (passes, target.passes(thread))
        room = td, np.empty(ROWS, np.float32), softmax_room(batch.mask.shape[1])
        return _gradient(towers, columns, weight, rows, tuple(switches), room)

    losses, values = zip(*online.differentiate(online.rows_of(columns[0]), loss), strict=True)
    return td, {"q_loss": sum(losses) / len(td), "q_mean": sum(values) / len(td)}
