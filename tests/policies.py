"""Policies with random weights: they trade a lot, and need neither Ray nor torch."""

import itertools

import numpy as np

from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.market.arrays import observation_size
from rllib_masked_trading.market.kernel.terms import make_terms
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import NetworkSpec, trading_manifest
from rllib_masked_trading.policy.saved.store import joined


def random_policy(sections, *, algorithm="ppo", dueling=False, atoms=1, forecaster=False, seed=0):
    """Returns (policy, dataset) for an experiment's data, account, rules and reward."""
    settings = MarketSettings.parse(sections)
    dataset = prepare(settings.data)
    terms = make_terms(settings.account, settings.rules, 1)
    size = observation_size(dataset.spec.window, dataset.spec.width, terms, bool(settings.book))
    actions = len(settings.account.levels)
    networks = {"policy": [size + forecaster, 16, 16, (actions + dueling) * atoms]}
    if forecaster:
        networks["forecaster"] = [size, 8, 1]
    rng, tensors = np.random.default_rng(seed), {}
    for name, sizes in networks.items():
        for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            weight = rng.normal(0, (2 / inputs) ** 0.5, (outputs, inputs))
            tensors[f"{name}.{i}.weight"] = weight.astype(np.float32)
            tensors[f"{name}.{i}.bias"] = rng.normal(0, 0.1, outputs).astype(np.float32)
    if atoms > 1:
        tensors["support"] = np.linspace(-3, 3, atoms, dtype=np.float32)
    network = NetworkSpec(
        algorithm=algorithm,
        observation_size=size,
        actions=actions,
        activation="relu",
        dueling=dueling,
    )
    return Policy(trading_manifest(network, settings, dataset), tensors), dataset


def wired(sections, hidden, output):
    """A policy of one hidden layer on the last feature of the last bar."""
    policy, dataset = random_policy(sections)
    first = np.zeros((len(hidden), policy.manifest.network.observation_size))
    first[:, dataset.spec.window * dataset.spec.width - 1] = hidden
    layers = {"0.weight": first, "0.bias": np.zeros(len(hidden))}
    layers |= {"1.weight": np.array(output)[:, :-1], "1.bias": np.array(output)[:, -1]}
    tensors = {f"policy.{name}": values.astype(np.float32) for name, values in layers.items()}
    return Policy(policy.manifest, tensors), dataset


def ensemble_of(policies):
    manifest = policies[0].manifest
    network = manifest.network.model_copy(update={"seeds": tuple(range(len(policies)))})
    tensors = joined([policy.tensors for policy in policies])
    return Policy(manifest.model_copy(update={"network": network}), tensors)


def varied(policy, count):
    """Each with weights, and any support, of its own."""
    rng = np.random.default_rng(0)

    def shaken(array):
        return array * rng.uniform(0.2, 1.8, array.shape).astype(array.dtype)

    each = ({name: shaken(a) for name, a in policy.tensors.items()} for _ in range(count))
    return [Policy(policy.manifest, tensors) for tensors in each]
