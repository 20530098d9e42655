"""The compiled cells and heads, against torch's own under autograd."""

import pytest
import torch

from rllib_masked_trading.networks.fused import passes
from rllib_masked_trading.networks.fused.products import VECTORS
from rllib_masked_trading.networks.tower import Inputs
from tests.networks.windows import built


@pytest.mark.parametrize(
    ("settings", "shape", "threads", "rounds"),
    [
        ({"network_options": {"size": 5}, "hidden": []}, (3, 2), 1, False),
        ({"network_options": {"size": 21}, "activation": "tanh"}, (4, 101), 2, False),
        ({}, (50,), 1, False),
        ({"network_options": {"size": 33}, "activation": "tanh"}, (6, 53), 1, True),
    ],
)
@pytest.mark.parametrize("network", ["gru", "lstm", "conv", "attention"])
@torch.no_grad()
def test_outputs_states_and_gradients_equal_torchs(
    network, settings, shape, threads, rounds, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(passes, "MIN_WORK", 1)
    torch.manual_seed(0)
    if not (recurrent := network in ("gru", "lstm")):
        settings, shape = settings | {"network_options": {}}, shape[-1:]
    fast = built(network, **settings).actor
    fast.rounds, gradients = rounds, torch.full((2, fast.count), 9.0)
    weights = torch.randn(fast.count) * 0.2
    fast.attach(weights, gradients[0])
    general = fast.twin(weights, gradients[1])
    general.fused = None
    assert fast.fused

    def assert_close(own, expected):
        share = 0.02 if rounds and VECTORS.pairs else 2e-5
        torch.testing.assert_close(own, expected, rtol=0, atol=share * expected.abs().max())

    x, state = torch.randn(*shape, 11) * 3, torch.randn(shape[-1], fast.state_size)
    rows = x[..., 0].numel()
    twice = torch.randint(rows, (2 * rows,))  # as DQN wants some steps
    for positions in (None, twice)[: 1 + recurrent]:
        inputs = Inputs(x, None, state, positions)
        for part in range(1 + recurrent):  # the output, and the state
            assert_close(fast.forward(inputs)[part], general.forward(inputs)[part])
        assert_close(output := fast.record(inputs), general.record(inputs))
        d_output = torch.randn_like(output)
        fast.backward(d_output), general.backward(d_output)
        assert_close(*gradients)
        weights[-1] += 1  # in place, as an optimiser does
