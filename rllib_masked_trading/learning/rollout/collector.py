"""Steps a vector of envs with a network, and stores only what happened."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.envs.source import Source, Step, is_step, new_step, step_at
from rllib_masked_trading.learning.graphs import graphs_for
from rllib_masked_trading.learning.guidance import guided_reward
from rllib_masked_trading.learning.rollout.actor import Actor
from rllib_masked_trading.learning.rollout.batch import CARRIED, FINAL, Column, Rollout
from rllib_masked_trading.learning.rollout.fused import FusedRollout
from rllib_masked_trading.learning.state import new_generator, restore_generator, snapshot
from rllib_masked_trading.masking.categorical import log_probabilities
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.perceptron import fused_of

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


def _layout(network: Network, length: int, envs: int, rows: bool, guided: bool) -> Layout:
    """Widest types first, so that each column is aligned in one block of bytes."""
    steps, layout = (length, envs), network.layout
    parameters = layout.parameter_size if layout else 0 if network.is_q else network.actions
    columns: Layout = {
        "row": ((length if rows else 0, envs), torch.int64),
        "action": ((*steps, layout.columns), torch.float32) if layout else (steps, torch.int64),
        "state": ((length + 1, envs, network.state_size), torch.float32),
        "final_state": ((*steps, network.state_size), torch.float32),
        "log_p": ((*steps, parameters), torch.float32),
    }
    step = new_step(0, network.observation_size, network.actions, guided)
    for name, array in step._asdict().items():
        shape = (length + (name in CARRIED), envs, *array.shape[1:])
        columns[name] = shape, torch.bool if array.dtype == bool else torch.float32
    return dict(sorted(columns.items(), key=lambda column: -column[1][1].itemsize))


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
    steps: Any = Step._make(columns[name] for name in Step._fields)
    return [
        (view(action), view(steps.mask[t]), Step._make(map(view, step_at(steps, t))))
        for t, action in enumerate(columns["action"])
    ]


class Collector:
    """The buffers are one block, where the envs are, so a rollout leaves a GPU in one copy."""

    def __init__(
        self,
        source: Source,
        network: Network,
        envs: int,
        length: int,
        seed: np.random.SeedSequence,
        reward_scale: float = 1,
        stream: int = 0,
        graphs: bool = True,
    ) -> None:
        self.source, self.network, self.envs, self.length = source, network, envs, length
        self.device, self._names = network.weights.device, source.names
        self._width = envs * self._names
        self._reward_scale, self._stream, self._index = reward_scale, stream, 0
        self.generator = new_generator(seed, self.device)
        self.actor = Actor(network, self.generator)
        self._graphs = graphs_for(network, self.generator) if graphs and source.on_device else None
        step = source.compiled_step() if network.atoms == 1 and not network.forecasts else None
        self._fused = FusedRollout(source, step) if step else None
        self._windows = source.windows() if network.is_q else None
        self._layout = _layout(network, length, self._width, bool(self._windows), source.guided)
        home = self.device if source.on_device else "cpu"
        self._block = torch.zeros(sum(_sizes(self._layout)), dtype=torch.uint8, device=home)
        self._columns = columns = _columns(self._block, self._layout)
        self._arrays = {} if source.on_device else {k: c.numpy() for k, c in columns.items()}
        view = source.view
        self._steps, self._rows = _steps(columns, view), list(map(view, columns["row"]))
        names = ("observation", "mask", "state", "action")
        self._slots = list(zip(*(columns[name].unbind() for name in names), strict=False))
        self._preference = torch.zeros(self._width, network.actions, device=home).double()
        self._preference_view = view(self._preference)
        columns["label"].fill_(torch.nan)
        source.reset(self._steps[-1][2])

    @torch.no_grad()
    def roll(self, epsilon: float | None) -> None:
        """Fill the buffers. With a source on the device, the host never waits in here."""
        if self._graphs:
            self.actor.epsilon.set(epsilon or 0)
            self._graphs.run(epsilon is None, lambda: self._roll(epsilon))
        else:
            self._roll(epsilon)
        self._index += 1

    def _roll(self, epsilon: float | None) -> None:
        columns: dict[str, Any] = self._arrays or self._columns
        actor = self.actor
        for name in CARRIED:
            columns[name][0] = columns[name][-1]
        actor.prepare(self.length, self._width, epsilon)
        if self._fused and (tower := fused_of(actor.tower)):
            scores = self._fused.play(tower, columns, actor.noise.numpy(), actor.at_random.numpy())
            if self.source.joint and not self.network.is_q:
                self._write_log_p(torch.from_numpy(scores))
        else:
            self._play(greedy=epsilon is None)
        columns["reward"] *= self._reward_scale
        if self.source.guided:
            columns["reward"] += guided_reward(columns["guide"][:-1], columns["action"])

    def _play(self, greedy: bool) -> None:
        device, scores = self.device, []
        for t, (observation, mask, state, action) in enumerate(self._slots):
            choice = self.actor(t, observation.to(device), mask.to(device), state.to(device))
            if self.source.joint and choice.preference is not None:
                # It narrows the stored mask too, and so `log_p` is that of what is drawn.
                self._preference.copy_(choice.preference)
                self.source.choose(self._preference_view, greedy, *self._steps[t][:2])
            else:
                action.copy_(choice.action)
            scores.append(choice.scores)
            if self._windows:
                self.source.locate(self._rows[t])
            self.source.advance(*self._steps[t])
            if self.network.state_size:
                self._carry(t, choice.state)
        if self.network.layout or not self.network.is_q:
            self._write_log_p(torch.stack(scores))

    def _write_log_p(self, scores: Tensor) -> None:
        """From `scores [T, A, N]`, under the masks as they were when each row chose."""
        if not self.network.layout:
            scores = log_probabilities(scores, self._columns["mask"][:-1].to(self.device).mT, 1)
        self._columns["log_p"].copy_(scores.mT)

    def _carry(self, t: int, state: Tensor) -> None:
        """Keep a recurrent network's state after step `t`. A new episode starts from zeros."""
        columns: dict[str, Any] = self._arrays or self._columns
        restarts = columns["terminated"][t] | columns["truncated"][t]
        restarts |= ~is_step(columns["action"][t], 1)
        if self._arrays:
            columns["state"][t + 1] = after = state.cpu().numpy()
            columns["final_state"][t][restarts] = after[restarts]
            columns["state"][t + 1][restarts] = 0
        else:  # with shapes that do not depend on what happened
            columns["final_state"][t] = state
            columns["state"][t + 1] = state.masked_fill(restarts.unsqueeze(1), 0)

    def collect(self, epsilon: float | None, as_arrays: bool = False) -> tuple[Rollout, Column]:
        """A rollout on the network's device, and its raw rewards. `epsilon=None` acts greedily."""
        with self.source.checking():
            self.roll(epsilon)
        if not (as_arrays or self._arrays):
            return self._rollout(_columns(self._block.clone(), self._layout))
        arrays = self._arrays or snapshot(_columns(self._block.cpu(), self._layout), copy=False)
        ended = (arrays["terminated"] | arrays["truncated"]).nonzero()
        columns = {name: c[ended] if name in FINAL else c.copy() for name, c in arrays.items()}
        rollout, raw_reward = self._rollout(columns, np.count_nonzero(is_step(arrays["action"])))
        if as_arrays:
            return rollout, raw_reward
        return rollout.to(self.device), torch.from_numpy(raw_reward)

    def _rollout(self, columns: dict[str, Any], steps: Any = None) -> tuple[Rollout, Column]:
        raw_reward = columns.pop("raw_reward")
        if not self._windows:
            del columns["row"]
        steps = self.length * self.envs if steps is None else int(steps) // self._names
        about: dict[str, Any] = {"stream": self._stream, "index": self._index, "steps": steps}
        about["unused_inputs"] = self.source.unused_inputs
        return Rollout(**columns, **about, windows=self._windows, names=self._names), raw_reward

    def get_state(self) -> dict[str, Any]:
        state = {name: self._columns[name][-1] for name in CARRIED}
        random, source = self.generator.get_state(), self.source.get_state()
        return snapshot(state | {"random": random, "source": source, "index": self._index})

    def set_state(self, state: dict[str, Any]) -> None:
        restore_generator(self.generator, state["random"])
        if state["source"]:  # other envs cannot be saved, so they go on from their own reset
            self.source.set_state(state["source"])
            self._index = state["index"]
            for name in state.keys() & CARRIED:  # earlier formats lack some
                self._columns[name][-1] = torch.tensor(state[name])
