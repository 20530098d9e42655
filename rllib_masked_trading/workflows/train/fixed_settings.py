"""The settings that give a policy's weights their shape and their meaning."""

import numpy as np

from rllib_masked_trading.data.features.entries import read_features
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.networks.settings import OPTIONS, network_name
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.settings import Flat

_POLICY_GRADIENT = "ppo or a2c"  # both learn logits, so either can go on from the other


def changed_settings(
    manifest: Manifest, tensors: store.Tensors, experiment: Experiment
) -> list[str]:
    """A phrase for each of them that is not in the experiment as it was for the policy."""
    then = _of_policy(manifest, store.member_tensors(manifest, tensors)[0])
    now, spec = _of_experiment(experiment), manifest.features
    if spec and read_features(spec.features) == read_features(experiment.data.features):
        del then["data.features"]  # a default may be written out in one of them alone
    changed = [key for key in now if key in then and then[key] != now[key]]
    return [f"{key} was {then[key]} and is now {now[key]}" for key in changed]


def _of_policy(manifest: Manifest, tensors: store.Tensors) -> Flat:
    """The settings that a policy pins. `tensors` are those of one member."""
    network = manifest.network
    forecaster = _widths(tensors, "forecaster")
    values: Flat = {
        "algorithm.name": "dqn" if network.algorithm == "dqn" else _POLICY_GRADIENT,
        "algorithm.network": network_name(network.name),
        "algorithm.network_options": network.options,
        "algorithm.hidden": list(network.hidden),
        "algorithm.activation": network.activation,
        "algorithm.forecaster.enabled": forecaster is not None,
    }
    if network.name == "mlp":
        values["algorithm.hidden"] = _widths(tensors, "policy")
    if forecaster is not None:
        values["algorithm.forecaster.hidden"] = forecaster
    if network.algorithm == "dqn":
        support = tensors.get("support", np.zeros(1))
        values |= {"algorithm.dueling": network.dueling, "algorithm.atoms": len(support)}
        if len(support) > 1:
            values |= _support(support[0], support[-1])
    if network.seeds:  # one network can start any number of members
        values["run.seeds"] = len(network.seeds)
    if spec := manifest.features:
        values |= {
            **{f"data.{key}": getattr(spec, key) for key in ("features", "columns", "window")},
            "account.positions": list(manifest.account.levels),
            "rules.observe_limits": manifest.rules.observe_limits,
            "book": "set" if manifest.book else "unset",
        }
    return values


def _of_experiment(experiment: Experiment) -> Flat:
    """The same keys, less those that have no effect."""
    algorithm, shape = experiment.algorithm, experiment.algorithm.architecture()
    values: Flat = {
        "algorithm.name": "dqn" if algorithm.name == "dqn" else _POLICY_GRADIENT,
        "algorithm.network": network_name(algorithm.network),
        "algorithm.network_options": shape.options,
        "algorithm.forecaster.enabled": algorithm.forecaster.enabled,
        "run.seeds": experiment.run.seeds,
        "data.features": experiment.data.features,
        "data.columns": experiment.data.feature_columns,
        "data.window": experiment.data.window,
        "account.positions": list(experiment.account.levels),
        "rules.observe_limits": experiment.rules.observe_limits,
        "book": "set" if experiment.book else "unset",
    }
    if algorithm.network in OPTIONS:
        values["algorithm.hidden"] = list(algorithm.hidden)
    if algorithm.uses("activation"):
        values["algorithm.activation"] = algorithm.activation
    if algorithm.forecaster.enabled:
        values["algorithm.forecaster.hidden"] = list(algorithm.forecaster.hidden)
    if algorithm.name == "dqn":
        values |= {"algorithm.dueling": shape.dueling, "algorithm.atoms": shape.atoms}
    if algorithm.uses("v_min"):
        values |= _support(*shape.support)
    return values


def _widths(tensors: store.Tensors, name: str) -> list[int] | None:
    """Of a perceptron's hidden layers, if there is one."""
    layers = store.layers(tensors, name)
    return [len(bias) for _, bias in layers[:-1]] if layers else None


def _support(low: float, high: float) -> Flat:
    return {"algorithm.v_min": str(np.float32(low)), "algorithm.v_max": str(np.float32(high))}
