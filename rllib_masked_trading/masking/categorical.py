"""The masked categorical distribution, as pure functions.

Logits and masks are `[..., A]`; masks are boolean. A row with an empty mask (a terminal or
padded one) gives finite values and gradients, and the caller ignores it.
"""

import torch
from torch import Tensor


def mask_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Replace illegal logits with -inf, so that no size of logit can leak probability."""
    return torch.where(mask | ~mask.any(-1, keepdim=True), logits, -torch.inf)


def kl(log_p: Tensor, log_q: Tensor, mask: Tensor) -> Tensor:
    """KL(p ‖ q) over the legal entries, finite even where a probability underflows."""
    p, q = torch.where(mask, log_p, 0.0), torch.where(mask, log_q, 0.0)
    return (p.exp() * (p - q)).sum(-1)


def greedy(scores: Tensor, mask: Tensor) -> Tensor:
    """The legal action with the highest score."""
    return mask_logits(scores, mask).argmax(-1)
