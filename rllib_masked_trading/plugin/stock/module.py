"""What the masked RLModules share: the spaces, and parting a batch from its mask."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.numpy import convert_to_numpy
from torch import Tensor

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.actions import entry
from rllib_masked_trading.masking.agents import beside_mask, masked_agent_space
from rllib_masked_trading.masking.checks import check_mask
from rllib_masked_trading.masking.flatten import flat_space, flatten
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, layout_of
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.stock.preparation import Preparation
from rllib_masked_trading.plugin.stock.standalone import PREPARED, prepared, stored_preparation


class MaskedModule(TorchRLModule):
    """An RLModule whose observation is `{"observations": ..., "action_mask": ...}`.

    `observation_space` stays the masked Dict, so that a checkpoint can rebuild the module.
    `inner_space` is the part that the networks see, which PettingZoo calls "observation".
    """

    preparation: Preparation | None = None  # the connectors' work, if it was loaded without them

    def __init__(
        self,
        *,
        observation_space: gym.Space,
        action_space: gym.Space,
        model_config: Any = None,
        catalog_class: type | None = None,
        inference_only: bool = False,
        **kwargs: Any,
    ) -> None:
        masked: Any = masked_agent_space(observation_space)
        self.layout = layout_of(masked, action_space)
        self.inner_space = masked[OBSERVATIONS]
        self._catalog_class = catalog_class
        if dataclasses.is_dataclass(model_config) and not isinstance(model_config, type):
            model_config = dataclasses.asdict(model_config)
        # No catalog yet: RLlib would build it for the masked Dict, and fail.
        TorchRLModule.__init__(
            self,
            observation_space=observation_space,
            action_space=action_space,
            model_config=self._complete(model_config or {}),
            inference_only=inference_only,
            **kwargs,
        )

    def restore_from_path(
        self, path: str | os.PathLike[str], *, connectors: bool = True, **kwargs: Any
    ) -> None:
        super().restore_from_path(path, **kwargs)
        if connectors and ray_private.is_loading_a_module():
            self.preparation = stored_preparation(self, path, kwargs.get("filesystem"))

    def get_initial_state(self) -> dict[str, Any]:
        encoder = getattr(self, "encoder", None)
        return encoder.get_initial_state() if hasattr(encoder, "get_initial_state") else {}  # type: ignore[union-attr]

    def _complete(self, model_config: dict[str, Any]) -> dict[str, Any]:
        """Add what an algorithm's config would have added, for a module built without one."""
        return model_config

    def _catalog_actions(self) -> gym.Space:
        return self.action_space

    def _build_catalog(self, default_class: type) -> None:
        """Give the catalog the inner space if it has an encoder for it, else a flat one."""
        catalog_class, actions = self._catalog_class or default_class, self._catalog_actions()
        try:
            self.catalog = catalog_class(self.inner_space, actions, self.model_config)
            self._flattens = False
        except ValueError:
            flat = flat_space(self.inner_space)
            self.catalog = catalog_class(flat, actions, self.model_config)
            self._flattens = True

    def _encoder_input(self, observations: Any, state: Any = None) -> dict[str, Any]:
        if self._flattens:
            observations = flatten(self.inner_space, observations)
        elif isinstance(self.inner_space, gym.spaces.Box):
            observations = observations.float()
        return {Columns.OBS: observations} | ({} if state is None else {Columns.STATE_IN: state})

    def _split(self, batch: dict[str, Any]) -> tuple[Any, Tensor]:
        """The inner observations and the flat boolean mask. The batch is left as it is."""
        masked = batch[Columns.OBS]
        if not isinstance(masked, Mapping) or ACTION_MASK not in masked:
            raise MaskError(
                f"The action mask is missing from the batch: {type(self).__name__} needs "
                f'batch["obs"] to hold "{OBSERVATIONS}" and "{ACTION_MASK}". If a connector '
                "rewrites the batch's observations, do its work in an env wrapper instead."
            )
        mask = masked[ACTION_MASK]
        flags = []
        for slot in self.layout.slots:
            array = entry(mask, slot.path)
            flags.append(array.bool())
            if array.shape[-len(slot.shape) :] != slot.shape or (
                array.dtype != torch.bool and (array != flags[-1]).any()
            ):
                check_mask(convert_to_numpy(mask), self.layout, live=False)  # names the fault
        legal = self.layout.joined(flags, torch)
        observations = beside_mask(masked)
        if self.preparation and PREPARED not in batch:
            observations = prepared(self.preparation, observations, self.inner_space)
        return observations, legal
