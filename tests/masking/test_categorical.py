import math

import pytest
import torch

from rllib_masked_trading.masking.categorical import draw, entropy, greedy, kl, log_probs

MASK = torch.tensor([True, True, False, True])


def test_gradient_and_entropy_of_three_equal_legal_actions():
    logits = torch.ones(4, requires_grad=True)
    log_p = log_probs(logits, MASK)
    log_p[0].backward()
    # d log p_0 = onehot(0) - p, with p = 1/3 on each legal action.
    assert logits.grad.tolist() == pytest.approx([2 / 3, -1 / 3, 0, -1 / 3])
    assert entropy(log_p, MASK).item() == pytest.approx(math.log(3))


def test_a_huge_illegal_logit_takes_no_probability():
    logits = torch.tensor([0.0, 0.0, 3e38, math.log(2)])
    assert log_probs(logits, MASK).exp().tolist() == pytest.approx([0.25, 0.25, 0, 0.5])
    assert greedy(logits, MASK) == 3


def test_one_legal_action_is_certain():
    mask = torch.tensor([False, True, False])
    log_p = log_probs(torch.tensor([5.0, -80.0, 1.0]), mask)
    assert log_p[1] == 0
    assert entropy(log_p, mask) == 0


def test_kl_is_finite_where_a_probability_underflows():
    p = torch.tensor([-84.742, -7.2213, -0.00073, -51.313, -103.49])
    q = torch.tensor([-86.197, -5.939, -0.00264, -53.358, -105.7])
    mask = torch.ones(5, dtype=torch.bool)
    exact_p, exact_q = p.double().log_softmax(0), q.double().log_softmax(0)
    exact = (exact_p.exp() * (exact_p - exact_q)).sum().item()
    assert kl(log_probs(p, mask), log_probs(q, mask), mask).item() == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize("mask", [MASK, torch.zeros(4, dtype=torch.bool)], ids=["some", "empty"])
def test_scaled_entropy_and_kl_have_finite_gradients(mask):
    logits = torch.tensor([0.5, -1.0, 9.0, 2.0], requires_grad=True)
    log_p = log_probs(logits, mask)
    (1e6 * (entropy(log_p, mask) + kl(log_probs(torch.zeros(4), mask), log_p, mask))).backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[2] == 0


def test_draw_follows_the_weights_and_never_picks_a_zero():
    weights = torch.tensor([0.0, 1.0, 0.0, 3.0, 0.0])
    grid = (torch.arange(400) + 0.5) / 400
    assert draw(weights.expand(400, 5), grid).bincount(minlength=5).tolist() == [0, 100, 0, 300, 0]
    assert draw(weights.expand(2, 5), torch.tensor([0.0, 1 - 2**-24])).tolist() == [3, 1]
