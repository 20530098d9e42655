"""Whole episodes of any masked env, played by a policy or at random."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.envs.side_by_side import Shown, SideBySide
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.policy.policy import Policy

ENDLESS = 100_000  # steps, after which an episode of an env with no time limit is taken for that
PATIENCE = 1000  # steps without a gain, at least, before a player that gets stuck is given up


class Play(NamedTuple):
    seed: int  # of the env
    sample: int = 0  # which of several plays of that instance


class Episode(NamedTuple):
    play: Play
    actions: np.ndarray  # as `SideBySide.step` takes them
    rewards: np.ndarray
    cut_short: bool
    numbers: dict[str, float]  # in its last info
    first: int  # a checksum of the first observation and mask
    last: int  # and of the last observation
    terminated: bool = True  # and was not stopped by any limit, ours or the env's

    def repeats(self, other: "Episode") -> bool:
        return (self.first, self.last) == (other.first, other.last) and all(
            map(np.array_equal, (self.actions, self.rewards), (other.actions, other.rewards))
        )


# The actions of the envs that are still playing, from their indices, observations and masks.
Act = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]
Player = Callable[[Sequence[Play]], Act]  # for the episodes that start together


def policy_player(policy: Policy, layout: ActionLayout) -> Player:
    """The first play of an instance is greedy, and each later one draws its actions."""
    interface = policy.interface.for_mask(layout.mask_size)

    def begin(plays: Sequence[Play]) -> Act:
        states = np.zeros((len(plays), policy.scorer.state_size), np.float32)
        rngs = [np.random.default_rng([*play, 2]) if play.sample else None for play in plays]

        def act(live: np.ndarray, observations: np.ndarray, masks: np.ndarray) -> Any:
            state = states[live]
            actions = interface.actions(observations, masks, state, [rngs[i] for i in live])
            states[live] = state
            return actions if layout.is_flat else layout.to_columns(actions)

        return act

    return begin


def random_player(layout: ActionLayout, seed: int | None = None) -> Player:
    """With a `seed`, it makes the same draws in every episode."""

    def begin(plays: Sequence[Play]) -> Act:
        # Apart from the env's own stream.
        rngs = [np.random.default_rng([seed or play.seed, 1, play.sample]) for play in plays]

        def act(live: np.ndarray, observations: np.ndarray, masks: np.ndarray) -> Any:
            if layout.is_flat:  # the same draws, at a tenth of the cost
                draws = [rngs[i].random(layout.mask_size) for i in live]
                return np.where(masks, draws, -1).argmax(1)
            each = zip(masks, live, strict=True)
            return [layout.to_columns(layout.random_action(mask, rngs[i])) for mask, i in each]

        return act

    return begin


def play(
    envs: SideBySide,
    player: Player,
    plays: Sequence[Play],
    max_steps: int,
    patience: int | None = None,
) -> Iterator[Episode]:
    """With `patience`, one is also cut short when so many steps have gained nothing."""
    seeds, start = np.array([each.seed for each in plays]), 0
    while start < len(plays):
        stop = start + envs.fits(seeds[start:])  # type: ignore[arg-type]
        yield from _together(envs, player, plays[start:stop], max_steps, patience)
        start = stop


def play_to_the_end(
    envs: SideBySide, player: Player, plays: Sequence[Play], usual_steps: int | None = None
) -> Iterator[Episode]:
    """Whole episodes of an env with no time limit, or an error if they have no end.

    `usual_steps` is the longest that random play took to end one. With it, a player may also be
    stuck, as a greedy one is that walks into a wall for ever. Once an episode has shown that, each
    is cut short when it has gained nothing for as long as random play took.
    """
    endless = max(ENDLESS, 10 * (usual_steps or 0))
    patience, gets_stuck = usual_steps and max(PATIENCE, usual_steps), False
    for episode in play(envs, player, plays, endless, patience):
        whole = episode
        if episode.cut_short and len(episode.rewards) < endless and not gets_stuck:
            (whole,) = play(envs, player, [episode.play], endless)
        if whole.cut_short and len(whole.rewards) == endless:
            if usual_steps is None or whole.rewards[endless // 2 :].sum() > 0:
                raise UserError(
                    f"an episode of {'the policy' if usual_steps else 'random play'} had not "
                    f"ended after {endless:,} steps, and the env has no time limit. Set "
                    "env.max_steps to the number of steps that a policy should be evaluated on"
                )
            gets_stuck = True
        # What a stuck episode's info says, such as the makespan so far, is no result.
        yield episode._replace(numbers={}) if whole.cut_short else whole


def checksum(shown: Shown, index: int) -> int:
    return zlib.crc32(shown.observation[index].tobytes() + shown.mask[index].tobytes())


def _together(
    envs: SideBySide, player: Player, plays: Sequence[Play], max_steps: int, patience: int | None
) -> list[Episode]:
    count, layout, act = len(plays), envs.layout, player(plays)
    shown, live = envs.reset([each.seed for each in plays]), np.arange(count)
    firsts = [checksum(shown, index) for index in range(count)]
    actions, rewards, ends = [], [], {}
    while len(live):
        chosen = np.zeros(count, np.int64) if layout.is_flat else np.zeros((count, layout.columns))
        chosen[live] = act(live, shown.observation[live], shown.mask[live])
        shown = envs.step(chosen, live)
        actions.append(chosen)
        rewards.append(shown.reward[:count].astype(np.float64))
        if not (finite := np.isfinite(shown.reward[live])).all():
            seed = plays[live[finite.argmin()]].seed
            raise UserError(f"the env gave a reward that is not finite, after reset(seed={seed})")
        steps = len(rewards)
        stops = shown.ended[live] | (steps == max_steps)
        if patience and steps % patience == 0:
            stops |= np.sum(rewards[-patience:], 0)[live] <= 0
        for i in live[stops].tolist():
            last = zlib.crc32(shown.observation[i].tobytes())
            terminated = bool(shown.terminated[i])
            ends[i] = steps, (not shown.ended[i], envs.numbers(i), firsts[i], last, terminated)
        live = live[~stops]
    taken, gained = np.array(actions), np.array(rewards)
    return [
        Episode(plays[i], taken[:steps, i].copy(), gained[:steps, i].copy(), *rest)
        for i, (steps, rest) in sorted(ends.items())
    ]


def returns_of(episodes: Sequence[Episode]) -> np.ndarray:
    return np.array([episode.rewards.sum() for episode in episodes])


def figures(episodes: Sequence[Episode]) -> dict[str, Any]:
    returns = returns_of(episodes)
    own, names = _spread(returns), dict.fromkeys(name for e in episodes for name in e.numbers)
    given = {name: [e.numbers[name] for e in episodes if name in e.numbers] for name in names}
    return {
        "mean_return": own["mean"],
        "standard_error": own["standard_error"],
        "lowest_return": own["lowest"],
        "highest_return": own["highest"],
        "mean_length": float(np.mean([len(episode.rewards) for episode in episodes])),
        "cut_short": sum(episode.cut_short for episode in episodes),
        "returns": returns.tolist(),
        "info": {name: _spread(np.array(values)) for name, values in given.items()},
    }


def _spread(values: np.ndarray) -> dict[str, Any]:
    count = len(values)
    return {
        "mean": float(values.mean()),
        "standard_error": float(values.std(ddof=1) / math.sqrt(count)) if count > 1 else None,
        "lowest": float(values.min()),
        "highest": float(values.max()),
        "episodes": count,
    }
