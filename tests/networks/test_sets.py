"""`network: set`, as a function."""

import copy

import pytest
import torch
from gymnasium.spaces import MultiDiscrete

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.networks.fused import passes
from rllib_masked_trading.networks.tower import Inputs
from tests.networks.sets import RAINBOW, built, examples

FORMS = [{}, {"attention": 2}]


def outputs(network, x, mask):
    """`[B, A]` of the actor and `[B, 1]` of the critic, by the path that training takes."""
    inputs = Inputs(x.flatten(1), mask)
    return [tower.forward(inputs).output.T for tower in (network.actor, network.critic)]


@pytest.mark.parametrize("items", [1, 6, 200])
@pytest.mark.parametrize("settings", [{}, {"activation": "tanh"}, RAINBOW])
def test_the_compiled_passes_equal_autograd(settings, items):
    network, (x, mask) = built(**settings), examples(70, items)
    x[2] = x[2, 0]  # items that tie for every maximum
    for tower in filter(None, (network.actor, network.critic)):
        weights, gradient = tower.initial().clone().requires_grad_(), torch.ones(tower.count)
        expected = tower.of(weights, Inputs(x.flatten(1), mask))
        d_output = torch.randn(expected.shape, generator=torch.Generator().manual_seed(2))
        expected.backward(d_output)
        tower.attach(tower.initial(), gradient)
        assert tower.fused
        output = tower.record(Inputs(x.flatten(1), mask))
        tower.backward(d_output)
        torch.testing.assert_close(output, expected.detach(), rtol=1e-4, atol=1e-4)
        assert (gradient - weights.grad).norm() < 1e-4 * weights.grad.norm()


def test_threads_share_the_rows(monkeypatch):
    tower, (x, mask) = built().actor, examples(200, 6)
    monkeypatch.setattr(passes, "MIN_WORK", 1)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        tower.attach(tower.initial(), gradient := torch.ones(tower.count))
        tower.backward(output := tower.record(Inputs(x.flatten(1), mask)))
        results.append((output, gradient / gradient.norm()))
        assert len(tower.fused._workspaces) == threads
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("options", FORMS)
def test_reordering_the_items_reorders_the_scores(options):
    network, (x, mask), order = built(options), examples(9, 6), [3, 0, 5, 1, 2, 4, 6]
    scores, values = outputs(network, x, mask)
    again = outputs(network, x[:, order[:-1]], mask[:, order])
    torch.testing.assert_close(again, [scores[:, order], values])
    assert scores[1].unique().numel() == 7


@pytest.mark.parametrize("options", FORMS)
def test_masked_items_are_padding_and_each_legal_one_counts(options):
    network, (x, mask) = built(options), examples(9, 6)
    scores, values = outputs(network, x, mask)
    junk = torch.cat([torch.full((9, 30, 3), torch.nan), x], 1)
    padded = outputs(network, junk, torch.cat([torch.zeros(9, 30, dtype=torch.bool), mask], 1))
    torch.testing.assert_close([padded[0][:, 30:], padded[1]], [scores, values])
    x[1, 0] += 1
    assert (outputs(network, x, mask)[0][1] != scores[1]).all()


@pytest.mark.parametrize("options", FORMS)
def test_with_zeros_as_padding_an_illegal_item_still_counts(options):
    network, (x, mask) = built(options | {"padding": "zeros"}), examples(9, 6)
    all_legal = outputs(network, x, torch.ones_like(mask))
    torch.testing.assert_close(outputs(network, x, mask), all_legal)
    x[:, 0], mask[:, 0] = 0, False
    scores, values = outputs(network, x, mask)
    torch.testing.assert_close(outputs(network, x[:, 1:], mask[:, 1:]), [scores[:, 1:], values])


@pytest.mark.parametrize("options", FORMS)
def test_a_copy_and_saved_tensors_of_another_size_score_alike(options):
    network, other, inputs = built(options), built(options, (11, 3), 12), examples(4, 6)
    other.weights.data.zero_()
    other.load_tensors(network.tensors())
    twin, scores = copy.deepcopy(network), outputs(network, *inputs)[0]
    assert all(torch.equal(outputs(each, *inputs)[0], scores) for each in (twin, other))
    twin.weights.data.mul_(2)
    assert torch.equal(outputs(network, *inputs)[0], scores)
    assert not torch.equal(outputs(twin, *inputs)[0], scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (18,)}, r"shape \[items, features\], and this observation is 18 values"),
        ({"actions": 5}, r"must be Discrete\(6\)"),
        ({"actions": ActionLayout(MultiDiscrete([6, 2]))}, r"must be Discrete\(6\)"),
        ({"options": {"attention": 1, "heads": 3}}, "multiple of heads"),
    ],
)
def test_what_is_no_set_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        built(**arguments)
