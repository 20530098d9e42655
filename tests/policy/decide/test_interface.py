"""A policy takes observations and masks as an env gives them."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from jsonschema import validate

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.distribution import MaskedDistribution, masked_parameters
from rllib_masked_trading.policy.decide.decision import plain
from rllib_masked_trading.policy.export import export_onnx
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.policy.saved.spaces import SpaceSpec
from rllib_masked_trading.workflows.serve.schema import request_schemas
from tests.masking.envs import NESTED
from tests.masking.rich import CASES, playable_mask
from tests.policy.decide.spaces import SPACES
from tests.serving import env_policy


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_the_envs_form_its_json_and_the_flat_form_get_one_answer(space, tmp_path):
    env_policy(space, ActionLayout(spaces.Discrete(4))).save(tmp_path / "policy")
    policy, mask = Policy.load(tmp_path / "policy"), [1, 0, 1, 1]
    assert policy.interface.space == space
    weight, bias = policy.tensors["policy.0.weight"], policy.tensors["policy.0.bias"]
    space.seed(0)
    for seen in (space.sample() for _ in range(5)):
        flat, sent = spaces.flatten(space, seen), json.loads(json.dumps(plain(seen)))
        choice = policy.act_on_observation(seen, mask)
        assert choice.action == np.where(mask, weight @ flat + bias, -np.inf).argmax()
        assert choice == policy.act_on_observation(flat, mask)
        assert choice == policy.act_on_observation(sent, mask)
        assert choice == policy.act_on_observation({"observations": seen, "action_mask": mask})
        if space.dtype != bool:
            body = {"observation": sent, "action_mask": mask}
            validate(body, request_schemas(policy)["/v1/observation"])


def test_a_mask_in_the_observation_and_one_beside_it_both_hold():
    policy = env_policy(spaces.Discrete(3), ActionLayout(spaces.Discrete(3)))
    choice = policy.act_on_observation({"observation": 1, "action_mask": [1, 1, 0]}, [0, 1, 1])
    assert choice.action_mask == [False, True, False]


GOOD = {"window": np.zeros((4, 2)), "state": (1, [0, 2]), "flags": [0, 1]}


@pytest.mark.parametrize(
    ("observation", "mask", "field"),
    [
        (GOOD, None, "action_mask"),
        (GOOD, [0, 0], "action_mask"),
        (None, [1, 1], "observation"),
        (GOOD | {"more": 1}, [1, 1], "observation"),
        (GOOD | {"state": (1,)}, [1, 1], "observation.state"),
        *((GOOD | {"state": (s, [0, 2])}, [1, 1], "observation.state.0") for s in (0, 4, 1.5, {})),
        (GOOD | {"state": (1, [2, 0])}, [1, 1], "observation.state.1"),
        (GOOD | {"window": [1, 2]}, [1, 1], "observation.window"),
        (GOOD | {"window": np.full(8, np.nan)}, [1, 1], "observation.window[0]"),
    ],
)
def test_a_bad_part_is_named(observation, mask, field):
    with pytest.raises(InputError) as refusal:
        env_policy(NESTED, ActionLayout(spaces.Discrete(2))).act_on_observation(observation, mask)
    assert refusal.value.field == field


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_policy_and_its_graph_choose_as_training_does(name, tmp_path):
    case, rng = CASES[name], np.random.default_rng(0)
    case.actions.seed(0), case.masks.seed(0)
    layout = ActionLayout(*case[:2])
    policy = env_policy(spaces.Box(-1, 1, (3,)), layout)
    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for _ in range(20):
        seen, mask = rng.uniform(-1, 1, (1, 3)).astype(np.float32), playable_mask(case)
        choice = policy.act_on_observation(seen[0], plain(mask))
        assert case.actions.contains(choice.action) and case.legal(mask, choice.action)
        legal = np.array([choice.action_mask])
        *parts, values = session.run(None, {"observations": seen, "action_mask": legal})
        columns = layout.to_columns(choice.action)
        np.testing.assert_allclose(np.concatenate(parts, 1)[0], columns, rtol=1e-5)
        parameters = masked_parameters(layout, torch.tensor(values), torch.tensor(legal))
        trained = MaskedDistribution(layout, parameters)
        greedy = layout.from_columns(trained.greedy()[0].numpy(), rescale=True)
        np.testing.assert_allclose(layout.to_columns(greedy), columns, rtol=1e-5)
        if len(parts) == 1:
            assert choice.confidence == pytest.approx(
                trained.log_prob(trained.greedy()).exp().item(), 1e-4
            )
    assert (
        session.run(["action"], {"observations": seen, "action_mask": legal & False})[0] == -1
    ).any()


@pytest.mark.parametrize(
    "values",
    [
        {"kind": "Box", "shape": [1 << 20] * 3, "dtype": "float32", "low": [0], "high": [1]},
        {"kind": "Box", "shape": [3], "dtype": "object", "low": [0], "high": [1]},
        {"kind": "Box", "shape": [3], "dtype": "float32", "low": [0, 0], "high": [1]},
        {"kind": "Discrete", "dtype": "int64", "low": [0], "sizes": [0]},
        {"kind": "Dict", "keys": ["a"]},
    ],
)
def test_a_damaged_space_is_refused(values):
    with pytest.raises(UserError):
        SpaceSpec.parse(values)
