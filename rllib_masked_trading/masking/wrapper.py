"""An adapter for envs that keep their mask outside the observation."""

import contextlib
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.checks import check_mask
from rllib_masked_trading.masking.parts import mask_space_of
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, masked_space


class MaskedEnv(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Give an env the observation `{"observations": ..., "action_mask": ...}`.

    The mask comes from `info["action_mask"]` (Gymnasium's convention) or else from the env's
    `action_masks()` (sb3-contrib's). Each mask is checked and copied.

    Only Discrete actions have a single form of mask. For others the env is reset once here, to see
    which it gives, unless `mask_space` says so.
    """

    def __init__(self, env: gym.Env, mask_space: gym.Space | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, mask_space=mask_space)
        gym.Wrapper.__init__(self, env)
        is_flat, inner = ActionLayout(env.action_space).is_flat, env.observation_space
        if isinstance(inner, gym.spaces.Dict) and ACTION_MASK in inner.spaces:
            raise MaskError(
                f'The observation of {env} already holds an "{ACTION_MASK}", which MaskedEnv '
                "would make a network input. Use the env without MaskedEnv."
            )
        if mask_space is None and not is_flat:
            with contextlib.suppress(Exception):  # the caller's own reset meets the same fault
                mask_space = mask_space_of(self._read_mask(env.reset()[1]), env.action_space)
        self._layout = ActionLayout(env.action_space, mask_space)
        self.observation_space = masked_space(inner, env.action_space, mask_space)
        self._legal: NDArray[np.bool_] | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._attach_mask(observation, info, live=True)

    def step(self, action: Any) -> tuple[dict[str, Any], SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._attach_mask(observation, info, live=not (terminated or truncated))
        return observation, reward, terminated, truncated, info

    def action_masks(self) -> Any:
        """A copy of the present mask."""
        if self._legal is None:
            raise gym.error.ResetNeeded("Call reset() before action_masks().")
        mask = self._layout.nested_mask(self._legal)
        return mask.astype(np.bool_) if isinstance(mask, np.ndarray) else mask

    def _attach_mask(
        self, observation: Any, info: dict[str, Any], *, live: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        mask = self._read_mask(info)
        self._legal = check_mask(mask, self._layout, live=live, leading=())
        masked = {OBSERVATIONS: observation, ACTION_MASK: self._layout.nested_mask(self._legal)}
        return masked, {**info, ACTION_MASK: self._layout.nested_mask(self._legal)}

    def _read_mask(self, info: dict[str, Any]) -> Any:
        if ACTION_MASK in info:
            return info[ACTION_MASK]
        if self.env.has_wrapper_attr("action_masks"):
            return self.env.get_wrapper_attr("action_masks")()
        raise MaskError(
            f'The action mask is missing: {self.env} gave no info["{ACTION_MASK}"] and has no '
            "action_masks() method. Give one of them, at reset and at every step."
        )
