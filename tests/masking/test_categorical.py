import math

import pytest
import torch

from rllib_masked_trading.masking.categorical import greedy, kl, mask_logits

MASK = torch.tensor([True, True, False, True])


def test_a_huge_illegal_logit_takes_no_probability():
    logits = torch.tensor([0.0, 0.0, 3e38, math.log(2)])
    assert mask_logits(logits, MASK).softmax(0).tolist() == pytest.approx([0.25, 0.25, 0, 0.5])
    assert greedy(logits, MASK) == 3


@pytest.mark.parametrize("mask", [MASK, torch.zeros(4, dtype=torch.bool)], ids=["some", "empty"])
def test_a_scaled_kl_has_a_finite_gradient(mask):
    logits = torch.tensor([0.5, -1.0, 9.0, 2.0], requires_grad=True)
    old, new = (mask_logits(values, mask).log_softmax(0) for values in (torch.zeros(4), logits))
    (1e6 * kl(old.exp(), old, new, mask)).backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[2] == 0
