"""Checks a GPU against the CPU, then times it beside one CPU thread. Needs no Ray.

python -m benchmarks.gpu [--envs 65536]

With NUMBA_ENABLE_CUDASIM=1 and `--device cpu --envs 2`, the parity checks run without one.
"""

import argparse
import sys
import traceback
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from gymnasium.spaces import Box

from benchmarks.common import rates, table
from benchmarks.graphs import Round
from rllib_masked_trading.learning.dqn.trainer import DQNTrainer
from rllib_masked_trading.learning.on_policy.trainer import OnPolicyTrainer
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.trainer import Plan
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.plugin.rllib.sources import pick_device
from tests.market.sim.cuda_parity import check_parity

ALGORITHMS, SEED = ("ppo", "dqn"), np.random.SeedSequence(0)


@contextmanager
def code_for(device):
    """`None` is the CPU with its compiled code. Any device, the CPU too, runs a GPU's code."""
    usual = devices.compiles
    devices.compiles = usual if device is None else lambda tensor: False
    try:
        yield
    finally:
        devices.compiles = usual


def build(market, device, name, envs, **changes):
    """The reference work, with its batches grown in step with the envs."""
    from rllib_masked_trading.market.sim.cuda import CudaBooks

    sizes = {"minibatch_size": 8 * envs, "batch_size": 4 * envs, "warmup_steps": 0}
    settings = AlgorithmSettings(name=name, **sizes | changes)
    space = Box(-10, 10, (market.observation_size,))
    network = Network(space, len(market.levels), settings.architecture()).to(device or "cpu")
    source = (CudaBooks if device else Books)(market, envs, SEED)
    length, scale = settings.rollout_length, market.reward_scale
    trainer = (DQNTrainer if network.is_q else OnPolicyTrainer)(network, Plan(settings))
    return Round(Collector(source, network, envs, length, SEED, scale), trainer)


def same_update(market, device, name):
    """One step on all the rows, so that no random draw enters."""
    whole = {"minibatch_size": 1 << 20, "epochs": 1, "replay_ratio": 1}
    cpu = build(market, None, name, 8, **whole)
    rollout, _ = cpu.collector.collect(0.5)
    cpu.trainer.update([rollout], rollout.steps)
    with code_for(device):
        gpu = build(market, device, name, 8, **whole)
        gpu.trainer.update([rollout], rollout.steps)
    got, expected = gpu.trainer.adam.gradient.cpu(), cpu.trainer.adam.gradient
    assert expected.any()
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-6)


def never_waits(market, device, name):
    work = build(market, device, name, 1024)
    for mode in ("default", "error"):
        work.prepare()
        torch.cuda.set_sync_debug_mode(mode)
        try:
            work.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    rollout = work.collector.buffers()
    assert rollout.mask[:-1].gather(2, rollout.action.unsqueeze(2)).all()


def same_in_a_graph(market, device, name):
    eager, graphed = (build(market, device, name, 1024) for _ in range(2))
    for work, run, count in ((eager, eager.run, 5), (graphed, graphed.captured(), 2)):
        for _ in range(count):
            work.prepare()
            run()
    weights = (work.trainer.adam.weights for work in (eager, graphed))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


def verdicts(market, device):
    checks = {"the simulator equals the CPU's": partial(check_parity, device, 12, 40)}
    kinds = {"a gradient equals the CPU's": same_update}
    if device.type == "cuda":
        kinds["the host never waits, and no action is illegal"] = never_waits
        kinds["a CUDA graph trains the same weights"] = same_in_a_graph
    for name in ALGORITHMS:
        checks |= {f"{name}: {k}": partial(f, market, device, name) for k, f in kinds.items()}
    for title, check in checks.items():
        try:
            check()
            yield title, "yes"
        except Exception as error:  # one fault should not hide the other results
            traceback.print_exc()
            yield title, f"NO: {type(error).__name__}"


def speeds(market, device, name, envs, graphs):
    def timed(work, run):
        def turn():
            with code_for(device):
                for _ in range(repeats):
                    work.prepare()
                    run()
            float(work.trainer.adam.weights[0])  # waits for the device
            return repeats * work.size

        return turn

    def as_train_does():
        rollout, _ = work.collector.collect(work.epsilon)
        work.trainer.update([rollout], work.steps)

    repeats = 1 if name == "ppo" or (device and device.type == "cpu") else 32
    with code_for(device):
        work = build(market, device, name, envs)
        runs = {"sampled": timed(work, lambda: work.collector.roll(0.1))}
        runs["trained"] = timed(work, as_train_does)
        if graphs:
            other = build(market, device, name, envs)
            runs["trained in a CUDA graph"] = timed(other, other.captured())
    return rates(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=65_536)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = pick_device(options.device == "cuda", "the GPU count")
    market = build_market(data={"source": "synthetic:random-walk"}, rules={"min_hold_bars": 2})
    checked = dict(verdicts(market, device))
    table(("check", "holds"), checked.items())
    rows = []
    for name, envs in zip(ALGORITHMS, (256, 64), strict=True):
        graphs = checked.get(f"{name}: a CUDA graph trains the same weights") == "yes"
        cpu = speeds(market, None, name, envs, graphs=False)
        for work, rate in speeds(market, device, name, options.envs, graphs).items():
            base = cpu[work.split()[0]]
            rows.append((f"{name}, {work}", f"{base:,.0f}", f"{rate:,.0f}", f"{rate / base:.1f}×"))
    title = torch.cuda.get_device_name() if device.type == "cuda" else "a GPU's code on the CPU"
    table(("steps a second", "CPU", f"{title}, {options.envs:,} envs", "ratio"), rows)
    sys.exit(set(checked.values()) != {"yes"})
