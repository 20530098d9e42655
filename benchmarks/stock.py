"""What stock algorithms learn under `add_masking`: python -m benchmarks.stock [maze | GAME]..."""

import sys

from benchmarks.common import table
from examples import maze, self_play
from rllib_masked_trading.workflows.cluster import ray_session

SEEDS = (0, 1, 2)


def rows(task):
    if task == "maze":
        for name in ("appo", "impala", "bc", "marwil", "clone"):
            yield f"maze, {name}", *(f"{maze.main(name, seed):.0%}" for seed in SEEDS)
    else:
        games = (self_play.against_random(task, self_play.train(task, seed)) for seed in SEEDS)
        yield task, *(" / ".join(map(str, outcomes.values())) for outcomes in games)


if __name__ == "__main__":
    with ray_session(num_cpus=4):
        tasks = sys.argv[1:] or ("maze", *self_play.GAMES)
        table(("seed", *SEEDS), (row for task in tasks for row in rows(task)))
