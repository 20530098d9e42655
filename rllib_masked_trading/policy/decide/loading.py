"""A policy's stored tensors as a `Scorer`. Only a network that is no perceptron imports torch."""

from typing import Any

import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.decide.scoring import Ensemble, Perceptron, Scorer
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.policy.saved.store import Tensors, layers, member_tensors, misfit


def make_scorer(manifest: Manifest, tensors: Tensors) -> Scorer:
    members = member_tensors(manifest, tensors)
    if manifest.network.name == "mlp":  # still a perceptron, so that compiled loops can call it
        each = [make_perceptron(manifest, own) for own in members]
        flat = ("weights", "forecaster_weights", "support")
        arrays: dict[str, Any] = {n: np.concatenate([getattr(p, n) for p in each]) for n in flat}
        return each[0]._replace(members=len(each), **arrays)
    scorers = [_torch_scorer(manifest, own) for own in members]
    return Ensemble(scorers) if len(scorers) > 1 else scorers[0]


def _torch_scorer(manifest: Manifest, tensors: Tensors) -> Scorer:
    if manifest.network.rl_module:
        from rllib_masked_trading.policy.decide.module_scorer import ModuleScorer, load_module

        is_q = manifest.network.algorithm == "dqn"
        return ModuleScorer(load_module(manifest, tensors), is_q, manifest.temperature)
    from rllib_masked_trading.policy.decide.torch_scorer import TorchScorer, load_network

    return TorchScorer(load_network(manifest.network, tensors, manifest.env), manifest.temperature)


def make_perceptron(manifest: Manifest, tensors: Tensors) -> Perceptron:
    """Compiled code checks no bounds, so every shape is checked here."""
    spec = manifest.network
    support = tensors.get("support", np.zeros(0)).astype(np.float32)
    forecaster = layers(tensors, "forecaster")
    inputs = spec.observation_size + bool(forecaster)
    outputs = (spec.actions + spec.dueling) * max(len(support), 1)
    weights, sizes = _flatten(layers(tensors, "policy"), inputs, outputs)
    perceptron = Perceptron(
        weights,
        sizes,
        tanh=spec.activation == "tanh",
        dueling=spec.dueling,
        support=support,
        temperature=manifest.temperature,
    )
    if not forecaster:
        return perceptron
    weights, sizes = _flatten(forecaster, spec.observation_size, 1)
    return perceptron._replace(forecaster_weights=weights, forecaster_sizes=sizes)


def _flatten(
    network: list[tuple[np.ndarray, np.ndarray]], inputs: int, outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    sizes = [inputs, *(bias.size for _, bias in network)]
    shapes = [weight.shape for weight, _ in network]
    if not network or sizes[-1] != outputs or shapes != list(zip(sizes[1:], sizes, strict=False)):
        raise misfit()
    flat = np.concatenate([part for weight, bias in network for part in (weight.T.ravel(), bias)])
    if not np.isfinite(flat).all():
        raise UserError("the policy's weights are not finite")
    return flat.astype(np.float32), np.array(sizes, np.int64)
