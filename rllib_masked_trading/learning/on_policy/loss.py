"""The losses of PPO and A2C, each with its gradient. Logits and masks are `[A, B]`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_masked_trading.learning.on_policy.fused import write_advantages
from rllib_masked_trading.learning.rollout.batch import Rollout
from rllib_masked_trading.masking import categorical
from rllib_masked_trading.masking.distribution import MaskedDistribution
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.network import Network


class PolicyBatch(NamedTuple):
    mask: Tensor  # [A, B], as it was when each action was drawn
    action: Tensor  # [B]
    old_log_p: Tensor  # [A, B], of the policy that sampled
    advantage: Tensor  # [B]
    guide: Tensor | None = None  # [A, B]: the probabilities that a guide would give


class PolicyLoss(NamedTuple):
    """Each is `[B]`, but for the first two, which are `[A, B]`."""

    d_logits: Tensor  # of the mean over rows of: loss + kl_coeff × KL - entropy_coeff × entropy
    log_p: Tensor
    loss: Tensor
    entropy: Tensor
    ratio: Tensor
    kl: Tensor | None = None  # where `log_p` alone does not give it


def policy_loss(
    logits: Tensor,
    batch: PolicyBatch,
    clip: float | None,
    entropy_coeff: float | Tensor,
    kl_coeff: float,
) -> PolicyLoss:
    """The mean over B rows of  −gain − entropy_coeff × H(p) + kl_coeff × KL(old ‖ p).

    With A the advantage and ρ = p(action) / old(action), PPO's gain (Schulman et al. 2017) is
    min(ρ A, clip(ρ, 1 ± clip) A). With `clip=None` it is A2C's (Mnih et al. 2016), A log p(action).
    A guide q adds the cross-entropy −Σ q log p.
    """
    log_p = categorical.log_probabilities(logits, batch.mask, 0)
    p, legal_log_p = log_p.exp(), categorical.legal_part(log_p, batch.mask)
    entropy = categorical.entropy(legal_log_p, p, 0)
    action = batch.action.unsqueeze(0)
    taken = log_p.gather(0, action)[0]
    ratio = (taken - batch.old_log_p.gather(0, action)[0]).exp()
    gain, d_taken = _surrogate(taken, ratio, batch.advantage, clip)

    # d log p(a) = onehot(a) - p;  d entropy = -p (log p + entropy);  d KL = p - old p.
    # p is exactly 0 where illegal, and so is each term.
    d_logits = p * (d_taken + entropy_coeff * (legal_log_p + entropy))
    d_logits.scatter_add_(0, action, -d_taken.unsqueeze(0))
    if kl_coeff:
        d_logits += kl_coeff * (p - batch.old_log_p.exp())
    if batch.guide is not None:
        d_logits += p - batch.guide
    return PolicyLoss(d_logits / len(taken), log_p, -gain, entropy, ratio)


def layout_loss(
    network: Network,
    output: Tensor,
    batch: PolicyBatch,
    clip: float | None,
    entropy_coeff: float | Tensor,
    kl_coeff: float,
) -> PolicyLoss:
    """`policy_loss` for any other action space than Discrete, with its gradient by autograd.

    `batch.action` is `[B, columns]`, and `batch.old_log_p` holds the layout's parameters.
    """
    assert network.layout
    old = MaskedDistribution(network.layout, batch.old_log_p.T)
    with torch.enable_grad():
        output = output.detach().requires_grad_()
        parameters = network.masked(output, batch.mask.T)
        new = MaskedDistribution(network.layout, parameters)
        taken, entropy, kl = new.log_prob(batch.action), new.entropy(), old.kl(new)
        ratio = (taken.detach() - old.log_prob(batch.action)).exp()
        gain, d_taken = _surrogate(taken.detach(), ratio, batch.advantage, clip)
        loss = -d_taken * taken - entropy_coeff * entropy
        (d_output,) = torch.autograd.grad(
            (loss + kl_coeff * kl if kl_coeff else loss).mean(), output
        )
    return PolicyLoss(d_output, parameters.detach().T, -gain, entropy.detach(), ratio, kl.detach())


def _surrogate(
    taken: Tensor, ratio: Tensor, advantage: Tensor, clip: float | None
) -> tuple[Tensor, Tensor]:
    """The gain of each row, and its derivative by the log-probability of the action `taken`."""
    if clip is None:
        return advantage * taken, advantage
    free = ratio * advantage
    gain = torch.minimum(free, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return gain, free * (gain == free)


def policy_metrics(loss: PolicyLoss, batch: PolicyBatch, clip: float | None) -> dict[str, Tensor]:
    metrics = {"policy_loss": loss.loss.mean(), "entropy": loss.entropy.mean()}
    if clip is not None:
        old, kl = batch.old_log_p, loss.kl
        kl = categorical.kl(old.exp(), old, loss.log_p, batch.mask, 0) if kl is None else kl
        metrics["kl"] = kl.mean()
        metrics["clip_fraction"] = ((loss.ratio - 1).abs() > clip).float().mean()
    return metrics


def advantages(
    rollout: Rollout, value: Tensor, final_value: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016), `[T, N]`, from the values of the
    rollout's observations and of its final ones.

        A[t] = reward[t] + γ next_value[t] − value[t] + γ λ A[t + 1]

    Where an episode ended, `next_value` is that of its final observation (0 if it terminated),
    and nothing flows back from the next episode.
    """
    if devices.compiles(value) and not rollout.has_fixed_shapes:
        given = rollout.reward, rollout.terminated, rollout.truncated, value, final_value
        columns = tuple(column.contiguous().numpy() for column in given)
        result = np.empty(rollout.reward.shape, np.float32)
        left_over = write_advantages(columns, np.float32(gamma), np.float32(gamma * lam), result)
        assert not left_over
        return torch.from_numpy(result)
    next_value = rollout.following(value, final_value).masked_fill_(rollout.terminated, 0)
    estimate = (rollout.reward + gamma * next_value - value[:-1]).contiguous()
    carry = ~rollout.ended * (gamma * lam)
    for t in range(len(estimate) - 2, -1, -1):
        estimate[t].addcmul_(carry[t], estimate[t + 1])
    return estimate
