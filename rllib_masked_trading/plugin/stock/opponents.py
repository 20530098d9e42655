"""An opponent that needs no training."""

from typing import Any

import numpy as np
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils.numpy import convert_to_numpy

from rllib_masked_trading.masking.agents import masked_agent_space
from rllib_masked_trading.masking.checks import check_mask
from rllib_masked_trading.masking.spaces import ACTION_MASK, layout_of


class RandomLegalModule(RLModule):
    """Samples uniformly from the legal actions. Leave its policy out of `policies_to_train`."""

    def setup(self) -> None:
        self.layout = layout_of(masked_agent_space(self.observation_space), self.action_space)
        self._rng: np.random.Generator | None = None

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        if self._rng is None:  # from the global generator, which RLlib seeds for each runner
            self._rng = np.random.default_rng(np.random.randint(2**31))
        mask = convert_to_numpy(batch[Columns.OBS][ACTION_MASK])
        legal = check_mask(mask, self.layout, live=False)
        # RLlib takes a Box's numbers from [-1, 1] to its bounds.
        return {Columns.ACTIONS: self.layout.random_action(legal, self._rng, rescale=False)}
