"""Learning from a guide: a source's estimate of how much worse each action is than the best.

Where costs are high, a random action loses so much that a policy stops trying any before it has
found the few that pay. A guide tells of every action at every step, so none has to be tried. The
policy is drawn toward the guide's softmax, as in kickstarting (Schmitt et al. 2018), and its own
loss corrects that where the guide is wrong.
"""

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.learning.fused_masking import softmax
from rllib_masked_trading.learning.rollout.batch import Column
from rllib_masked_trading.masking.categorical import log_probabilities
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.fused import lanes

# These four are in the units of the guide, which are also those of the reward.
TEMPERATURE = 0.15
MAX_REGRET = 4.0  # that a reward tells of. More would only swamp the differences that decide
ADVANTAGE_FLOOR = 3.0  # a smaller spread of advantages is not scaled up, or its noise would lead
Q_WEIGHT = 4.0  # of the pull on Q-values, beside a TD error
DECAY_SHARE = 1 / 3  # of `input_decay`, which is there for noise that a guide does not have
_TINY = 1e-12  # smaller probabilities are 0, or gradients would be subnormal


def guided_reward(guide: Column, action: Column) -> Column:
    """`[...]`, from `guide [..., A]` and the `action [...]` taken."""
    if isinstance(guide, np.ndarray):
        places = np.arange(0, guide.size, guide.shape[-1]).reshape(action.shape) + action
        return np.maximum(guide.take(places), -MAX_REGRET)
    return guide.gather(-1, action.unsqueeze(-1)).squeeze(-1).clamp(min=-MAX_REGRET)


def guide_policy(guide: Column, mask: Column) -> Column:
    """q = softmax(guide / temperature) over the legal actions. All are `[..., A]`."""
    if not guide.shape[-1]:
        return guide
    if isinstance(guide, np.ndarray):
        q = np.empty(guide.shape, np.float32)
        actions = q.shape[-1]
        guide, mask = (np.require(c, None, ["C", "W"]).reshape(-1, actions) for c in (guide, mask))
        _softmax(guide, mask, q.reshape(-1, actions), lanes.room(actions))
        return q
    if devices.compiles(guide):
        return torch.from_numpy(guide_policy(guide.numpy(), mask.numpy()))
    logits, legal = (column.movedim(-1, 0).contiguous() for column in (guide / TEMPERATURE, mask))
    p = log_probabilities(logits, legal, 0).clamp_(min=-40).exp_()
    return torch.threshold_(p, _TINY, 0).movedim(0, -1).contiguous()


@compiled(allocates=False)
def _softmax(guide: np.ndarray, mask: np.ndarray, q: np.ndarray, room: np.ndarray) -> None:
    for first in range(0, len(guide), lanes.LANES):
        own = lanes.span(first, len(guide))
        total, _ = softmax(guide, own, mask, own, 1 / TEMPERATURE, room)
        for a in range(len(room)):
            p = lanes.exp(lanes.kept(room, a)) / total
            lanes.put(q, own, a, lanes.where(p > _TINY, p, 0))


def q_guidance(values: Tensor, mask: Tensor, q: Tensor) -> Tensor:
    """Each row's gradient, by the Q-values, of the cross-entropy
    −weight × temperature × Σ q log softmax(values / temperature). All are `[A, B]`."""
    return Q_WEIGHT * (log_probabilities(values / TEMPERATURE, mask, 0).exp() - q)
