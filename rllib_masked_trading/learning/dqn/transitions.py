"""Replay holds single steps, each linked to the next of its episode, and no discount.

Returns are summed when rows are drawn, so `gamma` and `n_step` may change at any time, as under
PBT, and a recurrent network finds its sequences along the same links.
"""

from typing import Any, NamedTuple

import numpy as np

Column = Any  # an array on the CPU, and a tensor on a GPU
NO_ROW = -1


class Steps(NamedTuple):
    """What replay stores. Columns begin with `[rows]`, or with `[T, N]` on their way in."""

    observation: Column
    mask: Column
    action: Column
    reward: Column
    continuation: Column  # 1 if `next_observation` has a value, and 0 after a termination
    next_observation: Column
    next_mask: Column
    label: Column
    state: Column  # a recurrent network's, before it read `observation`
    guide: Column  # the probabilities that a guide gave the actions, if there is one
    row: Column = None  # with a `WindowTable`, which then holds the observations' windows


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
    guide: Column


def follow(links: Column, rows: Column, count: int, xp: Any = np) -> tuple[Column, Column]:
    """`rows [B]` and those that `count` links lead to, as `[count + 1, B]`, and how many links
    each could follow. A path that ends stays at its last row. `xp` is NumPy or torch."""
    path, taken = [rows], xp.zeros_like(rows)
    for _ in range(count):
        onward = links[path[-1]]
        goes_on = onward != NO_ROW
        path.append(xp.where(goes_on, onward, path[-1]))
        taken = taken + goes_on
    return xp.stack(path), taken


def n_step(steps: Steps, path: Column, taken: Column, gamma: float) -> Transitions:
    """The transitions along what `follow` gave. A sum stops at an episode's or the data's end."""
    first, last = path[0], path[-1]
    reward, discount = steps.reward[first], steps.continuation[first] * gamma
    for index, rows in enumerate(path[1:], 1):
        extends = index <= taken
        reward += extends * discount * steps.reward[rows]
        discount *= extends * steps.continuation[rows] * gamma + ~extends
    return Transitions(
        observation=steps.observation[first],
        mask=steps.mask[first],
        action=steps.action[first],
        reward=reward,
        discount=discount,
        next_observation=steps.next_observation[last],
        next_mask=steps.next_mask[last],
        label=steps.label[first],
        guide=steps.guide[first],
    )
