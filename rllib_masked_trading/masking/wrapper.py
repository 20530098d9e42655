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
from rllib_masked_trading.masking.resets import accept_seeds
from rllib_masked_trading.masking.spaces import (
    ACTION_MASK,
    OBSERVATIONS,
    holds_mask,
    is_masked,
    masked_space,
    with_our_keys,
    without_mask,
)


def given_masks(action_masks: Any) -> Any:
    """An env's `action_masks` may be a method, or the masks themselves."""
    return action_masks() if callable(action_masks) else action_masks


def renamed(env: gym.Env) -> gym.Env:
    """An env with a mask in its observation, under our keys and with a seeded `reset`."""
    accept_seeds(env)
    space = env.observation_space
    return MaskedEnv(env) if holds_mask(space) and not is_masked(space) else env


class MaskedEnv(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Give an env the observation `{"observations": ..., "action_mask": ...}`.

    The mask comes from a Dict observation that has it beside other keys, or from
    `info["action_mask"]` (Gymnasium's convention), or else from the env's `action_masks`, a method
    (sb3-contrib's) or an attribute. Each mask is checked and copied.

    Only Discrete actions have a single form of mask. For others the env is reset once here, to see
    which it gives, unless `mask_space` says so.
    """

    def __init__(self, env: gym.Env, mask_space: gym.Space | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, mask_space=mask_space)
        gym.Wrapper.__init__(self, env)
        is_flat, inner = ActionLayout(env.action_space).is_flat, env.observation_space
        if is_masked(inner):
            raise MaskError(
                f'The observation of {env} already holds an "{ACTION_MASK}" beside its '
                f'"{OBSERVATIONS}". Use the env without MaskedEnv.'
            )
        accept_seeds(env)
        self._in_observation = holds_mask(inner)
        if self._in_observation:
            space = with_our_keys(inner)
            inner, mask_space = space[OBSERVATIONS], space[ACTION_MASK]
        elif mask_space is None and not is_flat:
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
        if self._in_observation:
            mask, observation = observation.get(ACTION_MASK), without_mask(observation)
        else:
            mask = self._read_mask(info)
        self._legal = check_mask(mask, self._layout, live=live, leading=())
        masked = {OBSERVATIONS: observation, ACTION_MASK: self._layout.nested_mask(self._legal)}
        if self._in_observation:
            return masked, info
        return masked, {**info, ACTION_MASK: self._layout.nested_mask(self._legal)}

    def _read_mask(self, info: dict[str, Any]) -> Any:
        if ACTION_MASK in info:
            return info[ACTION_MASK]
        if self.env.has_wrapper_attr("action_masks"):
            return given_masks(self.env.get_wrapper_attr("action_masks"))
        raise MaskError(
            f'The action mask is missing: {self.env} gave no info["{ACTION_MASK}"] and has no '
            "action_masks() method. Give one of them, at reset and at every step."
        )
