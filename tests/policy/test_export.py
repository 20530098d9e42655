import json
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box
from typer.testing import CliRunner

from rllib_masked_trading.cli import app
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.policy.export import export_onnx
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.network import load_network
from tests.masking.rich import CASES
from tests.policies import random_policy
from tests.serving import env_policy, fixed_policy, other_env_policy

NETWORKS = {
    "ppo": {},
    "forecaster": {"algorithm": "a2c", "forecaster": True},
    "dueling": {"algorithm": "dqn", "dueling": True},
    "c51": {"algorithm": "dqn", "atoms": 7},
    "all at once": {"algorithm": "dqn", "dueling": True, "atoms": 7, "forecaster": True},
}


def exported(policy, folder):
    export_onnx(policy, folder / "policy.onnx")
    return onnxruntime.InferenceSession(folder / "policy.onnx")


def run(session, observations, masks):
    inputs = {"observations": np.float32(observations), "action_mask": np.array(masks, bool)}
    return session.run(["action", "scores", "values"], inputs)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("network", NETWORKS)
def test_the_graph_equals_torch_and_the_policy(tmp_path, network, activation):
    sections = {"data": {"source": "synthetic:planted?bars=300"}}
    drawn, _ = random_policy(sections, **NETWORKS[network])
    spec = drawn.manifest.network.model_copy(update={"activation": activation})
    policy = Policy(drawn.manifest.model_copy(update={"network": spec}), drawn.tensors)
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(200, spec.observation_size)).astype(np.float32)
    masks = (rng.random((200, 5)) < 0.5) | np.eye(5, dtype=bool)[rng.integers(5, size=200)]

    actions, scores, values = run(exported(policy, tmp_path), observations, masks)

    module = load_network(spec.model_copy(update={"hidden": (16, 16)}), policy.tensors)
    expected = module(torch.tensor(observations), torch.tensor(masks)).output.detach().numpy()
    np.testing.assert_allclose(values[masks], expected[masks], atol=1e-5)
    assert actions.tolist() == np.where(masks, expected, -np.inf).argmax(1).tolist()
    choices = list(map(policy.act_on_observation, observations, masks))
    assert actions.tolist() == [choice.action for choice in choices]
    np.testing.assert_allclose(scores, [choice.scores for choice in choices], atol=1e-4)


def test_the_mask_beats_any_logit_and_an_empty_one_gives_no_action(tmp_path):
    session = exported(other_env_policy(), tmp_path)
    actions, scores, _ = run(session, [[1e30, -1e30, -2e30]] * 2, [[0, 1, 1], [0, 0, 0]])
    assert actions.tolist() == [1, -1]
    assert scores.tolist() == [[0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("name", CASES)
def test_a_branch_with_nothing_legal_gets_the_policys_action(name, tmp_path):
    case, rng = CASES[name], np.random.default_rng(0)
    layout = ActionLayout(case.actions, case.masks)
    policy = env_policy(Box(-1, 1, (3,)), layout)
    masks = layout.flat_mask(layout.nested_mask(rng.random((99, layout.mask_size)) < 0.2)) > 0
    masks = masks[masks.any(1)]
    seen = rng.uniform(-1, 1, (len(masks), 3)).astype(np.float32)
    inputs = {"observations": seen, "action_mask": masks}
    (actions,) = exported(policy, tmp_path).run(["action"], inputs)
    for own, observation, mask in zip(actions, seen, masks, strict=True):
        chosen = policy.act_on_observation(observation, layout.nested_mask(mask)).action
        assert np.ravel(own).tolist() == layout.to_columns(chosen)[: own.size].tolist()


def test_the_metadata_says_how_to_build_observations_but_not_where_the_data_is(tmp_path):
    policy = fixed_policy([0] * 5)
    text = exported(policy, tmp_path).get_modelmeta().custom_metadata_map["policy"]
    about = json.loads(text)
    assert about["fingerprint"] == policy.fingerprint
    assert about["features"]["scale"] == policy.manifest.features.scale
    assert "synthetic" not in text


def test_a_missing_extra_or_a_bad_path_gets_a_message(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="is a folder"):
        export_onnx(other_env_policy(), tmp_path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UserError, match="pip install onnx"):
        export_onnx(other_env_policy(), tmp_path / "policy.onnx")
    assert list(tmp_path.iterdir()) == []


def test_the_command_exports_and_overwrites_nothing(tmp_path):
    other_env_policy().save(tmp_path)
    arguments = ["export", str(tmp_path), "--out", str(tmp_path / "policy.onnx")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert run(session, [[1, 2, 3]], [[1, 1, 0]])[0].tolist() == [1]
    assert "already exists" in str(CliRunner().invoke(app, arguments).exception)
