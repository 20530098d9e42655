"""The masked categorical distribution (Huang and Ontañón 2022), as pure functions.

The array algorithms and RLlib's own both compute with these. Tensors hold the actions along `dim`,
and masks are boolean. A row with an empty mask (a terminal or padded one) gives finite values and
gradients, and the caller ignores it.
"""

import torch
from torch import Tensor


def mask_logits(logits: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """Replace illegal logits with -inf, so that no size of logit can leak probability."""
    return torch.where(mask | ~mask.any(dim, keepdim=True), logits, -torch.inf)


def log_probabilities(logits: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """-inf where illegal."""
    return mask_logits(logits, mask, dim).log_softmax(dim)


def legal_part(log_p: Tensor, mask: Tensor) -> Tensor:
    """0 where illegal, since 0 × -inf has neither a value nor a gradient."""
    return torch.where(mask, log_p, 0.0)


def entropy(legal_log_p: Tensor, p: Tensor, dim: int = -1) -> Tensor:
    return -(legal_log_p * p).sum(dim)


def kl(p: Tensor, log_p: Tensor, log_q: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """KL(p ‖ q) over the legal entries, finite even where a probability underflows."""
    return (p * legal_part(log_p - log_q, mask)).sum(dim)


def greedy(scores: Tensor, mask: Tensor) -> Tensor:
    """The legal action with the highest score, along the last axis."""
    return mask_logits(scores, mask).argmax(-1)
