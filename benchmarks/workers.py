"""Two workers beside two unrelated runs, and a model of many workers from measured costs.

python -m benchmarks.workers [PPO] [DQN] [model] [--quick]
"""

import argparse
import math
import multiprocessing
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain

import numpy as np
import psutil

from benchmarks.common import table
from benchmarks.training import ratio
from rllib_masked_trading import Callback, Experiment, train
from rllib_masked_trading.plugin.settings import RunSettings
from rllib_masked_trading.workflows.tasks.market import MarketTask

BASE = {"data": {"source": "synthetic:random-walk?bars=20000"}, "run": {"steps": 10**10}}
# The reference work, and its key for the rows of one gradient step.
WORKS = {
    "PPO": ({"run.envs": 256, "rules.min_hold_bars": 2}, "algorithm.minibatch_size", 2048),
    "DQN": ({"run.envs": 64, "algorithm.name": "dqn"}, "algorithm.batch_size", 256),
}
SLOWER = "the slower of the two runs, twice"  # the pace of workers that step together
LATENCY_S, BYTES_A_SECOND = 50e-6, 10e9 / 8  # assumed, of the network between two workers


class Turns(Callback):
    """Holds a `train` command back until it is told to go on for some seconds."""

    def __init__(self, pipe):
        self.pipe, self.began, self.steps, self.seconds = pipe, time.perf_counter(), 0, 0

    def on_iteration(self, metrics):
        took = time.perf_counter() - self.began
        if took >= self.seconds:
            self.pipe.send((metrics["steps"] - self.steps) / took)
            if (seconds := self.pipe.recv()) is None:
                raise SystemExit  # with no last checkpoint or backtest
            self.began, self.steps, self.seconds = time.perf_counter(), metrics["steps"], seconds


def command(overrides, pipe):
    with tempfile.TemporaryDirectory() as out:
        train(BASE, out, overrides=overrides, callbacks=[Turns(pipe)])


@contextmanager
def suspended(commands):
    """An idle Ray takes a twentieth of a core, which no other side should have to pay."""
    parents = [psutil.Process(command.pid) for command in commands]
    with ExitStack() as stack:
        for process in chain(*([parent, *parent.children(recursive=True)] for parent in parents)):
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                stack.callback(process.resume)
        yield


def compare(name, options):
    settings, key, rows = WORKS[name]
    sides = {
        "two unrelated runs": [{key: rows, "run.seed": seed} for seed in (0, 1)],
        f"two workers, {2 * rows:,} rows a gradient step": [{key: 2 * rows, "run.workers": 2}],
    }
    if not options.quick:
        sides[f"two workers, {rows:,} rows a gradient step"] = [{key: rows, "run.workers": 2}]
    context, pipes, commands = multiprocessing.get_context("spawn"), {}, {}
    for side, runs in sides.items():
        for overrides in runs:
            ours, theirs = context.Pipe()
            process = context.Process(target=command, args=(settings | overrides, theirs))
            process.start()
            commands.setdefault(side, []).append(process)
            theirs.close()
            pipes.setdefault(side, []).append(ours)
    every = [pipe for own in pipes.values() for pipe in own]
    for pipe in every:
        pipe.recv()

    rates = {side: [] for side in (*sides, SLOWER)}
    for _ in range(options.turns + 1):
        for side, own in pipes.items():
            with suspended(p for other in sides if other != side for p in commands[other]):
                for pipe in own:
                    pipe.send(options.seconds)
                each = [pipe.recv() for pipe in own]
            rates[side].append(sum(each))
            rates[SLOWER] += [2 * min(each)] if len(each) == 2 else []
    for pipe in every:
        pipe.send(None)
    for process in chain(*commands.values()):
        process.join()
    whole = rates["two unrelated runs"][1:]
    rows = [
        (side, f"{statistics.median(own[1:]):,.0f}", ratio(own[1:], whole, "{:.0%}"))
        for side, own in rates.items()
    ]
    table((name, "steps a second", "share"), rows)


