"""What must hold on a GPU, or under Numba's simulator with torch on the CPU. It imports no Ray."""

import sys
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

import numpy as np
import torch
from gymnasium.spaces import Box
from numba import config

from rllib_masked_trading.envs.compiled_env.cuda import CudaEnvs
from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.source import CompiledEnvs
from rllib_masked_trading.envs.source import Step
from rllib_masked_trading.learning import graphs
from rllib_masked_trading.learning.dqn.trainer import DQNTrainer
from rllib_masked_trading.learning.on_policy.trainer import OnPolicyTrainer
from rllib_masked_trading.learning.optimizer import epsilon
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.learning.rollout.episode_returns import EpisodeTally
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.learning.trainer import Plan
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.sim.cuda import CudaBooks
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.plugin.rllib.sources import pick_device
from tests.envs.compiled_env.couriers import Courier
from tests.gpu.books import BOOKS, futures, guided
from tests.learning.recorder import Graph, Recorder
from tests.market.sim.cuda_parity import check_parity

SIMULATED = bool(config.ENABLE_CUDASIM)  # where a thread takes a millisecond
if SIMULATED:  # it polls its threads at each barrier, and holds the interpreter's lock meanwhile
    sys.setswitchinterval(1e-5)
SEED = np.random.SeedSequence(0)
WORKS = {
    "ppo, accounts": ("accounts", {}),
    "dqn, accounts": ("accounts", {"name": "dqn"}),
    "ppo, books": ("books", {}),
    "ppo, a compiled env": ("couriers", {}),
    "ppo with set, a compiled env": ("couriers", {"network": "set"}),
}


def the_device():
    return pick_device(not SIMULATED, "the GPU count")


@contextmanager
def code_for(device):
    """`None` is the CPU with its compiled code. Any device, the CPU too, runs a GPU's code."""
    with ExitStack() as stack:
        if device:
            stack.enter_context(mock.patch.object(devices, "compiles", lambda tensor: False))
        if device and SIMULATED:
            stack.enter_context(mock.patch.object(graphs, "Recorder", Recorder))
        yield


@cache
def market_of(kind):
    if kind == "accounts":
        sections = {"data": {"source": "synthetic:random-walk"}, "rules": {"min_hold_bars": 2}}
    else:
        data = {"source": f"synthetic:random-walk?bars=5000&symbols={3 if SIMULATED else 20}"}
        sections = {
            "data": data,
            "account": {"positions": [-0.1, 0, 0.1]},
            "book": {"max_names": 8},
        }
    return guided(build_market(**sections))


