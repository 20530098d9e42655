"""The masked categorical distribution, as pure functions.

Logits and masks are `[..., A]`; masks are boolean. A row with an empty mask (a terminal or
padded one) gives finite values and gradients, and the caller ignores it.
"""

import torch
from torch import Tensor


def mask_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Replace illegal logits with -inf, so that no size of logit can leak probability."""
    return torch.where(mask | ~mask.any(-1, keepdim=True), logits, -torch.inf)


def log_probs(logits: Tensor, mask: Tensor) -> Tensor:
    """Log-probabilities: -inf where illegal."""
    return mask_logits(logits, mask).log_softmax(-1)


def entropy(log_p: Tensor, mask: Tensor) -> Tensor:
    """Entropy over the legal entries. Dropping -inf before the product keeps gradients finite."""
    legal = torch.where(mask, log_p, 0.0)
    return -(legal.exp() * legal).sum(-1)


def kl(log_p: Tensor, log_q: Tensor, mask: Tensor) -> Tensor:
    """KL(p ‖ q) over the legal entries, finite even where a probability underflows."""
    p, q = torch.where(mask, log_p, 0.0), torch.where(mask, log_q, 0.0)
    return (p.exp() * (p - q)).sum(-1)


def greedy(scores: Tensor, mask: Tensor) -> Tensor:
    """The legal action with the highest score."""
    return mask_logits(scores, mask).argmax(-1)


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Draw in proportion to `weights [..., A]`, given `uniform [...]` in [0, 1).

    The threshold lies in (0, total], so an action of weight 0 is never drawn. Pass a mask as
    the weights to draw uniformly among legal actions.
    """
    cumulative = weights.cumsum(-1)
    threshold = (1 - uniform).unsqueeze(-1) * cumulative[..., -1:]
    return (cumulative < threshold).sum(-1)
