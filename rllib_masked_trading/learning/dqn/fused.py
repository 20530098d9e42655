"""The fast case of DQN on the CPU: a batch from replay in one compiled call, and in another the
targets, `q_loss.scalar_loss` and the gradient of a perceptron's weights."""

import math
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import compiled, copy, shared
from rllib_masked_trading.learning.dqn.transitions import NO_ROW, Steps, Transitions
from rllib_masked_trading.learning.guidance import Q_WEIGHT, TEMPERATURE
from rllib_masked_trading.networks.fused.passes import (
    ROWS,
    Fused,
    Passes,
    backward_block,
    forward_block,
)
from rllib_masked_trading.networks.fused.prefetch import prefetch


class Switches(NamedTuple):
    double: bool
    dueling: bool
    huber: bool
    cap: float  # infinity for none


@shared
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


@shared
def _q(outputs: np.ndarray, r: int, mask: np.ndarray, row: int, action: int, duel: bool) -> float:
    """As `heads.q_head`."""
    if not duel:
        return outputs[r, action]
    total, legal = 0.0, 0
    for a in range(mask.shape[1]):
        if mask[row, a]:
            total, legal = total + outputs[r, a], legal + 1
    return outputs[r, action] + outputs[r, mask.shape[1]] - (total / legal if legal else 0.0)


@shared
def _pull(outputs: np.ndarray, r: int, batch: Transitions, row: int, size: float) -> None:
    """Turn the row's Q-values into their part of `guidance.q_guidance`, or else into zeros."""
    actions, top, total = batch.mask.shape[1], -math.inf, 0.0
    for a in range(batch.guide.shape[1]):
        top = outputs[r, a] if batch.mask[row, a] and outputs[r, a] > top else top
    for a in range(actions):
        below = (outputs[r, a] - top) / TEMPERATURE
        matters = batch.guide.shape[1] and batch.mask[row, a] and below > -20
        outputs[r, a] = math.exp(below) if matters else 0.0
        total += outputs[r, a]
    for a in range(batch.guide.shape[1] * (total > 0)):
        outputs[r, a] = size * (outputs[r, a] / total - batch.guide[row, a])


@compiled(allocates=False)
def _gradient(
    towers: tuple, columns: tuple, weight: np.ndarray, rows: np.ndarray, on: tuple, td: np.ndarray
) -> tuple[float, float]:
    """Writes the TD errors, and returns the sums of the loss and of Q."""
    online, target = Passes(*towers[0]), Passes(*towers[1])
    batch, (double, dueling, huber, cap) = Transitions(*columns), on
    chooser, out = online.outputs if double else target.outputs, online.outputs
    actions, losses, values = batch.mask.shape[1], 0.0, 0.0
    for first in range(0, len(rows), ROWS):
        count = forward_block(target, batch.next_observation, rows, first)
        if double:
            forward_block(online, batch.next_observation, rows, first)
        for r in range(count):
            row, best, top = rows[first + r], 0, -math.inf
            for a in range(actions):
                if batch.next_mask[row, a] and chooser[r, a] > top:
                    best, top = a, chooser[r, a]
            following = _q(target.outputs, r, batch.next_mask, row, best, dueling)
            td[row] = batch.reward[row] + batch.discount[row] * following

        forward_block(online, batch.observation, rows, first)
        for r in range(count):
            row = rows[first + r]
            q = _q(out, r, batch.mask, row, batch.action[row], dueling)
            error = q - td[row]
            td[row] = error = math.copysign(cap, error) if abs(error) > cap else error
            slope = math.copysign(1.0, error) if huber and abs(error) > 1 else error
            losses += weight[row] * slope * (error - slope / 2)
            values += q
            d, legal = weight[row] * slope / len(weight), 0
            for a in range(actions):
                legal += batch.mask[row, a]
            _pull(out, r, batch, row, Q_WEIGHT * weight[row] / len(weight))
            for a in range(actions):
                out[r, a] -= d / legal if dueling and batch.mask[row, a] else 0.0
            out[r, batch.action[row]] += d
            if dueling:
                out[r, actions] = d
        backward_block(online, count)
    return losses, values


def q_gradient(
    online: Fused, target: Fused, batch: Transitions, weight: np.ndarray, switches: Switches
) -> tuple[np.ndarray, dict[str, float]]:
    """Returns the TD errors, and metrics."""
    td, columns = np.empty_like(weight), tuple(batch)

    def loss(thread: int, passes: tuple, rows: np.ndarray) -> tuple[float, float]:
        towers = (passes, target.passes(thread))
        return _gradient(towers, columns, weight, rows, tuple(switches), td)

    losses, values = zip(*online.differentiate(online.rows_of(columns[0]), loss), strict=True)
    return td, {"q_loss": sum(losses) / len(td), "q_mean": sum(values) / len(td)}
