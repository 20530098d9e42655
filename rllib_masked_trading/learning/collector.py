"""Steps a vector of envs with a network, and stores only what happened."""

import math
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.learning.actor import Actor
from rllib_masked_trading.learning.rollout import CARRIED, FINAL, Rollout, is_step
from rllib_masked_trading.learning.state import new_generator, restore_generator, snapshot
from rllib_masked_trading.market.market import Step
from rllib_masked_trading.masking.categorical import log_probabilities
from rllib_masked_trading.networks.network import Network

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Source(Protocol):
    """A vector of envs that writes into the caller's arrays, and restarts within `advance`."""

    on_device: bool  # if so it also has `view(tensor)`, which gives the arrays that it takes

    def reset(self, out: Step) -> None: ...

    def advance(self, actions: Any, mask: Any, out: Step) -> None:
        """May overwrite an action with NO_STEP, to say that the env did not take it."""

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: dict[str, Any]) -> None: ...


def _layout(network: Network, length: int, envs: int) -> Layout:
    """Widest types first, so that each column is aligned in one block of bytes."""
    steps, states = (length, envs), (length + 1, envs)
    size, actions = network.observation_size, network.actions
    layout = network.layout
    parameters = layout.parameter_size if layout else 0 if network.is_q else actions
    return {
        "action": ((*steps, layout.columns), torch.float32) if layout else (steps, torch.int64),
        "observation": ((*states, size), torch.float32),
        "final_observation": ((*steps, size), torch.float32),
        "state": ((*states, network.state_size), torch.float32),
        "final_state": ((*steps, network.state_size), torch.float32),
        "log_p": ((*steps, parameters), torch.float32),
        "label": (states, torch.float32),
        "reward": (steps, torch.float32),
        "raw_reward": (steps, torch.float32),
        "mask": ((*states, actions), torch.bool),
        "final_mask": ((*steps, actions), torch.bool),
        "terminated": (steps, torch.bool),
        "truncated": (steps, torch.bool),
    }


def _sizes(layout: Layout) -> list[int]:
    return [math.prod(shape) * dtype.itemsize for shape, dtype in layout.values()]


def _columns(block: Tensor, layout: Layout) -> dict[str, Tensor]:
    return {
        name: part.view(dtype).view(shape)
        for part, (name, (shape, dtype)) in zip(
            block.split(_sizes(layout)), layout.items(), strict=True
        )
    }


def _steps(columns: dict[str, Tensor], view: Any) -> list[tuple[Any, Any, Step]]:
    """The arguments of `Source.advance` at each step."""
    return [
        (
            view(columns["action"][t]),
            view(columns["mask"][t]),
            Step(*(view(columns[name][t + (name in CARRIED)]) for name in Step._fields)),
        )
        for t in range(len(columns["action"]))
    ]


class Collector:
    """The buffers are one block on the network's device, so a rollout leaves it in one copy."""

    def __init__(
        self,
        source: Source,
        network: Network,
        envs: int,
        length: int,
        seed: np.random.SeedSequence,
        reward_scale: float = 1,
        stream: int = 0,
    ) -> None:
        self.source, self.network, self.envs, self.length = source, network, envs, length
        self.device = network.weights.device
        self._reward_scale, self._stream, self._index = reward_scale, stream, 0
        self._generator = new_generator(seed, self.device)
        self._actor = Actor(network, self._generator)
        self._layout = _layout(network, length, envs)
        size = sum(_sizes(self._layout))
        self._block = torch.zeros(size, dtype=torch.uint8, device=self.device)
        self._columns = self._written = _columns(self._block, self._layout)
        if not source.on_device and self.device.type != "cpu":  # envs here, inference there
            self._written = _columns(torch.zeros(size, dtype=torch.uint8), self._layout)
        view = source.view if source.on_device else Tensor.numpy  # type: ignore[attr-defined]
        self._steps = _steps(self._written, view)
        names = ("observation", "mask", "state", "action")
        self._slots = list(zip(*(self._written[name].unbind() for name in names), strict=False))
        self._written["label"].fill_(torch.nan)
        source.reset(self._steps[-1][2])

    @torch.no_grad()
    def roll(self, epsilon: float | None) -> None:
        """Fill the buffers. With a source on the device, the host never waits in here."""
        columns, device = self._columns, self.device
        for name in CARRIED:
            self._written[name][0] = self._written[name][-1]
        self._actor.prepare(self.length, self.envs, epsilon)
        scores = []
        for t, (observation, mask, state, action) in enumerate(self._slots):
            choice = self._actor(t, observation.to(device), mask.to(device), state.to(device))
            action.copy_(choice.action)
            scores.append(choice.scores)
            self.source.advance(*self._steps[t])
            if self.network.state_size:
                self._carry(t, choice.state)
        if self._written is not columns:
            for name, column in columns.items():
                column.copy_(self._written[name])
        if self.network.layout:
            columns["log_p"].copy_(torch.stack(scores).mT)
        elif not self.network.is_q:
            log_p = log_probabilities(torch.stack(scores), columns["mask"][:-1].mT, 1)
            columns["log_p"].copy_(log_p.mT)
        columns["reward"] *= self._reward_scale

    def _carry(self, t: int, state: Tensor) -> None:
        """Keep a recurrent network's state after step `t`. A new episode starts from zeros."""
        written = self._written
        written["final_state"][t] = state
        restarts = written["terminated"][t] | written["truncated"][t]
        restarts |= ~is_step(written["action"][t], 1)
        written["state"][t + 1] = written["final_state"][t].masked_fill(restarts.unsqueeze(1), 0)

    def collect(
        self, epsilon: float | None, destination: torch.device | None = None
    ) -> tuple[Rollout, Tensor]:
        """A rollout on `destination`, and its raw rewards. `epsilon=None` acts greedily."""
        self.roll(epsilon)
        columns = _columns(self._block.to(destination or self.device, copy=True), self._layout)
        ended = (columns["terminated"] | columns["truncated"]).nonzero(as_tuple=True)
        for name in FINAL:
            columns[name] = columns[name][ended]
        raw_reward = columns.pop("raw_reward")
        steps = int(is_step(columns["action"]).sum())
        self._index += 1
        return Rollout(**columns, steps=steps, stream=self._stream, index=self._index), raw_reward

    def get_state(self) -> dict[str, Any]:
        state = {name: self._written[name][-1] for name in CARRIED}
        random, source = self._generator.get_state(), self.source.get_state()
        return snapshot(state | {"random": random, "source": source, "index": self._index})

    def set_state(self, state: dict[str, Any]) -> None:
        restore_generator(self._generator, state["random"])
        if state["source"]:  # other envs cannot be saved, so they go on from their own reset
            self.source.set_state(state["source"])
            self._index = state["index"]
            for name in state.keys() & CARRIED:  # format 1 has no recurrent state
                self._written[name][-1] = torch.tensor(state[name])
