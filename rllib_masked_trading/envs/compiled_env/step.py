"""One env's part in a step, around the user's three functions. The CPU's loop, the CUDA kernel and
the fused rollout all call it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.draws import Random
from rllib_masked_trading.envs.compiled_env.uncompiled import as_compiled
from rllib_masked_trading.envs.source import Step

SKIP, START = -1, -2  # as actions: stand still, and begin an episode
FAULT, EPISODES, SUMS = 0, 1, 2  # an env's tally, which ends with a sum for each reported number
EMPTY_MASK, BAD_REWARD, BAD_OBSERVATION = 1, 2, 3  # faults. An env with one stands still


class Arguments(NamedTuple):
    """Compiled code takes it as a plain tuple."""

    slots: np.ndarray  # [N, 1] of the definition's `slot`
    words: np.ndarray  # the same memory, as int64
    tally: np.ndarray
    constants: tuple
    max_steps: int
    restarts: bool  # an env whose episode ends begins the next at once


def build(definition: Definition, functions: Sequence[Callable[..., Any]]) -> Callable[..., None]:
    """A `CompiledStep`'s `advance`."""
    start, advance, observe = functions
    fields: Any = definition.slot.fields
    view, end = fields["observation"][1] // 8, fields["random"][1] // 8
    report = _reporter(definition.reported)

    @inlined
    def step(arguments: tuple, i: int, actions: np.ndarray, out: Step) -> None:
        slots, words, tally, given, max_steps, restarts = arguments
        slot, constants = as_compiled(slots)[i, 0], as_compiled(given)
        state, rng, action = slot["state"], Random(slot["random"]), int(actions[i])
        anew, ended = action == START, False
        if anew:
            tally[i, FAULT] = 0
        elif action == SKIP or tally[i, FAULT]:
            return
        else:
            reward, terminated = advance(state, constants, action, rng)
            slot["steps"] += 1
            ended = _write_outcome(reward, terminated, slot["steps"] == max_steps, out, i)
            if not math.isfinite(out.reward[i]):
                tally[i, FAULT] = BAD_REWARD
        while True:  # so that `observe` is compiled once
            for word in range(0 if anew else view, end):
                words[i, word] = 0
            if anew:
                start(state, constants, rng)
            observe(state, constants, slot["observation"], slot["mask"])
            finite, has_action = _show(slot, out.observation, out.mask, i)
            if not (finite and (has_action or ended)):
                tally[i, FAULT] = EMPTY_MASK if finite else BAD_OBSERVATION
            if not ended:
                return
            tally[i, EPISODES] += 1
            report(state, tally, i)
            if not restarts:
                return
            _show(slot, out.final_observation, out.final_mask, i)
            anew, ended = True, False

    return step


@inlined
def _write_outcome(reward: float, terminated: bool, out_of_time: bool, out: Step, i: int) -> bool:
    out.reward[i] = out.raw_reward[i] = float(reward)
    out.terminated[i] = terminated != 0
    out.truncated[i] = out_of_time and terminated == 0
    return out_of_time or terminated != 0


@inlined
def _show(slot: Any, observations: np.ndarray, masks: np.ndarray, i: int) -> tuple[bool, bool]:
    """Whether the observation is finite, and whether the mask allows an action."""
    observation, mask = slot["observation"], slot["mask"]
    values, finite, has_action = observation.flat, True, False
    for column in range(observation.size):
        observations[i, column] = value = np.float32(values[column])
        finite &= math.isfinite(value)
    for action in range(len(mask)):
        masks[i, action] = mask[action]
        has_action |= mask[action]
    return finite, has_action


def _reporter(names: tuple[str, ...]) -> Callable[..., None]:
    """Adds these fields to their sums. Compiled code needs each name as a constant."""
    if not names:
        return _report_nothing
    others, name, column = _reporter(names[:-1]), names[-1], SUMS + len(names) - 1

    @inlined
    def report(state: Any, tally: np.ndarray, i: int) -> None:
        others(state, tally, i)
        tally[i, column] += state[name]

    return report


@inlined
def _report_nothing(state: Any, tally: np.ndarray, i: int) -> None:
    return None
