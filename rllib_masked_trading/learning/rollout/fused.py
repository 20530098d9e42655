"""The fast case of a rollout: a perceptron, the masked draw and the simulator, in one call."""

import math
from collections.abc import Mapping

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined, shared
from rllib_masked_trading.learning.on_policy.fused import Softmax, masked_softmax, softmax_room
from rllib_masked_trading.market.sim import account_step
from rllib_masked_trading.market.sim.account_step import MarketArrays, State, Step
from rllib_masked_trading.market.sim.cpu import CpuSimulator
from rllib_masked_trading.networks.fused.passes import ROWS, Fused, Passes, forward_block


@inlined
def _step_at(t: int, columns: Step) -> Step:
    return Step(
        columns.observation[t + 1],
        columns.mask[t + 1],
        columns.label[t + 1],
        columns.reward[t],
        columns.raw_reward[t],
        columns.terminated[t],
        columns.truncated[t],
        columns.final_observation[t],
        columns.final_mask[t],
    )


@shared
def _force(
    mask: np.ndarray, envs: np.ndarray, action: np.ndarray, log_p: np.ndarray, others: np.ndarray
) -> int:
    """Choose for the `envs` that have one legal action. Lists the `others`, and counts them."""
    count = 0
    for i in envs:
        legal = 0
        for a in range(mask.shape[1]):
            legal += mask[i, a]
        if legal != 1:
            others[count], count = i, count + 1
            continue
        for a in range(mask.shape[1]):
            action[i] = a if mask[i, a] else action[i]
        for a in range(log_p.shape[1]):
            log_p[i, a] = 0 if mask[i, a] else -math.inf
    return count


@compiled(allocates=False)
def _play(
    given: tuple, envs: np.ndarray, simulator: tuple, steps: tuple, own: tuple, room: tuple
) -> None:
    """`Actor` explains the draw. Whatever the scores are, the action is a legal one."""
    passes, columns, softmax = Passes(*given), Step(*steps), Softmax(*room)
    market, state = MarketArrays(*simulator[0]), State(*simulator[1])
    action, log_p, rows, noise, at_random, choosers = own
    scores, actions, is_policy = passes.outputs, columns.mask.shape[2], log_p.shape[2] > 0
    for t in range(len(action)):
        mask, out = columns.mask[t], _step_at(t, columns)
        free = choosers[: _force(mask, envs, action[t], log_p[t], choosers)]
        for first in range(0, len(free), ROWS):
            count = forward_block(passes, columns.observation[t], free, first)
            if is_policy:
                masked_softmax(scores, mask, free, first, count, softmax)
            for r in range(count):
                i, best, top = free[first + r], -1, np.float32(0)
                for a in range(actions):
                    # A dueling head would add the same to each.
                    score = softmax.z[a, r] if is_policy else scores[r, a]
                    if len(noise) and is_policy:
                        score += noise[t, i, a]
                    elif len(noise) and at_random[t, i, 0]:
                        score = noise[t, i, a]
                    if mask[i, a] and (best < 0 or score > top):
                        best, top = a, score
                if is_policy:
                    log_total = math.log(softmax.total[r])
                    for a in range(actions):
                        log_p[t, i, a] = softmax.z[a, r] - log_total if mask[i, a] else -math.inf
                action[t, i] = best
        for i in envs:
            if len(rows):
                rows[t, i] = state.episodes[i].row
            account_step.advance_env(i, market, state, action[t, i], out)


def simulator_arrays(source: object) -> tuple | None:
    """What `play` steps, if this is the plain simulator and has no Python to call in a step."""
    if type(source) is not CpuSimulator:
        return None
    if source.market.mask_function or source.market.reward_function:
        return None
    return tuple(source.market.arrays()), tuple(source.state)


def play(
    actor: Fused,
    simulator: tuple,
    columns: Mapping[str, np.ndarray],
    noise: np.ndarray,
    at_random: np.ndarray,
) -> None:
    """Fill a collector's `columns`. Each thread plays its own accounts from start to end."""
    steps = tuple(columns[name] for name in Step._fields)
    own = (columns["action"], columns["log_p"], columns["row"], noise, at_random)

    def work(thread: int, envs: np.ndarray) -> None:
        room = softmax_room(columns["mask"].shape[2])
        _play(actor.passes(thread), envs, simulator, steps, (*own, np.empty_like(envs)), room)

    actor.split(actor.rows_of(columns["observation"][0]), work, times=len(columns["action"]))
