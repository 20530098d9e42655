"""Any Gymnasium vector env with masks, as a source for the collector."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.learning.rollout import NO_STEP
from rllib_masked_trading.learning.watching import Seen, Watcher, unbatch
from rllib_masked_trading.market.market import Step
from rllib_masked_trading.masking.checks import check_mask, check_observation
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, masked_space, split_space
from rllib_masked_trading.masking.wrapper import MaskedEnv


class _Inputs(NamedTuple):
    features: np.ndarray  # [N, D], or [D] for one env
    mask: np.ndarray  # [N, A], or [A]


def _holds_mask(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Dict) and ACTION_MASK in space.spaces


def masked_spaces(env: gym.Env | VectorEnv) -> tuple[gym.Space, gym.Space]:
    """One env's masked observation space and its action space, wherever it keeps its mask."""
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    seen, actions = (getattr(env, f"{prefix}{name}_space") for name in ("observation", "action"))
    if not _holds_mask(seen):
        seen = masked_space(seen, actions)
    split_space(seen, actions)
    if not isinstance(actions, gym.spaces.Discrete):
        raise MaskError(
            f"the array-based algorithms need Discrete actions, not {actions}; "
            "use add_masking(PPOConfig()) for MultiDiscrete ones"
        )
    return seen, actions


class _Checked(gym.ObservationWrapper):
    """Names a bad mask before batching would cast or broadcast it."""

    def observation(self, observation: Any) -> Any:
        size = gym.spaces.flatdim(self.action_space)
        mask = check_observation(observation, size, live=False)
        return {**observation, ACTION_MASK: mask}


def vectorise(envs: list[gym.Env]) -> VectorEnv:
    masked = [
        _Checked(env) if _holds_mask(env.observation_space) else MaskedEnv(env) for env in envs
    ]
    makers = [lambda env=env: env for env in masked]
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)


class GymSource:
    """Copies all that it reads, since envs reuse their arrays."""

    on_device = False

    def __init__(
        self,
        env: VectorEnv,
        seed: np.random.SeedSequence,
        needs_final_mask: bool,
        watcher: Watcher | None = None,
    ) -> None:
        self._watcher = watcher
        self.env, self._seed, self._needs_final_mask = env, seed, needs_final_mask
        self._inner, self._actions = split_space(*masked_spaces(env))
        self._in_observation = _holds_mask(env.single_observation_space)
        # Gymnasium's own vector envs share one metadata dict among all instances of an env class.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        if self._mode is AutoresetMode.NEXT_STEP and type(env) in (SyncVectorEnv, AsyncVectorEnv):
            self._mode = AutoresetMode.DISABLED  # they can also reset on demand, wasting no call
        self._waiting = np.zeros(env.num_envs, bool)

    def reset(self, out: Step) -> None:
        observation, info = self.env.reset(seed=int(self._seed.generate_state(1)[0] >> 1))
        out.observation[:], out.mask[:] = self._read(observation, info, live=True)
        self._show_starts(np.ones(self.env.num_envs, bool), observation, info)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        observation, reward, terminated, truncated, info = self.env.step(actions.copy())
        out.reward[:] = out.raw_reward[:] = reward
        out.terminated[:], out.truncated[:] = terminated, truncated
        ended = out.terminated | out.truncated
        live = ~ended | (self._mode is AutoresetMode.SAME_STEP)
        out.observation[:], out.mask[:] = self._read(observation, info, live)
        actions[self._waiting], out.reward[self._waiting] = NO_STEP, 0
        self._show_steps(actions, observation, info, out)
        self._waiting = ended & (self._mode is AutoresetMode.NEXT_STEP)
        if not ended.any():
            return
        if self._mode is AutoresetMode.SAME_STEP:
            for env in np.flatnonzero(ended).tolist():
                final = self._read_final(env, info, bool(out.terminated[env]))
                out.final_observation[env], out.final_mask[env] = final
            return
        out.final_observation[ended], out.final_mask[ended] = (
            out.observation[ended],
            out.mask[ended],
        )
        if self._mode is AutoresetMode.DISABLED:
            observation, info = self.env.reset(options={"reset_mask": ended.copy()})
            fresh = self._read(observation, info, live=ended)
            out.observation[ended], out.mask[ended] = fresh.features[ended], fresh.mask[ended]
            self._show_starts(ended, observation, info)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """An arbitrary env's state cannot be saved."""

    def _show_starts(self, started: np.ndarray, observation: Any, info: dict) -> None:
        if self._watcher:
            shown = unbatch(self.env, observation, info)
            for index in np.flatnonzero(started).tolist():
                self._watcher.start(index, shown[index])

    def _show_steps(self, actions: np.ndarray, observation: Any, info: dict, out: Step) -> None:
        if not self._watcher:
            return
        for index, seen in enumerate(unbatch(self.env, observation, info)):
            ended, action = out.terminated[index] or out.truncated[index], int(actions[index])
            if action == NO_STEP:
                self._watcher.start(index, seen)
            elif ended and self._mode is AutoresetMode.SAME_STEP:
                final = Seen(seen.info.pop("final_obs"), seen.info.pop("final_info", {}))
                self._watcher.step(index, action, final, out)
                self._watcher.start(index, seen)
            else:
                self._watcher.step(index, action, seen, out)

    def _read(self, observation: Any, info: dict, live: bool | np.ndarray) -> _Inputs:
        space = self.env.observation_space
        if self._in_observation:
            space = space[OBSERVATIONS]  # type: ignore[index]
            masked = observation
        else:
            masked = {OBSERVATIONS: observation, ACTION_MASK: self._mask_beside(info)}
        mask = check_observation(masked, self._actions, live=live, rows=self.env.num_envs)
        if isinstance(self._inner, gym.spaces.Box):
            return _Inputs(np.reshape(masked[OBSERVATIONS], (self.env.num_envs, -1)), mask)
        rows = [self._flat(one) for one in iterate(space, masked[OBSERVATIONS])]
        return _Inputs(np.stack(rows), mask)

    def _mask_beside(self, info: dict) -> Any:
        base = self.env.unwrapped
        if ACTION_MASK in info:
            masks = info[ACTION_MASK]
            return masks.tolist() if getattr(masks, "dtype", None) == np.object_ else masks
        for holder in (self.env, base):
            if hasattr(holder, "action_masks"):
                return holder.action_masks()
        if isinstance(base, SyncVectorEnv | AsyncVectorEnv):
            try:
                return base.call("action_masks")
            except AttributeError:
                pass
        raise MaskError(
            f'The action mask is missing: {self.env} has none in its observation or in info["'
            f'{ACTION_MASK}"], and no action_masks() method.'
        )

    def _read_final(self, env: int, info: dict, terminated: bool) -> _Inputs:
        final = info["final_obs"][env]
        if self._in_observation:
            mask = check_observation(final, self._actions, live=False)
            return _Inputs(self._flat(final[OBSERVATIONS]), mask)
        masks = info.get("final_info", {}).get(ACTION_MASK)
        if masks is not None:
            return _Inputs(self._flat(final), check_mask(masks[env], self._actions, live=False))
        if self._needs_final_mask and not terminated:
            raise MaskError(
                "DQN needs the mask of a truncated episode's final state, which a same-step vector "
                f'env has lost by the time action_masks() is called. Give it in info["{ACTION_MASK}'
                '"], or wrap each sub-env in MaskedEnv.'
            )
        return _Inputs(self._flat(final), np.zeros(self._actions, bool))

    def _flat(self, observation: Any) -> np.ndarray:
        return np.asarray(gym.spaces.flatten(self._inner, observation))
