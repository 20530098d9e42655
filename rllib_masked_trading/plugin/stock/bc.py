"""The RLModule of masked behaviour cloning."""

from typing import Any

from ray.rllib.algorithms.bc.bc_catalog import BCCatalog
from ray.rllib.algorithms.bc.torch.default_bc_torch_rl_module import DefaultBCTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT
from torch import Tensor

from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.stock.stochastic import StochasticModule


class MaskedBCModule(StochasticModule, DefaultBCTorchRLModule):
    """RLlib's default BC network, with illegal logits set to -inf in every forward pass."""

    def setup(self) -> None:
        self._build_catalog(BCCatalog)
        DefaultBCTorchRLModule.setup(self)

    def get_initial_state(self) -> dict[str, Any]:
        encoder = getattr(self, ray_private.BC_PARTS[0], None)
        return getattr(encoder, "get_initial_state", dict)()

    def raw_logits(self, observations: Any, state: Any) -> tuple[Tensor, dict[str, Any]]:
        encoder, head = (getattr(self, name) for name in ray_private.BC_PARTS)
        encoded = encoder(self._encoder_input(observations, state))
        extras = {key: encoded[key] for key in (Columns.STATE_OUT,) if key in encoded}
        return head(encoded[ENCODER_OUT]), extras
