"""The towers of one algorithm, over its flat vectors of weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.distribution import masked_parameters
from rllib_masked_trading.networks.building import build_set_towers, build_tower
from rllib_masked_trading.networks.encoded import EncodedTower
from rllib_masked_trading.networks.heads import expected, q_head
from rllib_masked_trading.networks.noise import initial_scales
from rllib_masked_trading.networks.perceptron import Perceptron
from rllib_masked_trading.networks.sets import SetTower
from rllib_masked_trading.networks.settings import OPTIONS, Architecture, WindowShape, network_name
from rllib_masked_trading.networks.tower import Inputs, Outputs, Tower


class Towers(NamedTuple):
    actor: Tower  # the policy, or the Q network
    critic: Tower | None = None


class Network(nn.Module):
    """`weights` holds the actor, followed by the critic or by the noise scales.

    A recurrent network's state `[B, state_size]` is the actor's, followed by the critic's.
    """

    layout: ActionLayout | None  # None for Discrete actions, which have a path of their own
    weights: Tensor
    support: Tensor
    target: Tensor

    def __init__(
        self,
        space: Box,
        actions: int | ActionLayout,
        architecture: Architecture,
        seed: int = 0,
        towers: Towers | None = None,
    ) -> None:
        """`towers` takes the place of those that the architecture names."""
        super().__init__()
        if architecture.window is None:
            architecture = architecture.model_copy(update={"window": WindowShape.of(space.shape)})
        self.space, self.architecture = space, architecture
        self.actions = actions if isinstance(actions, int) else actions.mask_size
        self.layout = None if isinstance(actions, int) or actions.is_flat else actions
        self._masks_itself = towers is not None  # as an RLModule does
        self.observation_size = math.prod(space.shape)
        self.is_q, self.atoms = not architecture.critic, architecture.atoms
        self.dueling, self.noisy = architecture.dueling, architecture.noisy
        self.forecasts = architecture.forecaster is not None
        generator = torch.Generator().manual_seed(seed)
        self.actor, self.critic = towers or self._build(generator)
        self.state_size = self.actor.state_size + (self.critic.state_size if self.critic else 0)

        parts = [self.actor.initial()]
        if self.critic:
            parts.append(self.critic.initial())
        elif self.noisy:
            parts.append(initial_scales(self.actor))
            if not parts[1].any():
                name = network_name(architecture.network)
                raise UserError(f"noisy acts on nn.Linear layers, and the network {name} has none")
        if isinstance(self.actor, Perceptron | SetTower):
            self.weights = nn.Parameter(torch.cat(parts))
        else:  # its module's own parameters are views of this
            self.register_buffer("weights", torch.cat(parts))
        sizes = (self.observation_size, *(architecture.forecaster or ()), 1)
        self.predictor = Perceptron(sizes, architecture.activation == "tanh", 0.1, generator)
        self.forecaster = nn.Parameter(
            self.predictor.initial() if self.forecasts else torch.zeros(0)
        )
        self.register_buffer("target", torch.cat(parts) if self.is_q else torch.zeros(0))
        self.register_buffer("support", torch.linspace(*architecture.support, self.atoms))
        self.attach()

    def _build(self, generator: torch.Generator) -> Towers:
        architecture, space = self.architecture, self.space
        if architecture.network == "set":
            actions = None if self.layout else self.actions
            return Towers(*build_set_towers(architecture, space, actions, generator))
        if self.forecasts:
            unbounded = np.float32(np.inf)
            space = Box(np.append(space.low, -unbounded), np.append(space.high, unbounded))
        outputs = (self.actions + self.dueling) * self.atoms
        if self.layout:
            outputs = self.layout.output_size
        actor = build_tower(architecture, space, outputs, 0.01, generator)
        if self.is_q:
            return Towers(actor)
        return Towers(actor, build_tower(architecture, space, 1, 0.1, generator))

    def attach(self, gradient: Tensor | None = None, d_forecaster: Tensor | None = None) -> None:
        """Point the towers at the weights, and at where a trainer wants their gradients."""
        weights, count = self.weights.data, self.actor.count
        self._gradients = gradient, d_forecaster
        self.actor.attach(weights[:count], None if gradient is None else gradient[:count])
        if self.critic:
            self.critic.attach(weights[count:], None if gradient is None else gradient[count:])
        if self.forecasts:
            self.predictor.attach(self.forecaster.data, d_forecaster)
        self._acting = {"weights": weights if self.is_q or self.state_size else weights[:count]}
        self._acting |= {"forecaster": self.forecaster.data} if self.forecasts else {}
        self._acting |= {"support": self.support} if self.atoms > 1 else {}

    def matrices(self, flat: Tensor) -> list[Tensor]:
        """Where the towers' linear layers lie in a vector that is laid out as `weights` is."""
        count = self.actor.count
        layers = self.actor.layers(flat[:count])
        layers += self.critic.layers(flat[count:]) if self.critic else []
        return [layer.weight for layer in layers]

    def train_in_bfloat16(self) -> None:
        """For sampling and learning alike, so that PPO's ratio starts at 1. `forward`, `values` and
        a saved policy stay in float32. Call it before a trainer attaches."""
        self._set_rounding(True)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Meanwhile it scores as a saved policy does."""
        before = self.actor.rounds
        self._set_rounding(False)
        try:
            yield
        finally:
            self._set_rounding(before)

    def _set_rounding(self, rounds: bool) -> None:
        if rounds != self.actor.rounds:
            for tower in filter(None, (self.actor, self.critic)):
                tower.rounds = rounds
            self.attach(*self._gradients)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.weights.data_ptr()
        super()._apply(fn, recurse)
        # Even where nothing moves, a GRU or an LSTM on a GPU packs its weights into new memory.
        self.attach(*self._gradients if self.weights.data_ptr() == before else ())
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.attach()  # a copy's views no longer share memory

    def features(self, observations: Tensor, traceable: bool = False) -> Tensor:
        """The observations `[..., D]`, with the forecast after them. It carries no gradient."""
        if not self.forecasts:
            return observations
        rows = observations.flatten(0, -2)
        if traceable:
            forecast = self.predictor.of(self.forecaster.data, rows)
        else:
            forecast = self.predictor.forward(Inputs(rows)).output
        return torch.cat([observations, forecast.view(*observations.shape[:-1], 1)], -1)

    def actor_state(self, state: Tensor | None) -> Tensor | None:
        return state[:, : self.actor.state_size] if self.state_size and state is not None else None

    def critic_state(self, state: Tensor | None) -> Tensor | None:
        return state[:, self.actor.state_size :] if self.state_size and state is not None else None

    def scores(self, output: Tensor, mask: Tensor) -> Tensor:
        """Unmasked logits or Q-values `[A, B]`, from the actor's output and `mask [A, B]`."""
        return expected(q_head(output, mask, self.dueling), self.support) if self.is_q else output

    def masked(self, output: Tensor, mask: Tensor) -> Tensor:
        """The layout's parameters `[B, P]`, from the actor's output and `mask [B, A]`."""
        assert self.layout
        return output.T if self._masks_itself else masked_parameters(self.layout, output.T, mask)

    def forward(
        self,
        observations: Tensor,
        mask: Tensor | None = None,
        state: Tensor | None = None,
        target: bool = False,
    ) -> Outputs:
        """`scores` without noise, and the actor's next state. Q and set networks read the mask.

        Observations are `[B, D]`, or for a recurrent network also `[L, B, D]`, and the mask and the
        scores have `A` in place of `D`. `state` is the actor's alone, and zeros unless given.
        """
        tower, weights = self.actor, self.weights[: self.actor.count]
        if target:
            weights = self.target[: tower.count]
            tower = tower.twin(weights)
        output, state = self._evaluate(tower, weights, Inputs(observations, mask, state))
        scores = output if mask is None else self.scores(output, mask.flatten(0, -2).T)
        return Outputs(scores.T.unflatten(0, observations.shape[:-1]), state)

    def values(
        self, observations: Tensor, state: Tensor | None = None, mask: Tensor | None = None
    ) -> Outputs:
        """The critic's values `[B]` or `[L, B]`, and its next state."""
        assert self.critic
        weights = self.weights[self.actor.count :]
        output, state = self._evaluate(self.critic, weights, Inputs(observations, mask, state))
        return Outputs(output[0].view(observations.shape[:-1]), state)

    def _evaluate(self, tower: Tower, weights: Tensor, inputs: Inputs) -> Outputs:
        features, state = self.features(inputs.features, traceable=True), inputs.state
        if isinstance(tower, Perceptron):
            return Outputs(tower.of(weights, features))
        if isinstance(tower, SetTower):
            mask = None if inputs.mask is None else inputs.mask.flatten(0, -2)
            return Outputs(tower.of(weights, Inputs(features.flatten(0, -2), mask)))
        if tower.state_size and state is None:
            state = features.new_zeros(features.shape[-2], tower.state_size)
        forward = tower.by_torch if isinstance(tower, EncodedTower) else tower.forward
        return forward(Inputs(features, inputs.mask, state))

    def acting_weights(self) -> dict[str, Tensor]:
        """All that a runner needs, not copied. It steps a recurrent critic too, for its state."""
        if isinstance(self.actor, Perceptron):
            return self._acting
        return self._acting | dict(self.actor.named_buffers("actor"))  # a module may replace them

    def load_acting_weights(self, weights: Mapping[str, Any]) -> None:
        for name, mine in self.acting_weights().items():
            given = weights[name]
            mine.copy_(given if isinstance(given, Tensor) else torch.tensor(given))

    def tensors(self) -> dict[str, np.ndarray]:
        """The tensors of a saved policy."""
        tensors = {name: np.array(t.cpu().numpy(), order="C") for name, t in self._saved().items()}
        if self.architecture.network not in OPTIONS:  # a user's class may have read the bounds
            tensors |= {"space.low": self.space.low.copy(), "space.high": self.space.high.copy()}
        return tensors

    def load_tensors(self, tensors: Mapping[str, np.ndarray]) -> None:
        mine = self._saved()
        given = {name: array for name, array in tensors.items() if not name.startswith("space.")}
        for name in sorted(mine.keys() | given.keys()):
            shapes = [
                list(side[name].shape) if name in side else "absent" for side in (given, mine)
            ]
            if shapes[0] != shapes[1]:
                raise UserError(
                    f"the weights do not fit {network_name(self.architecture.network)}: "
                    f"{name} is {shapes[0]} in the policy and {shapes[1]} in the network"
                )
            mine[name].copy_(torch.tensor(given[name]))

    def _saved(self) -> dict[str, Tensor]:
        towers = {"policy": self.actor} | ({"forecaster": self.predictor} if self.forecasts else {})
        saved = {
            f"{name}.{key}": tensor
            for name, tower in towers.items()
            for key, tensor in tower.tensors().items()
        }
        return saved | ({"support": self.support} if self.atoms > 1 else {})
