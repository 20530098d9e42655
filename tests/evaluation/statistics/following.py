"""A policy that follows a planted signal."""

from tests.policies import wired

SOURCE = "synthetic:planted?bars=8000&seed=1"
SECTIONS = {"data": {"source": SOURCE, "window": 2}, "account": {"positions": [-1, 0, 1]}}


def follower(sections=SECTIONS):
    return wired(sections, [1, -1], [[0, 1, 0], [0, 0, 0.5], [1, 0, 0]])
