"""Saved policies of other networks than the perceptron."""

import json
from dataclasses import asdict

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from examples.network import Plain
from rllib_masked_trading import Policy, UserError
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.policy.export import export_onnx
from rllib_masked_trading.policy.request.inputs import InputError
from tests.networks.policies import NETWORKS, RAINBOW, carrying_state, with_network
from tests.policies import random_policy
from tests.serving import backtest_requests, exchange_bars, strict_policy

BARS = pd.concat([exchange_bars(160, seed).assign(symbol=f"S{seed}") for seed in (0, 1)])
BARS = BARS.reset_index(drop=True).iloc[:-20]  # of unequal lengths


@pytest.fixture(scope="module")
def strict():
    return strict_policy(
        BARS, {"min_confidence": 0.25, "max_drawdown": None, "mask_function": None}
    )


@pytest.mark.parametrize("settings", [{}, RAINBOW], ids=["ppo", "rainbow"])
@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.slow
def test_a_client_that_sends_the_state_back_gets_the_backtests_decisions(
    kind, settings, strict, tmp_path
):
    with_network(strict[0], kind, **settings)[0].save(tmp_path)
    policy = Policy.load(tmp_path, allow_imports=":" in kind)
    steps, requests = backtest_requests(policy, strict[1], BARS)
    answers = carrying_state(lambda r: json.loads(json.dumps(asdict(policy.act(**r)))), requests)
    assert [answer["action"] for answer in answers] == steps["action"].tolist()
    assert steps["action"].nunique() > 1

    afresh = policy.act_many(request | {"state": "new"} for request in requests)
    forgetful = [decision.scores for decision in afresh]
    same = [scores == answer["scores"] for scores, answer in zip(forgetful, answers, strict=True)]
    assert all(same) == (kind not in ("gru", "lstm"))
    assert all(np.array(same)[~steps["symbol"].duplicated()])  # no state is a first bar


