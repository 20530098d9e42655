"""An adapter for envs that keep their mask outside the observation."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.checks import check_mask
from rllib_masked_trading.masking.spaces import (
    ACTION_MASK,
    OBSERVATIONS,
    branch_sizes,
    masked_space,
)


class MaskedEnv(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Give an env the observation `{"observations": ..., "action_mask": ...}`.

    The mask comes from `info["action_mask"]` (Gymnasium's convention) or else from the env's
    `action_masks()` (sb3-contrib's). For MultiDiscrete actions it is one flat array, or a tuple
    with an array for each branch. Each mask is checked and copied.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self._branches = branch_sizes(env.action_space)
        inner = env.observation_space
        if isinstance(inner, gym.spaces.Dict) and ACTION_MASK in inner.spaces:
            raise MaskError(
                f'The observation of {env} already holds an "{ACTION_MASK}", which MaskedEnv '
                "would make a network input. Use the env without MaskedEnv."
            )
        self.observation_space = masked_space(inner, env.action_space)
        self._mask: NDArray[np.bool_] | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._attach_mask(observation, info, live=True)

    def step(self, action: Any) -> tuple[dict[str, Any], SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._attach_mask(observation, info, live=not (terminated or truncated))
        return observation, reward, terminated, truncated, info

    def action_masks(self) -> NDArray[np.bool_]:
        """A copy of the present mask."""
        if self._mask is None:
            raise gym.error.ResetNeeded("Call reset() before action_masks().")
        return self._mask.copy()

    def _attach_mask(
        self, observation: Any, info: dict[str, Any], *, live: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        mask = self._read_mask(info)
        if isinstance(mask, tuple | list) and len(mask) == len(self._branches) and np.ndim(mask[0]):
            pairs = zip(mask, self._branches, strict=True)
            mask = np.concatenate([check_mask(part, size, live=False) for part, size in pairs])
        self._mask = check_mask(mask, self._branches, live=live)
        if self._mask.ndim != 1:
            raise MaskError(f"The action mask has shape {self._mask.shape}. Give one flat array.")
        masked = {OBSERVATIONS: observation, ACTION_MASK: self._mask.astype(np.int8)}
        return masked, {**info, ACTION_MASK: self._mask.astype(np.int8)}

    def _read_mask(self, info: dict[str, Any]) -> Any:
        if ACTION_MASK in info:
            return info[ACTION_MASK]
        if self.env.has_wrapper_attr("action_masks"):
            return self.env.get_wrapper_attr("action_masks")()
        raise MaskError(
            f'The action mask is missing: {self.env} gave no info["{ACTION_MASK}"] and has no '
            "action_masks() method. Give one of them, at reset and at every step."
        )
