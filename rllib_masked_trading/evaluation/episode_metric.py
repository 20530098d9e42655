"""What `run.metric` makes of an env's episodes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.episodes import Episode, returns_of


class EpisodeMetric(NamedTuple):
    """The return, or a number in the last info. A higher score is always better."""

    name: str | None = None
    sign: int = 1
    worst: float = np.inf  # the lowest score of random play

    @classmethod
    def of(cls, metric: str, at_random: Sequence[Episode]) -> Self:
        if metric == "total_return":
            return cls()
        direction, _, name = metric.partition(":")
        sign = -1 if direction == "min" else 1
        if given := [sign * each.numbers[name] for each in at_random if name in each.numbers]:
            return cls(name, sign, min(given))
        names = sorted({name for each in at_random for name in each.numbers})
        raise UserError(
            f"run.metric is {metric}, but the last info of {len(at_random)} random episodes had no "
            f"number {name!r}; it had {', '.join(names) or 'none'}. Give it at every episode's end"
        )

    def __str__(self) -> str:
        return f"{'min' if self.sign < 0 else 'max'}:{self.name}" if self.name else "total_return"

    def scores(self, episodes: Sequence[Episode]) -> np.ndarray:
        """One that lacks the number scores as the worst of these and of random play, so that a
        policy gains nothing by not finishing."""
        if self.name is None:
            return returns_of(episodes)
        given = self.sign * np.array([each.numbers.get(self.name, np.nan) for each in episodes])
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

    def _rank(self, episode: Episode) -> tuple[bool, float]:
        if self.name is None:
            return not episode.cut_short, episode.rewards.sum()
        return not episode.cut_short, self.sign * episode.numbers.get(
            self.name, -self.sign * np.inf
        )
