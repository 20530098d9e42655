"""Replay holds single steps, each linked to the next of its episode, and no discount.

Returns are summed when rows are drawn, so `gamma` and `n_step` may change at any time, as under
PBT, and a recurrent network finds its sequences along the same links.
"""

from typing import NamedTuple

import numpy as np

from rllib_masked_trading.learning.rollout import Column, Rollout

NO_ROW = -1


class Steps(NamedTuple):
    """What replay stores. Columns begin with `[rows]`, or with `[T, N]` on their way in."""

    observation: np.ndarray
    mask: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    continuation: np.ndarray  # 1 if `next_observation` has a value, and 0 after a termination
    next_observation: np.ndarray
    next_mask: np.ndarray
    label: np.ndarray
    state: np.ndarray  # a recurrent network's, before it read `observation`


class Transitions(NamedTuple):
    """What the loss reads. Columns begin with `[B]`."""

    observation: Column
    mask: Column
    action: Column
    reward: Column  # the discounted sum over up to n steps
    discount: Column  # of the value of `next_observation`: 0 after a termination
    next_observation: Column
    next_mask: Column
    label: Column


def single_steps(rollout: Rollout) -> Steps:
    """`[T, N, ...]`, from a rollout of arrays."""
    next_observation, next_mask = rollout.observation[1:], rollout.mask[1:]
    goes_on = ~rollout.terminated
    if len(rollout.final_mask):
        next_observation, next_mask, ended = (
            next_observation.copy(),
            next_mask.copy(),
            rollout.ended,
        )
        next_observation[ended], next_mask[ended] = rollout.final_observation, rollout.final_mask
        goes_on &= next_mask.any(-1)  # with no legal action, a state is worth nothing
    return Steps(
        observation=rollout.observation[:-1],
        mask=rollout.mask[:-1],
        action=rollout.action,
        reward=rollout.reward,
        continuation=goes_on.astype(np.float32),
        next_observation=next_observation,
        next_mask=next_mask,
        label=rollout.label[:-1],
        state=rollout.state[:-1],
    )


def follow(links: np.ndarray, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`rows [B]` and those that `count` links lead to, as `[count + 1, B]`, and how many links
    each could follow. A path that ends stays at its last row."""
    path, taken = rows[None].repeat(count + 1, 0), np.zeros(len(rows), np.int64)
    for step in range(count):
        onward = links[path[step]]
        goes_on = onward != NO_ROW
        path[step + 1] = np.where(goes_on, onward, path[step])
        taken += goes_on
    return path, taken


def n_step(steps: Steps, path: np.ndarray, taken: np.ndarray, gamma: float) -> Transitions:
    """The transitions along what `follow` gave. A sum stops at an episode's or the data's end."""
    first, last = path[0], path[-1]
    reward, discount = steps.reward[first], steps.continuation[first] * np.float32(gamma)
    for index, rows in enumerate(path[1:], 1):
        extends = index <= taken
        reward += extends * discount * steps.reward[rows]
        discount *= np.where(extends, steps.continuation[rows] * np.float32(gamma), 1)
    return Transitions(
        observation=steps.observation.take(first, 0),
        mask=steps.mask.take(first, 0),
        action=steps.action[first],
        reward=reward,
        discount=discount,
        next_observation=steps.next_observation.take(last, 0),
        next_mask=steps.next_mask.take(last, 0),
        label=steps.label[first],
    )
