"""The masked distributions, as RLlib's classes.

Illegal actions are marked by their logit alone, so the logits that a runner stores carry that
step's mask to the learner. The arithmetic is torch's own, operation for operation: with every
action legal, training agrees with stock RLlib to the last bit.
"""

from typing import Any, ClassVar

import gymnasium as gym
import torch
from ray.rllib.core.distribution.distribution import Distribution
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from torch import Tensor

from rllib_masked_trading.masking import categorical
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.distribution import MaskedDistribution
from rllib_masked_trading.plugin import ray_private


class MaskedCategorical(TorchCategorical):
    """Entropy and KL over the legal entries: torch's are infinite, or have no finite gradient."""

    def entropy(self) -> Tensor:
        own = ray_private.torch_distribution(self)
        return categorical.entropy(categorical.legal_part(own.logits, self._legal), own.probs)

    def kl(self, other: "MaskedCategorical") -> Tensor:
        # The two masks differ only on the rows that RLlib adds after an episode and then ignores.
        legal = self._legal & other._legal
        own, theirs = map(ray_private.torch_distribution, (self, other))
        return categorical.kl(own.probs, own.logits, theirs.logits, legal)

    @property
    def _legal(self) -> Tensor:
        return ~self.logits.isneginf()


class MaskedActions(Distribution):
    """For any other action space. Actions have the structure of the space."""

    layout: ClassVar[ActionLayout]

    def __init__(self, columns: MaskedDistribution, *, greedy: bool = False) -> None:
        super().__init__()
        self._columns, self._greedy = columns, greedy

    @classmethod
    def from_logits(cls, logits: Tensor, **kwargs: Any) -> "MaskedActions":
        return cls(MaskedDistribution(cls.layout, logits))

    @classmethod
    def required_input_dim(cls, space: gym.Space, **kwargs: Any) -> int:
        return cls.layout.parameter_size

    def to_deterministic(self) -> "MaskedActions":
        return type(self)(self._columns, greedy=True)

    def sample(self, **kwargs: Any) -> Any:
        columns = self._columns.greedy() if self._greedy else self._columns.sample()
        return self.layout.from_columns(columns)

    def rsample(self, **kwargs: Any) -> Any:
        raise NotImplementedError("A discrete choice has no reparameterised sample.")

    def logp(self, value: Any, **kwargs: Any) -> Tensor:
        log_p = self._columns.log_prob(self.layout.to_columns(value, torch))
        return torch.zeros_like(log_p) if self._greedy else log_p

    def entropy(self, **kwargs: Any) -> Tensor:
        return self._columns.entropy()

    def kl(self, other: "MaskedActions", **kwargs: Any) -> Tensor:
        return self._columns.kl(other._columns)


def distribution_class(layout: ActionLayout) -> type[Distribution]:
    if layout.is_flat:
        return MaskedCategorical
    return type(MaskedActions.__name__, (MaskedActions,), {"layout": layout})
