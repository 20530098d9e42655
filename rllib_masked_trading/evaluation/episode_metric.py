"""What `run.metric` makes of an env's episodes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.episodes import Episode, returns_of


def merit(score: float, unfinished: float = 0) -> float:
    """One number that ranks validations: fewer `unfinished` episodes first, then a higher score.

    It is the score itself where all finished. No penalty on the score could promise that order,
    since a policy that finishes may do so with any number.
    """
    return -1e100 * (unfinished - math.asinh(score) / 2000) if unfinished else score


class EpisodeMetric(NamedTuple):
    """The return, or a number in the last info. A higher score is always better."""

    name: str | None = None
    sign: int = 1
    worst: float = np.inf  # the lowest score of random play
    terminates: bool = False  # whether random play did

    @classmethod
    def of(cls, metric: str, at_random: Sequence[Episode]) -> Self:
        if metric == "total_return":
            return cls()
        direction, _, name = metric.partition(":")
        sign = -1 if direction == "min" else 1
        finished = [each for each in at_random if each.terminated and name in each.numbers]
        given = [each.numbers[name] for each in finished or at_random if name in each.numbers]
        if given:
            return cls(name, sign, min(sign * value for value in given), bool(finished))
        names = sorted({name for each in at_random for name in each.numbers})
        raise UserError(
            f"run.metric is {metric}, but the last info of {len(at_random)} random episodes had no "
            f"number {name!r}; it had {', '.join(names) or 'none'}. Give it at every episode's end"
        )

    def __str__(self) -> str:
        return f"{'min' if self.sign < 0 else 'max'}:{self.name}" if self.name else "total_return"

    def results(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Without the numbers of those that were cut, such as the makespan so far. They stay if
        the env has never been seen to terminate, since the limit is then its only end."""
        cut = self._are_cut(episodes)
        return [e._replace(numbers={}) if own else e for e, own in zip(episodes, cut, strict=True)]

    def unfinished(self, episodes: Sequence[Episode]) -> np.ndarray:
        """Which did not terminate. A return counts wherever its episode stops."""
        return np.array([bool(self.name) and not each.terminated for each in episodes])

    def validation_scores(self, episodes: Sequence[Episode]) -> np.ndarray:
        """A cut episode scores as far again below the worst."""
        scores = self.scores(episodes)
        return scores - self._are_cut(episodes) * np.maximum(np.abs(scores), 1)

    def scores(self, episodes: Sequence[Episode]) -> np.ndarray:
        """One that lacks the number scores as the worst of these and of random play, so that a
        policy gains nothing by not finishing."""
        if self.name is None:
            return returns_of(episodes)
        numbers = [each.numbers.get(self.name, np.nan) for each in self.results(episodes)]
        given = self.sign * np.array(numbers)
        return np.where(np.isnan(given), np.nanmin([*given, self.worst]), given)

    def best_of_each(self, episodes: Iterable[Episode]) -> list[Episode]:
        """For each seed. One that ended comes before any that did not."""
        best: dict[int, Episode] = {}
        for episode in episodes:
            kept = best.setdefault(episode.play.seed, episode)
            if episode.first != kept.first:
                raise UserError(
                    f"reset(seed={episode.play.seed}) began two different instances, so the best "
                    "of several samples would only be the easiest. Draw the instance from the "
                    "seed, as self.np_random does after super().reset(seed=seed)"
                )
            best[episode.play.seed] = max(kept, episode, key=self._rank)
        return list(best.values())

    def _are_cut(self, episodes: Sequence[Episode]) -> np.ndarray:
        unfinished = self.unfinished(episodes)
        return unfinished & (self.terminates or not unfinished.all())

    def _rank(self, episode: Episode) -> tuple[bool, float]:
        if self.name is None:
            return not episode.cut_short, episode.rewards.sum()
        return episode.terminated, self.sign * episode.numbers.get(self.name, -self.sign * np.inf)
