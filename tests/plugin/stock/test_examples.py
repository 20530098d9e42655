"""The examples, cut short."""

import pytest
from ray.rllib.algorithms.impala import IMPALAConfig

from examples import maze, self_play


@pytest.fixture(autouse=True)
def in_tmp_path(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))


def test_self_play_beats_random_play(monkeypatch):
    make, _, *rest = self_play.GAMES["connect_four"]
    monkeypatch.setitem(self_play.GAMES, "connect_four", (make, 2000, *rest))
    outcomes = self_play.against_random("connect_four", self_play.train("connect_four"), games=60)
    assert sum(outcomes.values()) == 60 and outcomes["wins"] > 1.5 * outcomes["losses"]


def test_impala_learns_most_of_the_maze():
    module, _ = maze.train(maze.online(IMPALAConfig, 0), iterations=4)
    assert all(weights.isfinite().all() for weights in module.parameters())
    assert maze.solved(module) > 0.75
