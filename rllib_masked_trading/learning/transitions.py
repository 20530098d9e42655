"""Rollouts become n-step transitions for the replay buffer."""

from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.learning.rollout import NO_STEP, Rollout


class Transitions(NamedTuple):
    observation: Any
    mask: Any
    action: Any
    reward: Any  # the discounted sum over up to n steps
    discount: Any  # of the value of `next_observation`: 0 after a termination
    next_observation: Any
    next_mask: Any
    label: Any


def single_steps(rollout: Rollout, gamma: float) -> tuple[Transitions, np.ndarray]:
    """One-step transitions as `[T, N, ...]`, and where episodes ended."""
    ended = rollout.ended
    next_observation, next_mask = rollout.observation[1:], rollout.mask[1:]
    goes_on = ~rollout.terminated
    if len(rollout.final_mask):
        next_observation, next_mask = next_observation.copy(), next_mask.copy()
        next_observation[ended], next_mask[ended] = rollout.final_observation, rollout.final_mask
        goes_on &= next_mask.any(-1)  # with no legal action, a state is worth nothing
    steps = Transitions(
        *(rollout.observation[:-1], rollout.mask[:-1], rollout.action, rollout.reward),
        *(goes_on * np.float32(gamma), next_observation, next_mask, rollout.label[:-1]),
    )
    return steps, ended


def n_step(steps: Transitions, ended: np.ndarray, n: int, count: int) -> Transitions:
    """Flat transitions from the first `count` steps. A sum stops at an episode's or data's end."""
    first = Transitions(*(column[:count] for column in steps))
    if n > 1:
        last, env = np.indices(first.action.shape)
        reward, discount = first.reward.copy(), first.discount.copy()
        for _ in range(n - 1):
            extends = ~ended[last, env] & (last + 1 < len(ended))
            last += extends
            reward += extends * discount * steps.reward[last, env]
            discount *= np.where(extends, steps.discount[last, env], 1)
        first = first._replace(
            reward=reward,
            discount=discount,
            next_observation=steps.next_observation[last, env],
            next_mask=steps.next_mask[last, env],
        )
    flat = Transitions(*(column.reshape(-1, *column.shape[2:]) for column in first))
    real = flat.action != NO_STEP
    return flat if real.all() else Transitions(*(column[real] for column in flat))


class TransitionMaker:
    """Holds back each collector's last n - 1 steps until its next rollout completes their sums."""

    def __init__(self, n: int, gamma: float) -> None:
        self._n, self._gamma = n, gamma
        self._waiting: dict[str, dict[str, Any]] = {}

    def __call__(self, rollout: Rollout) -> list[Transitions]:
        steps, ended = single_steps(rollout, self._gamma)
        made = []
        if waiting := self._waiting.pop(str(rollout.stream), None):
            held = Transitions(**waiting["steps"])
            if waiting["index"] + 1 == rollout.index:
                steps = Transitions(*map(np.concatenate, zip(held, steps, strict=True)))
                ended = np.concatenate([waiting["ended"], ended])
            else:  # a rollout was lost, or the runner restarted: these do not join
                made.append(n_step(held, waiting["ended"], self._n, len(held.action)))
        ready = max(len(ended) - self._n + 1, 0)
        if self._n > 1:
            self._waiting[str(rollout.stream)] = {
                "steps": {name: column[ready:].copy() for name, column in steps._asdict().items()},
                "ended": ended[ready:].copy(),
                "index": rollout.index,
            }
        return [*made, n_step(steps, ended, self._n, ready)]

    def get_state(self) -> dict[str, Any]:
        return self._waiting

    def set_state(self, state: dict[str, Any]) -> None:
        self._waiting = dict(state)
