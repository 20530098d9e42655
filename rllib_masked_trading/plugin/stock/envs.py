"""The wrappers through which the stock runner sees its envs: each mask is checked and copied."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.checks import check_observation
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, branch_sizes, split_space


class MaskFault(BaseException):
    """Carries a `MaskError` past RLlib, which would drop its message or retry for ever."""


class CheckedEnv(gym.ObservationWrapper):
    """Checks a mask before Gymnasium stacks it, which would round it or fail obscurely."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        split_space(env.observation_space, env.action_space)
        self._branches = branch_sizes(env.action_space)

    def observation(self, observation: Any) -> dict[str, Any]:
        mask = check_observation(observation, self._branches, live=False)
        dtype = self.observation_space[ACTION_MASK].dtype  # type: ignore[index]
        return {**observation, ACTION_MASK: mask.astype(dtype)}


class CheckedVectorEnv(VectorWrapper):
    """Refuses an empty mask on a live step, and any autoreset mode but next-step."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        split_space(env.single_observation_space, env.single_action_space)
        self._branches = branch_sizes(env.single_action_space)
        self._mask = np.zeros((env.num_envs, sum(self._branches)), np.bool_)
        # Gymnasium writes the mode into a metadata dict that all envs of a class share.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        _require_next_step(AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared)))

    def reset(self, **kwargs: Any) -> tuple[Any, Any]:
        with _escaping():
            observations, infos = self.env.reset(**kwargs)
            return self._checked_copy(observations, live=True), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        with _escaping():
            observations, rewards, terminated, truncated, infos = self.env.step(actions)
            if any("final_obs" in info for info in infos):  # a same-step env that does not say so
                _require_next_step(AutoresetMode.SAME_STEP)
            live = ~np.logical_or(terminated, truncated)
            return self._checked_copy(observations, live), rewards, terminated, truncated, infos

    def random_legal_actions(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """An action for each env, uniform over its legal ones."""
        scores = np.where(self._mask, rng.random(self._mask.shape), -1.0)
        branches = np.split(scores, np.cumsum(self._branches)[:-1], axis=-1)
        actions = np.stack([branch.argmax(-1) for branch in branches], -1)
        return actions.reshape(self.action_space.shape)

    def _checked_copy(
        self, observations: Mapping[str, Any], live: bool | np.ndarray
    ) -> dict[str, Any]:
        self._mask = check_observation(observations, self._branches, live=live, rows=self.num_envs)
        # The runner stores views of these arrays, and a vector env may write to them again.
        return {
            OBSERVATIONS: copy.deepcopy(observations[OBSERVATIONS]),
            ACTION_MASK: self._mask.astype(self.single_observation_space[ACTION_MASK].dtype),  # type: ignore[index]
        }


def _require_next_step(mode: AutoresetMode) -> None:
    if mode is not AutoresetMode.NEXT_STEP:
        name = mode.name.lower().replace("_", "-")
        raise MaskError(
            f"The vector env's autoreset mode is {name} ({mode}), but RLlib's stock runner takes "
            "it for next-step, and would pair actions with the masks of another episode. Use "
            "AutoresetMode.NEXT_STEP, or MaskedPPOConfig or MaskedDQNConfig, which take every mode."
        )


@contextlib.contextmanager
def _escaping() -> Iterator[None]:
    try:
        yield
    except MaskError as error:
        raise MaskFault(str(error)) from error
