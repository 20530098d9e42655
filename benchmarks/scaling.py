"""Remote runners: their speed and memory, and what a step costs the network and the learner."""

import os
import pickle
import time
from contextlib import closing
from functools import partial

import ray

import psutil  # isort: skip  (the copy that Ray ships)

from benchmarks.common import rates, table
from rllib_masked_trading import Experiment
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.train.algorithm import Training

ENVS = 1024


def start(runners, bars=200_000, name="ppo"):
    source = f"synthetic:random-walk?bars={bars}&interval=1min&volatility=0.0005"
    run = {"runners": runners, "envs": ENVS}
    experiment = Experiment(data={"source": source}, algorithm={"name": name}, run=run)
    return closing(Training(MarketTask.load(experiment)))


def sample(training, rounds=10):
    algorithm = training.algorithm
    taken = (
        algorithm._sampler.take(algorithm.learner_group.local.acting_weights(), 0)
        for _ in range(rounds)
    )
    return sum(each.rollout.steps for samples in taken for each in samples)


def spin():
    return sum(i * i for i in range(5_000_000)) and 1


def speed():
    """Beside it, how much a second process adds on this machine to work that shares nothing."""
    remote = ray.remote(num_cpus=0)(spin)
    with start(1) as one, start(2) as two:
        runs = {("sampling", 1): partial(sample, one), ("sampling", 2): partial(sample, two)}
        for n in (1, 2):
            runs["loop", n] = lambda n=n: sum(ray.get([remote.remote() for _ in range(n)]))
        rate = rates(runs)
    rows = [
        (
            name,
            f"{rate[key, 1]:,.1f}",
            f"{rate[key, 2]:,.1f}",
            f"{rate[key, 2] / rate[key, 1]:.2f}×",
        )
        for key, name in (("sampling", "steps sampled"), ("loop", "plain Python loops"))
    ]
    table(("a second", "1 process", "2 processes", "ratio"), rows)


def memory(bars):
    with start(2, bars) as training:
        sample(training, 20)
        group = training.algorithm.env_runner_group
        pids = group.foreach_env_runner(lambda runner: os.getpid(), local_env_runner=False)
        market = training.algorithm._market
        private = psutil.Process(pids[0]).memory_full_info().uss
        return f"{bars:,}", (market.tape.nbytes + market.features.nbytes) >> 20, private >> 20


def costs(name):
    with start(0, name=name) as training:
        algorithm = training.algorithm
        training.advance(100_000)
        rollout = algorithm._sampler.take(
            algorithm.learner_group.local.acting_weights(), training.steps
        )[0].rollout
        learner = algorithm.learner_group.local
        rate = rates(
            {
                "sample": partial(sample, training, 5),
                "learn": lambda: learner.learn([rollout], training.steps) and rollout.steps,
            }
        )
        weights = sum(
            tensor.nbytes for tensor in algorithm.learner_group.local.acting_weights().values()
        )
    size = len(pickle.dumps(rollout.numpy())) / rollout.steps
    times = (f"{1e6 / rate[part]:.2f}" for part in ("sample", "learn"))
    return name.upper(), f"{size:.0f}", f"{weights:,}", *times


if __name__ == "__main__":
    with ray_session(8):
        speed()
        time.sleep(5)  # for those runners to exit
        table(("bars", "market, MiB", "private to a runner, MiB"), map(memory, (10**4, 10**7)))
        header = ("", "bytes a step", "bytes of weights", "µs to sample", "µs to learn")
        table(header, map(costs, ("ppo", "a2c", "dqn")))