def _traced(worker, updates):
    """`[updates, exchanges]` of the seconds of work before each exchange; and its bytes."""
    peers, works, sizes = worker.learner.peers, [], []
    reduce, ended = peers.reduce, time.perf_counter()

    def timed(values, *args, **kwargs):
        nonlocal ended
        works.append(time.perf_counter() - ended)
        sizes.append(values.nbytes)
        reduce(values, *args, **kwargs)
        ended = time.perf_counter()

    peers.reduce = timed
    for _ in range(updates):
        worker.advance(0)
    del peers.reduce
    return np.reshape(works, (updates, -1)), sizes[: len(sizes) // updates]


def _listen_apart(worker):
    """As if each worker had a host of its own, so that they link by TCP."""
    host = worker.host()._replace(folder_id=(0, worker.learner.rank))
    return worker.learner.peers.listen(host, [host, worker.host()])


def _swap_seconds(worker, size):
    import torch

    peers = worker.learner.peers
    message, began = torch.zeros(max(size // 4, 1)), time.perf_counter()
    for _ in range(200):
        peers.reduce(message, "sum")
    return (time.perf_counter() - began) / 200


def _expected_slowest(works, count):
    """For each column, of `count` independent draws from it."""
    below = (np.arange(len(works) + 1) / len(works)) ** count
    return np.diff(below) @ np.sort(works, 0)


def model(options):
    """PPO, with 2,048 rows a gradient step for each worker, and one worker on each host."""
    import ray

    from rllib_masked_trading.plugin.distributed.rendezvous import Meeting
    from rllib_masked_trading.workflows.cluster import ray_session
    from rllib_masked_trading.workflows.train.algorithm import Training

    settings, key, rows = WORKS["PPO"]
    experiment = Experiment.load(BASE, settings | {key: 2 * rows, "run.workers": 2})
    steps = experiment.run.envs * experiment.algorithm.rollout_length
    with ray_session(3), closing(Training(MarketTask.load(experiment))) as training:
        training.advance(6 * steps)
        actors = training.algorithm.learner_group.remote.members.values()

        def on_both(function, *args):
            return ray.get([actor.apply.remote(function, *args) for actor in actors])

        began = time.process_time()
        for _ in range(options.turns):
            training.iterate(training.steps + 1)
        iteration = (time.process_time() - began) / options.turns
        report, began = on_both(lambda worker: worker.advance(0))[1], time.process_time()
        for _ in range(100):
            on_both(lambda _, answer: answer, report)
        call = (time.process_time() - began) / 200
        traces = on_both(_traced, 4 * options.turns)
        works, sizes = np.concatenate([trace[0] for trace in traces]), traces[0][1]
        meeting = Meeting.at(on_both(_listen_apart))
        on_both(lambda worker: worker.learner.peers.join(meeting))
        swaps = {size: on_both(_swap_seconds, size)[0] for size in sorted(set(sizes))}

    work = works.mean(0).sum()
    costs = {
        f"an update of {steps:,} steps, in a worker": work,
        f"a swap of {max(sizes):,} bytes on loopback; an update has {len(sizes)}": swaps[
            max(sizes)
        ],
        "an iteration, in the driver": iteration,
        "each further worker, in the driver": call,
    }
    table(("measured", "ms"), ((name, f"{1e3 * seconds:.2f}") for name, seconds in costs.items()))
    lines = []
    for count in (8, 64, 512):
        swap = sum(swaps[size] + LATENCY_S + size / BYTES_A_SECOND for size in sizes)
        parts = [_expected_slowest(works, count).sum() - work, math.log2(count) * swap]
        updates = RunSettings(workers=count).stride / count  # in an iteration
        parts.append((iteration + (count - 2) * call) / updates)
        whole = work + sum(parts)
        shares = (f"{part / whole:.0%}" for part in (work, *parts))
        lines.append((count, f"{count * steps / whole / 1e6:,.1f}M", *shares))
    header = ("workers (a model)", "steps a second", "working", "waiting for the slowest")
    table((*header, "exchanging", "waiting for the driver"), lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*WORKS, "model"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of a turn")
    parser.add_argument("--quick", action="store_true", help="only with the batch doubled")
    options = parser.parse_args()
    for part in options.parts:
        model(options) if part == "model" else compare(part, options)
