"""Merging the statistics of `MeanStdFilter` across runners, which RLlib gets wrong.

RLlib adds each runner's whole history at every merge, under a mean that is not that history's.
Here a runner reports the moments of all that it has seen itself, and the driver adds what is new
since the last report. So a report may be lost, late or read twice: each observation counts once.
"""

import uuid
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import tree
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rllib_masked_trading.plugin import ray_private


class Moments(NamedTuple):
    """Of a sample, as in Chan, Golub and LeVeque (1979). A negative `size` takes one away."""

    size: int
    mean: np.ndarray
    squares: np.ndarray  # the sum of squared deviations from the mean

    def joined(self, other: "Moments") -> "Moments":
        size, gap = self.size + other.size, other.mean - self.mean
        share = other.size / size
        squares = self.squares + other.squares + gap**2 * self.size * share
        return Moments(size, self.mean + gap * share, np.maximum(squares, 0))

    def without(self, part: "Moments") -> "Moments":
        return self.joined(Moments(-part.size, part.mean, -part.squares))


class FilterMerger:
    """Both ends of the exchange, for one copy of a filter."""

    def __init__(self, connector: MeanStdFilter) -> None:
        self._connector = connector
        self._source = uuid.uuid4().hex  # a restarted runner begins a history of its own
        self._counted: dict[Hashable, Moments] = {}

    def report(self) -> dict[str, Any]:
        seen = [tuple(_moments(stat)) for stat in self._statistics("buffer")]
        return {"source": self._source, "moments": seen}

    def add(self, report: dict[str, Any]) -> None:
        pairs = zip(self._statistics("running_stats"), report["moments"], strict=True)
        for place, (total, reported) in enumerate(pairs):
            key, seen = (report["source"], place), Moments(*reported)
            counted = self._counted.get(key, Moments(0, seen.mean, np.zeros_like(seen.mean)))
            if seen.size > counted.size:
                size, mean, squares = _moments(total).joined(seen.without(counted))
                total.num_pushes = size
                total.mean_array, total.sum_sq_diff_array = np.array(mean), np.array(squares)
                self._counted[key] = seen

    def _statistics(self, name: str) -> list[Any]:
        filters = ray_private.filters_by_agent(self._connector).values()
        return [stat for each in filters for stat in tree.flatten(getattr(each, name))]


def _moments(stat: Any) -> Moments:
    return Moments(stat.num_pushes, stat.mean_array.copy(), stat.sum_sq_diff_array.copy())
