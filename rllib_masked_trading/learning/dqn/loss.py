"""The targets and losses of DQN, each loss with its gradient. The batch is last throughout."""

from typing import NamedTuple

import torch
from torch import Tensor

from rllib_masked_trading.masking.categorical import greedy
from rllib_masked_trading.networks.heads import expected


class QLoss(NamedTuple):
    d_taken: Tensor  # [atoms, B]: gradient of the mean of `loss`
    loss: Tensor  # [B], times the importance weights
    td_error: Tensor  # [B]
    q: Tensor  # [B]


def pick(head: Tensor, actions: Tensor) -> Tensor:
    """`[atoms, B]`: each row's own action out of `[A, atoms, B]`."""
    return head.gather(0, actions.expand(1, *head.shape[1:]))[0]


def next_return(target: Tensor, chooser: Tensor, next_mask: Tensor, support: Tensor) -> Tensor:
    """The target network's row for the legal next action that `chooser` values most.

    Both are `[A, atoms, B]`. `chooser` is the online network's head for double DQN (van Hasselt
    et al. 2016), and otherwise `target` itself.
    """
    return pick(target, greedy(expected(chooser, support).T, next_mask.T))


def project(p: Tensor, reward: Tensor, discount: Tensor, support: Tensor) -> Tensor:
    """The distribution of reward + discount × Z on the support, where Z has `p [atoms, B]`.

    C51's projection (Bellemare et al. 2017): each shifted atom's mass is shared between its two
    neighbours, in proportion to how near they are. The result is `[atoms, B]`.
    """
    last = len(support) - 1
    position = (reward + discount * support.unsqueeze(1) - support[0]) / (support[-1] - support[0])
    position = (position * last).clamp_(0, last)
    # Capping the lower atom keeps the upper one in range, and loses no mass that lands on an atom.
    lower = position.long().clamp_(0, last - 1)
    upper_mass = p * (position - lower)
    projected = torch.zeros_like(p).scatter_add_(0, lower, p - upper_mass)
    return projected.scatter_add_(0, lower + 1, upper_mass)


def scalar_loss(q: Tensor, target: Tensor, weight: Tensor, huber: bool, cap: float | None) -> QLoss:
    """Half the squared TD error, or Huber's loss (Mnih et al. 2015). Every tensor is `[B]`.

        δ = q − target,  loss = weight × (δ² / 2, or for Huber and |δ| > 1, |δ| − 1 / 2)

    An error past `cap` pulls as `cap` does.
    """
    error = q - target
    if cap is not None:
        error = error.clamp(-cap, cap)
    slope = error.clamp(-1, 1) if huber else error
    weighted = weight * slope
    return QLoss((weighted / len(q)).unsqueeze(0), weighted * (error - slope / 2), error, q)


def distributional_loss(
    logits: Tensor, target: Tensor, weight: Tensor, support: Tensor, cap: float | None
) -> QLoss:
    """Cross-entropy of `logits` from `target`, both `[atoms, B]` (Bellemare et al. 2017).

        loss = −weight × Σ target × log softmax(logits)

    The TD error is the difference of their means.
    """
    log_p = logits.log_softmax(0)
    p = log_p.exp()
    q = support @ p
    error = q - support @ target
    if cap is not None:
        error = error.clamp(-cap, cap)
    return QLoss((p - target) * (weight / len(q)), -(target * log_p).sum(0) * weight, error, q)