@pytest.mark.parametrize(
    ("kind", "settings"), list(zip(NETWORKS, [RAINBOW, {}, {}, RAINBOW, {}], strict=True))
)
@pytest.mark.slowest
def test_the_policy_and_its_onnx_graph_score_as_the_trained_network(
    kind, settings, strict, tmp_path
):
    policy, network = with_network(strict[0], kind, **settings)
    export_onnx(policy, tmp_path / "policy.onnx")
    assert b".py" not in (tmp_path / "policy.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    rng, size = np.random.default_rng(0), policy.describe()["state_size"]
    state, trained_state, own_state = np.zeros((7, size), np.float32), None, None
    for _ in range(3):
        x = rng.normal(size=(7, network.observation_size)).astype(np.float32)
        mask = (rng.random((7, network.actions)) < 0.5) | (np.arange(network.actions) == 2)
        with torch.no_grad():
            expected, trained_state = network(torch.tensor(x), torch.tensor(mask), trained_state)
        inputs = {"observations": x, "action_mask": mask} | ({"state": state} if size else {})
        action, scores, values, *rest = session.run(None, inputs)
        state = rest[0] if size else None
        np.testing.assert_allclose(values[mask], expected[mask], atol=1e-4)
        choice = policy.act_on_observation(x[0], mask[0], state=own_state)
        own_state = choice.state
        assert (choice.action, choice.scores) == (action[0], pytest.approx(scores[0], abs=1e-4))


@pytest.mark.parametrize(
    ("kind", "state", "message"),
    [
        ("gru", [0.0] * 3, "state: must be an array of 64 numbers"),
        ("gru", "text", "state: must be an array of 64 numbers"),
        ("gru", [0.0] * 63 + [float("nan")], r"state\[63\]: must be a finite"),
        ("conv", [0.0], "state: this policy is not recurrent"),
    ],
)
def test_a_bad_state_is_refused_and_harms_no_other_request(kind, state, message, strict):
    policy, _ = with_network(strict[0], kind)
    request = {"bars": BARS.iloc[:40]}
    bad, good = policy.act_many([request | {"state": state}, request])
    with pytest.raises(InputError, match=message):
        raise bad
    assert good == policy.act(**request)


def test_a_users_class_is_imported_only_with_leave(strict, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "their_class.py").write_text("raise SystemExit('imported')")
    with_network(strict[0], Plain, network_options={"width": 8})[0].save(tmp_path)
    assert (
        Policy.load(tmp_path, allow_imports=True).describe()["network"] == "examples.network:Plain"
    )
    file = tmp_path / "policy.json"
    saved = file.read_text()
    file.write_text(saved.replace("examples.network", "their_class"))
    with pytest.raises(UserError, match=r"their_class:Plain as algorithm.network.*allow_imports"):
        Policy.load(tmp_path)
    file.write_text(saved.replace('"width": 8', '"width": 9'))  # as if the class had been edited
    with pytest.raises(UserError, match=r"do not fit examples.network:Plain: policy.layers.1"):
        Policy.load(tmp_path, allow_imports=True)


class Counting(Plain):
    def forward(self, observations):
        return self.layers(observations.view(len(observations), -1))


@pytest.mark.slowest
def test_a_graph_that_would_take_one_batch_size_alone_is_not_written(strict, tmp_path):
    with pytest.raises(UserError, match=r"Counting cannot be exported.*shape\[0\]"):
        export_onnx(with_network(strict[0], Counting)[0], tmp_path / "policy.onnx")


class Fragile(Plain):
    def forward(self, observations):
        return self.layers(observations) + (3.5 - observations.amax(1, keepdim=True)).log()


def test_a_network_that_gives_nan_on_real_bars_is_never_traded():
    bars = exchange_bars(200)
    bars.loc[190:, ["open", "high", "low", "close"]] *= 1.1
    plain, dataset = random_policy({"data": {"source": bars, "features": ["returns"], "window": 1}})
    policy, _ = with_network(plain, Fragile)
    with pytest.raises(UserError, match=f"NaN .* the bar of {bars['timestamp'][190]:%Y-%m-%dT%H}"):
        run_policy(policy, dataset, "test")
    with pytest.raises(InputError, match="NaN"):
        policy.act(bars[:191])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gru", {"size": 7}),
        ("lstm", {"size": 70}),
        ("conv", {"channels": 1, "kernel": 20, "layers": 1}),
        ("conv", {"channels": 9, "kernel": 2, "layers": 3}),
        ("attention", {"size": 6, "heads": 2}),
        ("examples.network:Plain", {}),
    ],
)
@pytest.mark.parametrize("settings", [{"activation": "tanh", "hidden": []}, RAINBOW])
def test_a_row_scores_as_in_torch_and_to_the_same_bits_in_any_batch(
    kind, options, settings, strict
):
    policy, network = with_network(strict[0], kind, network_options=options, **settings)
    rng, scorer = np.random.default_rng(0), policy.scorer
    x = rng.normal(size=(37, network.observation_size)).astype(np.float32)
    mask = (rng.random((37, network.actions)) < 0.5) | (np.arange(network.actions) == 2)
    state = rng.normal(size=(37, scorer.state_size)).astype(np.float32)
    with torch.no_grad():
        expected, after = network(*map(torch.tensor, (x, mask, state)))
    alone = state.copy()
    values = scorer.values(x, mask, state)
    np.testing.assert_allclose(values[mask], expected[mask], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(state, state if after is None else after, atol=1e-4)
    each = [scorer.values(x[i : i + 1], mask[i : i + 1], alone[i : i + 1]) for i in range(37)]
    assert (np.concatenate(each) == values).all() and (alone == state).all()


@pytest.mark.parametrize("kind", ["gru", "conv", "attention"])
def test_an_encoders_weights_must_be_whole_and_of_its_sizes(kind, strict):
    policy, _ = with_network(strict[0], kind)
    for name, array in policy.tensors.items():
        others = {key: value for key, value in policy.tensors.items() if key != name}
        for tensors in (others, others | {name: array[1:]}):
            with pytest.raises(UserError, match="do not fit"):
                Policy(policy.manifest, tensors)
