"""A policy of several networks."""

import numpy as np
import onnxruntime
import pytest

from rllib_masked_trading import Policy, UserError
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.evaluation.statistics.what_if import member_figures
from rllib_masked_trading.policy.export import export_onnx
from tests.networks.policies import with_network
from tests.policies import ensemble_of, random_policy, varied

SECTIONS = {"data": {"source": "synthetic:planted?bars=400"}}
RAINBOW = {"algorithm": "dqn", "dueling": True, "atoms": 5, "forecaster": True}


@pytest.mark.parametrize("kind", ["mlp", "gru"])
@pytest.mark.slowest
def test_it_decides_by_its_members_mean_and_so_does_its_graph(tmp_path, kind):
    policy, _ = random_policy(SECTIONS, **RAINBOW)
    if kind == "gru":
        policy, _ = with_network(policy, kind, name="dqn", network_options={"size": 4})
    parts = varied(policy, 3 if kind == "mlp" else 2)
    ensemble_of(parts).save(tmp_path)
    ensemble = Policy.load(tmp_path)
    export_onnx(ensemble, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    rng, size = np.random.default_rng(1), policy.manifest.network.observation_size
    state, states = None, [None] * len(parts)
    memory = {"state": np.zeros((1, 8), np.float32)} if kind == "gru" else {}
    for _ in range(10):
        seen, mask = rng.normal(size=size).astype(np.float32), rng.permutation(5) < 3
        own = [
            p.act_on_observation(seen, mask, state=s) for p, s in zip(parts, states, strict=True)
        ]
        choice = ensemble.act_on_observation(seen, mask, state=state)
        state, states = choice.state, [each.state for each in own]
        mean = np.mean([each.q_values for each in own], axis=0)
        np.testing.assert_allclose(choice.q_values, mean, rtol=1e-12)
        assert choice.action == np.where(mask, mean, -np.inf).argmax()

        inputs = {"observations": seen[None], "action_mask": mask[None], **memory}
        action, _, values, *after = session.run(None, inputs)
        memory = dict(zip(memory, after, strict=True))
        assert action == [choice.action]
        np.testing.assert_allclose(values[0], mean, atol=1e-4)


def test_each_members_figures_are_those_of_its_own_backtest():
    policy, dataset = random_policy(SECTIONS)
    parts = varied(policy, 3)
    whole = run_policy(ensemble_of(parts), dataset, "test")
    _, figures = member_figures(whole)
    alone = [run_policy(part, dataset, "test") for part in parts]
    assert [row["sharpe"] for row in figures] == [each.curve.sharpe for each in alone]
    assert all(0 < row["agreement"] < 1 for row in figures)
    assert member_figures(alone[0]) == ({}, [])


@pytest.mark.parametrize("seeds", [(), (0,), (0, 1, 2)])
def test_weights_of_another_number_of_members_are_refused(seeds):
    ensemble = ensemble_of(varied(random_policy(SECTIONS)[0], 2))
    network = ensemble.manifest.network.model_copy(update={"seeds": seeds})
    with pytest.raises(UserError, match="the weights do not fit"):
        Policy(ensemble.manifest.model_copy(update={"network": network}), ensemble.tensors)
