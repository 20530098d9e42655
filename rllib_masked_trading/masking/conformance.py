"""A check that users run on their own env before they train on it."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.masking.checks import check_mask, check_observation
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, branch_sizes, split_space


def check_masked_env(env: gym.Env, *, steps: int = 1000, seed: int = 0) -> None:
    """Play `steps` random legal actions, and raise `MaskError` at the first broken promise.

    The spaces must be maskable and each observation must lie in its space. Each mask must have
    the right length, hold only 0 and 1, allow an action unless the episode is over, and agree
    with `info["action_mask"]` and `action_masks()` where the env has them. The env must accept
    every action that its mask allows. No illegal action is ever tried.
    """
    if not isinstance(env, gym.Env):
        raise UserError(f"check_masked_env takes one gymnasium.Env, not {type(env).__name__}.")
    split_space(env.observation_space, env.action_space)
    rng = np.random.default_rng(seed)
    episode, step = 0, 0
    try:
        mask = _checked_mask(env, *env.reset(seed=seed), live=True)
        for _ in range(steps):
            step += 1
            observation, done, info = _step(env, _legal_action(env.action_space, mask, rng))
            mask = _checked_mask(env, observation, info, live=not done)
            if done:
                episode, step = episode + 1, 0
                mask = _checked_mask(env, *env.reset(), live=True)
    except MaskError as error:
        when = f"step {step}" if step else "reset"
        raise MaskError(f"At {when} of episode {episode}: {error}") from error.__cause__


def _legal_action(space: gym.Space, mask: NDArray[np.bool_], rng: np.random.Generator) -> Any:
    branches = np.split(mask, np.cumsum(branch_sizes(space))[:-1])
    action = np.array([rng.choice(np.flatnonzero(branch)) for branch in branches], space.dtype)
    return action[0] if isinstance(space, gym.spaces.Discrete) else action


def _step(env: gym.Env, action: Any) -> tuple[Any, bool, dict[str, Any]]:
    try:
        observation, _, terminated, truncated, info = env.step(action)
    except MaskError:
        raise
    except Exception as error:
        raise MaskError(
            f"The env raised {error!r} on action {action}, which its mask allows. "
            "Check that 1 means legal, and that the mask is for the state after the step."
        ) from error
    return observation, terminated or truncated, info


def _checked_mask(
    env: gym.Env, observation: Any, info: dict[str, Any], *, live: bool
) -> NDArray[np.bool_]:
    inner, _ = split_space(env.observation_space, env.action_space)
    branches = branch_sizes(env.action_space)
    mask = check_observation(observation, branches, live=live)
    if not inner.contains(observation[OBSERVATIONS]):
        raise MaskError(
            f"The observation {observation[OBSERVATIONS]!r} lies outside its space {inner}. "
            "Check its shape, dtype and bounds."
        )
    others = {}
    if ACTION_MASK in info:
        others[f'info["{ACTION_MASK}"]'] = info[ACTION_MASK]
    if env.has_wrapper_attr("action_masks"):
        others["action_masks()"] = env.get_wrapper_attr("action_masks")()
    for source, other in others.items():
        if not np.array_equal(check_mask(other, branches, live=False), mask):
            raise MaskError(
                f"{source} disagrees with the observation's mask. Compute both from the same state."
            )
    return mask
