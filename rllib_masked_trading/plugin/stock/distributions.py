"""RLlib's categorical distributions, made safe for logits of -inf.

Illegal actions are marked by their logit alone, so the logits that a runner stores carry that
step's mask to the learner. The arithmetic is torch's own, operation for operation: with every
action legal, training agrees with stock PPO to the last bit.
"""

from collections.abc import Sequence
from typing import Any

from ray.rllib.core.distribution.torch.torch_distribution import (
    TorchCategorical,
    TorchMultiCategorical,
)
from torch import Tensor

from rllib_masked_trading.masking import categorical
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


class MaskedMultiCategorical(TorchMultiCategorical):
    """An independent `MaskedCategorical` for each branch."""

    @classmethod
    def from_logits(
        cls, logits: Tensor, input_lens: Sequence[int], **kwargs: Any
    ) -> "MaskedMultiCategorical":
        return cls([MaskedCategorical(logits=part) for part in logits.split(input_lens, -1)])
