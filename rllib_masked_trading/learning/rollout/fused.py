"""The fast case of a rollout: a perceptron, the masked draw and a source's step, in one call."""

import math
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from rllib_masked_trading.compiled import compiled, inlined, shared
from rllib_masked_trading.envs.source import CompiledStep, Source, Step, step_at
from rllib_masked_trading.learning.fused_masking import ILLEGAL, greedy, rows_at, softmax
from rllib_masked_trading.networks.fused import lanes
from rllib_masked_trading.networks.fused.lanes import LANES, Vector, keep, kept, take, where
from rllib_masked_trading.networks.fused.passes import Fused, forward_block
from rllib_masked_trading.networks.fused.workspace import ROWS, Passes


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
    score: Vector, is_policy: bool, randomness: tuple, t: int, own: tuple, a: int
) -> Vector:
    """`Actor` explains the draw. A dueling head would add the same to each score."""
    noise, at_random = randomness
    if not len(noise):
        return score
    drawn = take(noise[t], own, a)
    return score + drawn if is_policy else where(take(at_random[t], own, 0) > 0, drawn, score)


@shared
def _draw(
    passes: Passes, seen: tuple, rows: np.ndarray, chance: tuple, out: tuple, room: np.ndarray
) -> None:
    """For each of `rows` by itself. Whatever the scores are, the action is a legal one."""
    (observation, mask), (action, log_p), (randomness, t) = seen, out, chance
    is_policy = log_p.shape[1] > 0
    for first in range(0, len(rows), ROWS):
        count = forward_block(passes, observation, rows, first)
        for r in range(0, count, LANES):
            here, own = rows_at(rows, first, r, count)
            log_total = lanes.full(0)
            if is_policy:
                log_total = lanes.log(softmax(passes.outputs, here, mask, own, 1.0, room)[0])
            for a in range(len(room)):
                score = kept(room, a) if is_policy else take(passes.outputs, here, a)
                if is_policy:
                    lanes.put(log_p, own, a, where(score == ILLEGAL, -math.inf, score - log_total))
                keep(room, a, _perturbed(score, is_policy, randomness, t, own, a))
            lanes.put(action, own, 0, greedy(room, mask, own))


@shared
def _prefer(
    passes: Passes, seen: np.ndarray, rows: np.ndarray, chance: tuple, out: tuple, is_policy: bool
) -> None:
    """Score the `rows` of a joint source, which then chooses for them."""
    (scores, preference), (randomness, t) = out, chance
    for first in range(0, len(rows), ROWS):
        count = forward_block(passes, seen, rows, first)
        for r in range(0, count, LANES):
            here, own = rows_at(rows, first, r, count)
            for a in range(len(scores)):
                score = take(passes.outputs, here, a)
                lanes.put(scores[a], own, 0, score)
                lanes.put(preference, own, a, _perturbed(score, is_policy, randomness, t, own, a))


@cache
def _compile(step: CompiledStep) -> Callable[..., None]:
    """A source's functions are constants here, so Numba takes them in, and drops the branches for
    those that are None."""
    advance, choose, locate = step

    def play(
        given: tuple, envs: np.ndarray, arguments: tuple, steps: tuple, own: tuple, room: np.ndarray
    ) -> None:
        passes, columns = Passes(*given), Step(*steps)
        action, log_p, places, randomness, scores, preference, rows = own
        for t in range(len(action)):
            observation, mask, out = columns.observation[t], columns.mask[t], step_at(columns, t)
            chance = randomness, t
            if choose is None:
                free = rows[: _force(mask, envs, action[t], log_p[t], rows)]
                _draw(passes, (observation, mask), free, chance, (action[t], log_p[t]), room)
            else:
                is_policy = log_p.shape[2] > 0
                _prefer(passes, observation, rows, chance, (scores[t], preference), is_policy)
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
            rows, room = (envs[:, None] * names + np.arange(names)).ravel(), lanes.room(actions)
            self._play(actor.passes(thread), envs, source.arguments, steps, (*own, rows), room)

        actor.split(actor.rows_of(columns["observation"][0]), work, times=length)
        return scores
