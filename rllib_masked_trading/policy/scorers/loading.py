"""A policy's stored tensors as a `Scorer`. Only `set` and a user's network import torch."""

from typing import Any

import numba
import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.networks.settings import WindowShape, complete_options
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec
from rllib_masked_trading.policy.saved.store import Tensors, layers, member_tensors, misfit
from rllib_masked_trading.policy.scorers.encoders import ENCODERS
from rllib_masked_trading.policy.scorers.scoring import Ensemble, Perceptron, Scorer


def make_scorer(manifest: Manifest, tensors: Tensors) -> Scorer:
    members = member_tensors(manifest, tensors)
    encoders = () if numba.config.DISABLE_JIT else ENCODERS  # whose vectors Python does not have
    if manifest.network.name in ("mlp", *encoders):  # one scorer, which compiled loops can call
        each = [make_perceptron(manifest, own) for own in members]
        flat = ("weights", "forecaster_weights", "encoder_weights", "support")
        arrays: dict[str, Any] = {n: np.concatenate([getattr(p, n) for p in each]) for n in flat}
        return each[0]._replace(
            members=len(each), state_size=len(each) * each[0].state_size, **arrays
        )
    scorers = [_torch_scorer(manifest, own) for own in members]
    return Ensemble(scorers) if len(scorers) > 1 else scorers[0]


def _torch_scorer(manifest: Manifest, tensors: Tensors) -> Scorer:
    if manifest.network.rl_module:
        from rllib_masked_trading.policy.scorers.module_scorer import ModuleScorer, load_module

        return ModuleScorer(load_module(manifest, tensors), manifest.network, manifest.temperature)
    from rllib_masked_trading.policy.saved.network import load_network
    from rllib_masked_trading.policy.scorers.torch_scorer import NetworkScorer

    network = load_network(manifest.network, tensors, manifest.env)
    return NetworkScorer(network, manifest.temperature)


def make_perceptron(manifest: Manifest, tensors: Tensors) -> Perceptron:
    """Compiled code checks no bounds, so every shape is checked here."""
    spec = manifest.network
    support = tensors.get("support", np.zeros(0)).astype(np.float32)
    forecaster = layers(tensors, "forecaster")
    inputs = spec.observation_size + bool(forecaster)
    outputs = (spec.actions + spec.dueling) * max(len(support), 1)
    head = layers(tensors, "policy") if spec.name == "mlp" else _head(tensors)
    encoder: dict[str, Any] = {}
    if spec.name != "mlp":
        inputs, encoder = _encoder(spec, tensors, inputs)
    weights, sizes = _flatten(head, inputs, outputs)
    perceptron = Perceptron(
        weights,
        sizes,
        tanh=spec.activation == "tanh",
        dueling=spec.dueling,
        support=support,
        temperature=manifest.temperature,
        **encoder,
    )
    if not forecaster:
        return perceptron
    weights, sizes = _flatten(forecaster, spec.observation_size, 1)
    return perceptron._replace(forecaster_weights=weights, forecaster_sizes=sizes)


def _head(tensors: Tensors) -> list[tuple[np.ndarray, np.ndarray]]:
    """Its layers have even numbers, as the activations between them count too."""
    count = sum(name.startswith("policy.head.") for name in tensors)
    names = [[f"policy.head.{i}.{part}" for part in ("weight", "bias")] for i in range(0, count, 2)]
    if not all(name in tensors for pair in names for name in pair):
        raise misfit()
    return [(tensors[weight], tensors[bias]) for weight, bias in names]


def _encoder(spec: NetworkSpec, tensors: Tensors, inputs: int) -> tuple[int, dict[str, Any]]:
    """How many outputs it has, and its fields of a `Perceptron`."""
    name, window = str(spec.name), spec.window or WindowShape.of((inputs,))
    plan = ENCODERS[name].plan(inputs, window, **complete_options(name, spec.options))
    prefix = "policy.encoder."
    own = {key.removeprefix(prefix): v for key, v in tensors.items() if key.startswith(prefix)}
    if {
        key: v.shape for key, v in own.items()
    } != plan.shapes or window.bars * window.width > inputs:
        raise misfit()
    return plan.outputs, {
        "encoder": [*ENCODERS].index(name),
        "encoder_weights": _finite([own[k].T if "weight" in k else own[k] for k in plan.shapes]),
        "encoder_sizes": np.array(plan.sizes, np.int64),
        "encoder_room": plan.room,
        "state_size": ENCODERS[name].states * plan.outputs,
    }


def _finite(arrays: list[np.ndarray]) -> np.ndarray:
    """End to end."""
    flat = np.concatenate([array.ravel() for array in arrays])
    if not np.isfinite(flat).all():
        raise UserError("the policy's weights are not finite")
    return flat.astype(np.float32)


def _flatten(
    network: list[tuple[np.ndarray, np.ndarray]], inputs: int, outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    sizes = [inputs, *(bias.size for _, bias in network)]
    shapes = [weight.shape for weight, _ in network]
    if not network or sizes[-1] != outputs or shapes != list(zip(sizes[1:], sizes, strict=False)):
        raise misfit()
    flat = _finite([part for weight, bias in network for part in (weight.T, bias)])
    return flat, np.array(sizes, np.int64)
