"""The whole `train` command on the reference work, beside peers on an env that costs nothing.

python -m benchmarks.training [WORK ...] [--beside KEY=VALUE] [--pufferlib PYTHON] [--released DIR]

The sides take turns. Ours is a new process in each, timed from its first line of progress to its
last, so its simulator, validations, checkpoints and logs all count. PufferLib pins its own torch,
so give the Python of another venv, after `pip install pufferlib-core==3.0.23` there.
"""

import argparse
import logging
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import peers
from benchmarks.common import OWN_NETWORK, table
from rllib_masked_trading import Experiment
from rllib_masked_trading.settings import parse_overrides
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.tasks.market import MarketTask

ROOT = Path(__file__).parents[1]
BARS = {"data.source": "synthetic:random-walk?bars=20000", "data.columns": []}
PPO = BARS | {"run.envs": 256, "algorithm.rollout_length": 64}
DQN = BARS | {"run.envs": 64, "algorithm.rollout_length": 4, "algorithm.name": "dqn"}
PPO_PEERS = {"stock RLlib": peers.rllib_ppo, "MaskablePPO": peers.maskable_ppo}
RECURRENT_PEERS = {"RecurrentPPO": peers.recurrent_ppo}  # which has only an LSTM


class Work(NamedTuple):
    settings: dict
    steps: int  # in one of our turns
    peers: dict


# Where the peers cannot mask, the market has no rule that would make an action illegal.
WORKS = {
    "PPO": Work(PPO | {"rules.min_hold_bars": 2}, 1_000_000, PPO_PEERS),
    # The minimum hold forces a third of the moves, which cost us less and the peers the same.
    "unforced": Work(PPO, 1_000_000, PPO_PEERS),
    "DQN": Work(DQN, 600_000, {"stock RLlib": peers.rllib_dqn, "SB3": peers.sb3_dqn}),
    "module": Work(
        PPO | {"rules.min_hold_bars": 2, "algorithm.network": OWN_NETWORK},
        500_000,
        {"MaskablePPO": peers.maskable_ppo},
    ),
    "LSTM": Work(PPO | {"algorithm.network": "lstm"}, 1_000_000, RECURRENT_PEERS),
    "GRU": Work(PPO | {"algorithm.network": "gru"}, 1_000_000, RECURRENT_PEERS),
}


def train(experiment, settings, checkout=ROOT):
    """The seconds from the start to each line of progress, by its steps, and to the end."""
    command = [sys.executable, "-m", "rllib_masked_trading", "train", experiment]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"PYTHONPATH": path}}
    seconds, start = {}, time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, **options) as process,
    ):
        for line in process.stdout:
            if found := re.match(r"Training: ([\d,]+)", line):
                seconds[int(found[1].replace(",", ""))] = time.perf_counter() - start
        assert process.wait() == 0
        return seconds, time.perf_counter() - start


def ours(work, steps):
    seconds, _ = train("random-walk", work.settings | {"run.steps": steps})
    first, last = min(seconds), max(seconds)
    return (last - first) / (seconds[last] - seconds[first])


def rate(run):
    start = time.perf_counter()
    return run() / (time.perf_counter() - start)


def pufferlib(python, stack):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [python, "-I", str(ROOT / "benchmarks/puffer.py")]
    process = stack.enter_context(subprocess.Popen(command, **pipes))

    def run():
        process.stdin.write("\n")
        return int(process.stdout.readline())

    return process.stdout.readline().strip(), run


def in_turns(sides, turns):
    results = [{name: side() for name, side in sides.items()} for _ in range(turns)]
    return {name: [result[name] for result in results] for name in sides}


def ratio(above, below, form):
    """Of the medians, and the range over the turns."""
    each = [a / b for a, b in zip(above, below, strict=True)]
    middle = statistics.median(above) / statistics.median(below)
    return f"{form.format(middle)} ({form.format(min(each))} to {form.format(max(each))})"


def compare(name, options):
    work = WORKS[name]
    experiment = Experiment.load("random-walk", work.settings)
    assert MarketTask.load(experiment).market.observation_size == peers.OBSERVED
    with ExitStack() as stack:
        runs = {peer: build(peers.FreeEnv) for peer, build in work.peers.items()}
        if options.pufferlib and work.peers is PPO_PEERS:
            version, run = pufferlib(options.pufferlib, stack)
            runs[f"PufferLib {version}"] = run
        for run in runs.values():
            run()
        sides = {"ours": partial(ours, work, int(work.steps * options.scale))}
        for setting in options.beside:
            other = work._replace(settings=work.settings | parse_overrides([setting]))
            sides[f"ours, {setting}"] = partial(ours, other, int(work.steps * options.scale))
        sides |= {peer: partial(rate, run) for peer, run in runs.items()}
        measured = in_turns(sides, options.turns)
    rows = [
        (side, f"{statistics.median(rates):,.0f}", ratio(measured["ours"], rates, "{:.1f}×"))
        for side, rates in measured.items()
    ]
    table((name, "steps a second", "ours over it"), rows)


def compare_demo(options):
    def seconds(checkout, steps):
        return train("sp500", {"run.steps": steps}, checkout)[1]

    checkouts = {"now": ROOT, "released": Path(options.released).resolve()}
    for checkout in checkouts.values():  # which fills Numba's cache
        seconds(checkout, 20_000)
    steps = int(1_000_000 * options.scale)
    sides = {name: partial(seconds, checkout, steps) for name, checkout in checkouts.items()}
    measured = in_turns(sides, min(options.turns, 3))
    rows = [
        (side, f"{statistics.median(times):.1f}", ratio(times, measured["released"], "{:.0%}"))
        for side, times in measured.items()
    ]
    table(("`train sp500`", "seconds", "of the released time"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=["PPO", "DQN"], help=", ".join(WORKS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies our steps")
    parser.add_argument("--beside", nargs="+", default=[], help="ours with each of these settings")
    parser.add_argument("--pufferlib", help="a Python that has pufferlib-core")
    parser.add_argument("--released", help="a checkout whose demo to time beside this one's")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with ray_session():
        for name in options.works:
            compare(name, options)
    if options.released:
        compare_demo(options)