class Training:
    """What `train` does in a round, with its batches grown in step with the envs."""

    def __init__(self, work, device, envs, **changes):
        kind, own = WORKS[work]
        if kind == "couriers":
            env, scale = Courier(20, None), 1
            source = (CudaEnvs if device else CompiledEnvs)(Definition.of(env), envs, SEED)
            space, actions = env.observation_space, int(env.action_space.n)
        else:
            market = market_of(kind)
            envs, scale = -(-envs // market.names), market.reward_scale
            source = (CudaBooks if device else Books)(market, envs, SEED)
            space, actions = Box(-10, 10, (market.observation_size,)), len(market.levels)
        rows = envs * source.names
        sizes = {"minibatch_size": 8 * rows, "batch_size": 4 * rows, "warmup_steps": 0}
        sizes |= {"rollout_length": 4, "replay_capacity": 1000} if SIMULATED else {}
        settings = AlgorithmSettings(**sizes | own | changes)
        network = Network(space, actions, settings.architecture()).to(device or "cpu")
        length, graphed = settings.rollout_length, settings.cuda_graphs
        self.collector = Collector(source, network, envs, length, SEED, scale, graphs=graphed)
        self.trainer = (DQNTrainer if network.is_q else OnPolicyTrainer)(network, Plan(settings))
        self.steps, self._tally = 0, EpisodeTally(envs)

    def round(self):
        rollout, raw_reward = self.collector.collect(epsilon(self.trainer.settings, self.steps))
        self._tally(rollout, raw_reward)
        self.steps += rollout.steps
        return self.trainer.update([rollout], self.steps)


def same_books(kind, device):
    check_parity(device, *((2, 14) if SIMULATED else (300, 100)), BOOKS[kind]())


def same_couriers(device):
    envs, steps = (5, 30) if SIMULATED else (1000, 100)
    cpu, gpu = (kind(Definition.of(Courier()), envs, SEED) for kind in (CompiledEnvs, CudaEnvs))
    expected, rng, ends = cpu.new_step(), np.random.default_rng(0), np.zeros(2)
    tensors = [torch.tensor(array, device=device) for array in expected]
    tensors = [each.float() if each.is_floating_point() else each for each in tensors]
    out = Step(*map(gpu.view, tensors))
    cpu.reset(expected)
    gpu.reset(out)
    for t in range(steps):
        actions = (rng.random(expected.mask.shape) * expected.mask).argmax(1)
        on_device = torch.tensor(actions, device=device)
        cpu.advance(actions, expected.mask, expected)
        with gpu.checking():
            gpu.advance(gpu.view(on_device), out.mask, out)
        for name, array, tensor in zip(Step._fields, expected, tensors, strict=True):
            np.testing.assert_allclose(tensor.cpu().numpy(), array, 0, 1e-6, err_msg=name)
        ends += expected.terminated.sum(), expected.truncated.sum()
        if t == steps // 2:  # a checkpoint moves between the two
            states = gpu.get_state(), cpu.get_state()
            gpu.reset(Step(*(gpu.view(each.clone()) for each in tensors)))
            cpu.set_state(states[0])
            gpu.set_state(states[1])
    got, numbers = gpu.episode_numbers(), cpu.episode_numbers()
    assert ends.all() and got["size"] == numbers["size"] and got["size"][1] == ends.sum()
    assert not gpu.episode_numbers()


def same_update(work, device):
    """One step on all the rows, so that no random draw enters."""
    whole = {"minibatch_size": 1 << 20, "epochs": 1, "replay_ratio": 1}
    cpu = Training(work, None, 8, **whole)
    rollout, _ = cpu.collector.collect(0.5)
    cpu.trainer.update([rollout], rollout.steps)
    with code_for(device):
        gpu = Training(work, device, 8, **whole)
        gpu.trainer.update([rollout], rollout.steps)
    got, expected = gpu.trainer.adam.gradient.cpu(), cpu.trainer.adam.gradient
    assert expected.any() and (got - expected).norm() < 1e-3 * expected.norm()


@contextmanager
def no_waiting():
    with ExitStack() as stack:
        if SIMULATED:
            stack.enter_context(Graph())  # which refuses what would wait
        else:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def never_waits(work, device, learns=True, **changes):
    with code_for(device), torch.no_grad():
        training = Training(work, device, 2 if SIMULATED else 1024, cuda_graphs=False, **changes)
        training.round()
        rollout, _ = training.collector.collect(0.1)
        with no_waiting():
            training.collector.roll(0.1)
            if learns:
                training.trainer.train_on([rollout], rollout.steps)
    assert rollout.mask[:-1].gather(2, rollout.action.unsqueeze(2)).all()
    assert WORKS[work][0] == "books" or not rollout.mask.all()


def same_in_graphs(work, device):
    with code_for(device):
        envs = 2 if SIMULATED else 1024
        sides = [Training(work, device, envs, cuda_graphs=graphed) for graphed in (False, True)]
        start = sides[0].trainer.adam.weights.clone()
        for training in sides * 5:
            training.round()
    assert sides[1].trainer.graphs and sides[1].trainer.adam.steps == sides[0].trainer.adam.steps
    plain, graphed = (training.trainer.adam.weights for training in sides)
    assert (graphed - plain).norm() < 0.02 * (plain - start).norm()


def follows_its_weights(network, device):
    """After a move to the device that it is on, as each evaluation makes."""
    with code_for(device):
        training = Training("ppo, accounts", device, 2, network=network)
        moved = training.trainer.network.to(device)
        before = [parameter.detach().clone() for parameter in moved.actor.parameters()]
        training.round()
    assert not any(map(torch.equal, before, moved.actor.parameters()))


def checks():
    """By title, each a function of the device."""
    accounts = (12, 40) if SIMULATED else (1000, 200)
    found = {
        "accounts step as on the CPU": lambda device: check_parity(device, *accounts),
        "guided futures step as on the CPU": lambda device: check_parity(
            device, *accounts, guided(futures(together=False))
        ),
        **{f"{kind} step as on the CPU": partial(same_books, kind) for kind in BOOKS},
        "a compiled env steps as on the CPU": same_couriers,
    }
    kinds = {
        "a gradient equals the CPU's": same_update,
        "the host never waits, and no action is illegal": never_waits,
        "graphs train as plain calls do": same_in_graphs,
    }
    for work in WORKS:
        found |= {f"{work}: {title}": partial(check, work) for title, check in kinds.items()}
    for name in ("gru", "lstm"):
        found[f"{name} follows its weights"] = partial(follows_its_weights, name)
    for work, changes in (
        ("ppo, accounts", {"network": "lstm"}),
        ("ppo, accounts", {"forecaster": {"enabled": True}}),
        ("dqn, accounts", {"dueling": True, "atoms": 11, "noisy": True}),
    ):
        title = f"{work}, {', '.join(changes)}: a rollout never waits"
        found[title] = partial(never_waits, work, learns=False, **changes)
    return found
