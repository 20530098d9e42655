"""A policy's stored tensors as a torch network. Importing this imports torch."""

import numpy as np
from gymnasium.spaces import Box

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.flatten import FlatSpace, box_space
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.settings import Architecture
from rllib_masked_trading.policy.saved.manifest import NetworkSpec
from rllib_masked_trading.policy.saved.spaces import EnvSpec
from rllib_masked_trading.policy.saved.store import Tensors, layers


def load_network(spec: NetworkSpec, tensors: Tensors, env: EnvSpec | None = None) -> Network:
    """The saved part of a network: its critic and its noise are not kept."""
    shape = spec.items[:2] if spec.items else spec.observation_size
    unbounded = np.full(shape, np.inf, np.float32)
    low, high = tensors.get("space.low", -unbounded), tensors.get("space.high", unbounded)
    forecaster = [len(bias) for _, bias in layers(tensors, "forecaster")]
    architecture = Architecture(
        network=spec.name,
        **spec.model_dump(include={"options", "hidden", "activation", "window", "dueling"}),
        forecaster=tuple(forecaster[:-1]) if forecaster else None,
        atoms=len(tensors.get("support", [0])),
    )
    space = Box(low, high)
    if env and isinstance(flat := box_space(env.observation.build()), FlatSpace):
        space = flat  # whose structure a user's class may read
    network = Network(space, spec.actions, architecture)
    network.load_tensors(tensors)
    if not (network.weights.isfinite().all() and network.forecaster.isfinite().all()):
        raise UserError("the policy's weights are not finite")
    return network
