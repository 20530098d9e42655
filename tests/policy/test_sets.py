"""A saved policy with `network: set`, at other sizes than it was trained on."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rllib_masked_trading import Experiment, Policy, UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.policy.export import export_onnx
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec
from rllib_masked_trading.policy.saved.spaces import EnvSpec
from rllib_masked_trading.workflows.tasks.env import EnvTask
from rllib_masked_trading.workflows.tasks.protocol import MisfitError
from tests.networks.sets import RAINBOW, built, examples

CASES = [({}, {}, 0), ({"padding": "zeros"}, RAINBOW, 1), ({"attention": 1}, RAINBOW, 1)]


def loaded(folder, options, settings, others, shape=(6, 3)):
    network, actions = built(options, shape, 6 + others, **settings), 6 + others
    spec = NetworkSpec.of(settings.get("name", "ppo"), 18, actions, network.architecture)
    env = EnvSpec.of(Box(-9, 9, shape), ActionLayout(Discrete(actions)))
    Policy(Manifest(network=spec, env=env), network.tensors()).save(folder)
    return Policy.load(folder), network


def asked(network, items, others):
    """Observations and masks, and the scores and the best legal actions that torch gives."""
    x, mask = (part[1:] for part in examples(30, items))
    mask = mask[:, : items + others].index_fill(1, torch.tensor([0]), True)
    scores = network(x.flatten(1), mask).output.detach().numpy()
    return x.numpy(), mask.numpy(), scores, np.where(mask, scores, -np.inf).argmax(1)


@pytest.mark.parametrize("shape", [(6, 3), (6, 3, 1)])
@pytest.mark.parametrize("case", CASES)
def test_it_acts_on_any_number_of_items_and_a_row_does_not_depend_on_its_batch(
    tmp_path, case, shape
):
    policy, network = loaded(tmp_path / "policy", *case, shape)
    for items in (1, 6, 100):
        x, mask, _, best = asked(network, items, case[2])
        rows, x = x.reshape(len(x), -1), x.reshape(len(x), items, *shape[1:])
        assert policy.act_on_observations(x, mask).tolist() == best.tolist()
        assert policy.act_on_observation(x[7], mask[7]).action == best[7]
        state = np.zeros((len(x), 0), np.float32)
        alone = policy.scorer.values(rows[7:8], mask[7:8], state[:1])
        assert (policy.scorer.values(rows, mask, state)[7] == alone).all()


def test_features_by_items_are_not_taken_for_items_by_features(tmp_path):
    policy, network = loaded(tmp_path / "policy", {}, {}, 0)
    x, mask = asked(network, 9, 0)[:2]
    with pytest.raises(UserError, match=r"another order than \(9, 3\)"):
        policy.act_on_observations(x.swapaxes(1, 2), mask)


def test_training_goes_on_at_another_size_but_not_with_other_features_or_on_a_market(tmp_path):
    parent = loaded(tmp_path / "policy", {}, {}, 1)[0].manifest

    def continued(shape, actions):
        spaces = EnvSpec.of(Box(-9, 9, shape), ActionLayout(Discrete(actions)))
        return EnvTask.continued_from(SimpleNamespace(spaces=spaces), parent)

    assert continued((50, 3), 51)
    for misfit in [((50, 4), 51), ((50, 3), 50)]:
        with pytest.raises(MisfitError):
            continued(*misfit)
    with pytest.raises(UserError, match="set scores an env's items"):
        Experiment.load("sp500", {"algorithm.network": "set"})


@pytest.mark.slowest
@pytest.mark.parametrize("case", [CASES[0], ({"attention": 1, "padding": "zeros"}, RAINBOW, 1)])
def test_one_exported_graph_takes_any_number_of_items(tmp_path, case):
    policy, network = loaded(tmp_path / "policy", *case)
    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for items in (1, 6, 100):
        x, mask, scores, best = asked(network, items, case[2])
        given = {"observations": x.reshape(len(x), -1), "action_mask": mask}
        action, values = session.run(["action", "values"], given)
        np.testing.assert_allclose(values, scores, atol=1e-4)
        assert action.tolist() == best.tolist()
