"""What an env's seed decides, found by playing episodes again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rllib_masked_trading.envs.side_by_side import global_random_state, side_by_side
from rllib_masked_trading.evaluation.episodes import Episode, Play, checksum, play, random_player

STARTS = 100  # that must all be the same


class Repeatability(NamedTuple):
    # The seed alone decides an episode, whatever was played before it or beside it. That is not
    # so of an env that takes its instances from a list in turn.
    by_seed: bool = False
    deterministic: bool = False  # every seed gives the same episode for the same actions


def repeatability(make: Callable[[], Any], at_random: Sequence[Episode]) -> Repeatability:
    """`at_random` were played one after another, in another env. Any doubt counts against."""
    known = at_random[-1]
    seed, steps = known.play.seed, len(known.rewards)
    with side_by_side(make) as envs:
        player = random_player(envs.layout, seed)

        def repeats(other: int) -> bool:
            return next(play(envs, player, [Play(other)], steps)).repeats(known)

        if not repeats(seed):
            return Repeatability()
        played = global_random_state(), envs.random_state()
        envs.reset([seed])
        if played[0] != global_random_state():  # its steps would disturb each other's draws
            return Repeatability()
        deterministic = (
            played[1] == envs.random_state()
            and all(checksum(envs.reset([seed + i]), 0) == known.first for i in range(STARTS))
            and all(repeats(each.play.seed) for each in at_random[:-1])
        )
    return Repeatability(True, deterministic)
