"""Q-values from a Q network's output. The batch is last."""

import torch
from torch import Tensor


def q_head(output: Tensor, mask: Tensor, dueling: bool) -> Tensor:
    """`[A, atoms, B]` from `output [(A + dueling) × atoms, B]` and `mask [A, B]`.

    The dueling mean (Wang et al. 2016) is over legal actions alone.
    """
    rows = output.unflatten(0, (len(mask) + dueling, -1))
    if not dueling:
        return rows
    advantages, value = rows[:-1], rows[-1]
    legal = torch.where(mask.unsqueeze(1), advantages, 0.0)
    return advantages + (value - legal.sum(0) / mask.sum(0).clamp(min=1))


def q_head_backward(d_taken: Tensor, actions: Tensor, mask: Tensor, dueling: bool) -> Tensor:
    """The gradient of the output, given `d_taken [atoms, B]` of each row's own action."""
    d = d_taken.new_zeros((len(mask) + dueling, *d_taken.shape))
    if dueling:
        d[:-1] = (mask / -mask.sum(0).clamp(min=1)).unsqueeze(1) * d_taken
        d[-1] = d_taken
    d.scatter_add_(0, actions.expand(1, *d_taken.shape), d_taken.unsqueeze(0))
    return d.flatten(0, 1)


def expected(head: Tensor, support: Tensor) -> Tensor:
    """Q-values `[A, B]` from `q_head`."""
    return head[:, 0] if head.shape[1] == 1 else (head.softmax(1) * support.unsqueeze(1)).sum(1)
