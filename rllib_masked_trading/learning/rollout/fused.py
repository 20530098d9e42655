"""The fast case of a rollout: a perceptron, the masked draw and a source's step, in one call."""

import math
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined, shared
from rllib_masked_trading.envs.source import CompiledStep, Source, Step, step_at
from rllib_masked_trading.learning.on_policy.fused import Softmax, masked_softmax, softmax_room
from rllib_masked_trading.networks.fused.passes import ROWS, Fused, Passes, forward_block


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


@inlined
def _perturbed(
    score: np.float32, is_policy: bool, randomness: tuple, t: int, i: int, a: int
) -> np.float32:
    """`Actor` explains the draw. A dueling head would add the same to each score."""
    noise, at_random = randomness
    if len(noise) and is_policy:
        return score + noise[t, i, a]
    return noise[t, i, a] if len(noise) and at_random[t, i, 0] else score


@cache
def _compile(step: CompiledStep) -> Callable[..., None]:
    """A source's functions are constants here, so Numba takes them in, and drops the branches for
    those that are None."""
    advance, choose, locate = step

    def play(
        given: tuple, envs: np.ndarray, arguments: tuple, steps: tuple, own: tuple, room: tuple
    ) -> None:
        """Whatever the scores are, the action is a legal one."""
        passes, columns, softmax = Passes(*given), Step(*steps), Softmax(*room)
        action, log_p, places, randomness, scores, preference, rows = own
        outputs, actions, is_policy = passes.outputs, columns.mask.shape[2], log_p.shape[2] > 0
        for t in range(len(action)):
            mask, out = columns.mask[t], step_at(columns, t)
            if choose is None:
                free = rows[: _force(mask, envs, action[t], log_p[t], rows)]
                for first in range(0, len(free), ROWS):
                    count = forward_block(passes, columns.observation[t], free, first)
                    if is_policy:
                        masked_softmax(outputs, mask, free, first, count, softmax)
                    for r in range(count):
                        i, best, top = free[first + r], -1, np.float32(0)
                        for a in range(actions):
                            score = softmax.z[a, r] if is_policy else outputs[r, a]
                            score = _perturbed(score, is_policy, randomness, t, i, a)
                            if mask[i, a] and (best < 0 or score > top):
                                best, top = a, score
                        if is_policy:
                            log_total = math.log(softmax.total[r])
                            for a in range(actions):
                                z = softmax.z[a, r]
                                log_p[t, i, a] = z - log_total if mask[i, a] else -math.inf
                        action[t, i] = best
            else:
                for first in range(0, len(rows), ROWS):
                    for r in range(forward_block(passes, columns.observation[t], rows, first)):
                        i = rows[first + r]
                        for a in range(actions):
                            scores[t, a, i] = score = outputs[r, a]
                            preference[i, a] = _perturbed(score, is_policy, randomness, t, i, a)
                for env in envs:
                    choose(arguments, env, preference, len(randomness[0]) == 0, action[t], mask)
            for env in envs:
                if locate is not None and len(places):
                    locate(arguments, env, places[t])
                advance(arguments, env, action[t], out)

    return compiled(allocates=False)(play)


class FusedRollout:
    def __init__(self, source: Source, step: CompiledStep) -> None:
        self._source, self._play = source, _compile(step)

    def play(
        self,
        actor: Fused,
        columns: Mapping[str, np.ndarray],
        noise: np.ndarray,
        at_random: np.ndarray,
    ) -> np.ndarray:
        """Fill a collector's `columns`. Each thread plays its own envs from start to end.

        For a `joint` source it leaves out `log_p`, and returns the scores, `[T, A, N]`.
        """
        source, names = self._source, self._source.names
        length, width, actions = columns["final_mask"].shape
        scores = np.empty((length, actions, width * source.joint), np.float32)
        steps = tuple(columns[name] for name in Step._fields)
        own: tuple = columns["action"], columns["log_p"], columns["row"], (noise, at_random)
        own += scores, np.empty((width * source.joint, actions))

        def work(thread: int, share: np.ndarray) -> None:
            envs = share[-share[0] % names :: names] // names  # those whose first row it has
            rows, room = (envs[:, None] * names + np.arange(names)).ravel(), softmax_room(actions)
            self._play(actor.passes(thread), envs, source.arguments, steps, (*own, rows), room)

        actor.split(actor.rows_of(columns["observation"][0]), work, times=length)
        return scores
