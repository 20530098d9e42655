"""Any Gymnasium vector env with masks, as a source for the collector."""

import copy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rllib_masked_trading.envs.info_numbers import Totals, numbers_in, summed
from rllib_masked_trading.envs.source import NO_STEP, Source, Step, is_step
from rllib_masked_trading.envs.step_events import Infos, Seen, Watcher, info_of, unbatch
from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.checks import check_mask, check_observation, make_playable
from rllib_masked_trading.masking.parts import mask_space_of
from rllib_masked_trading.masking.resets import accept_seeds
from rllib_masked_trading.masking.spaces import (
    ACTION_MASK,
    OBSERVATIONS,
    flat_rows,
    holds_mask,
    is_masked,
    layout_of,
    masked_space,
    with_our_keys,
    without_mask,
)
from rllib_masked_trading.masking.wrapper import MaskedEnv, given_masks


class _Inputs(NamedTuple):
    features: np.ndarray  # [N, D], or [D] for one env
    mask: np.ndarray  # [N, A], or [A]


def masked_spaces(env: gym.Env | VectorEnv) -> tuple[gym.spaces.Dict, gym.Space]:
    """One env's masked observation space and its action space, wherever it keeps its mask.

    A mask beside the observation has no declared space. Unless the actions are Discrete it can
    take several forms, so the env is reset to show one.
    """
    if not isinstance(env, VectorEnv):
        env = checked(env)
        return env.observation_space, env.action_space  # type: ignore[return-value]
    seen, actions = env.single_observation_space, env.single_action_space
    for each in getattr(env.unwrapped, "envs", ()):
        accept_seeds(each)
    if holds_mask(seen):
        seen = with_our_keys(seen)
    else:
        masked = masked_space(seen, actions)
        if not isinstance(actions, gym.spaces.Discrete):
            first = _masks_beside(env, env.reset()[1])[0]
            masked = masked_space(seen, actions, mask_space_of(first, actions))
        seen = masked
    layout_of(seen, actions)
    return seen, actions  # type: ignore[return-value]


class CheckedMask(gym.ObservationWrapper):
    """Names a bad mask before batching would cast or broadcast it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._layout = layout_of(env.observation_space, env.action_space)

    def observation(self, observation: Any) -> Any:
        mask = check_observation(observation, self._layout, live=False)
        return {**observation, ACTION_MASK: self._layout.nested_mask(mask)}


class _Copied(gym.Wrapper):
    """Gymnasium's same-step mode keeps a final observation by reference, across the reset."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return copy.deepcopy(result) if result[2] or result[3] else result


def checked(env: gym.Env) -> gym.Env:
    """The env with its mask in the observation, checked at each step."""
    accept_seeds(env)
    return CheckedMask(env) if is_masked(env.observation_space) else MaskedEnv(env)


def vectorise(envs: list[gym.Env]) -> VectorEnv:
    makers = [lambda env=env: env for env in map(checked, envs)]
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)


def autoreset_mode_of(env: VectorEnv) -> AutoresetMode:
    """Gymnasium's own write theirs into a metadata dict that all envs of a class share."""
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def _resets_on_demand(env: VectorEnv) -> bool:
    """Without shared memory, a worker of Gymnasium's would reset again at the next step."""
    return type(env) is SyncVectorEnv or (type(env) is AsyncVectorEnv and env.shared_memory)


def _masks_beside(env: VectorEnv, infos: Infos) -> Any:
    """Each env's mask, or None where `infos` has none: in one array if they come so."""
    base, count = env.unwrapped, env.num_envs
    if isinstance(infos, list):
        if any(ACTION_MASK in info for info in infos):
            return [info.get(ACTION_MASK) for info in infos]
    elif ACTION_MASK in infos:
        return _each(infos[ACTION_MASK], count)
    for holder in (env, base):
        if hasattr(holder, "action_masks"):
            return _each(given_masks(holder.action_masks), count)
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv):
        try:
            return base.call("action_masks")
        except AttributeError:
            pass
    raise MaskError(
        f'The action mask is missing: {env} has none in its observation or in info["'
        f'{ACTION_MASK}"], and no action_masks() method.'
    )


def _each(masks: Any, count: int) -> Any:
    if isinstance(masks, dict):
        return [info_of(masks, index, count) for index in range(count)]
    return masks.tolist() if getattr(masks, "dtype", None) == np.object_ else masks


class GymSource(Source):
    """Copies all that it reads, since envs reuse their arrays."""

    def __init__(
        self,
        env: VectorEnv,
        seed: np.random.SeedSequence,
        needs_final_mask: bool,
        watcher: Watcher | None = None,
        rescale: bool = True,
    ) -> None:
        """`rescale` takes an action's continuous columns from [-1, 1] to their bounds."""
        self._watcher, self._rescale = watcher, rescale
        self.env, self._seed, self._needs_final_mask = env, seed, needs_final_mask
        seen, actions = masked_spaces(env)
        self.space, self.layout = seen[OBSERVATIONS], layout_of(seen, actions)
        self._in_observation = holds_mask(env.single_observation_space)
        self._mode = autoreset_mode_of(env)
        if self._mode is AutoresetMode.NEXT_STEP and _resets_on_demand(env):
            self._mode = AutoresetMode.DISABLED  # which wastes no call
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs = [_Copied(each) for each in env.unwrapped.envs]
        self._waiting = np.zeros(env.num_envs, bool)
        self._infos: Infos = {}  # of the latest step
        self._ended: dict[int, dict[str, float]] = {}  # the numbers of the episodes that it ended
        self._totals: Totals = {}

    def reset(self, out: Step) -> None:
        self.restart(out, int(self._seed.generate_state(1)[0] >> 1))

    def restart(self, out: Step, seed: int) -> None:
        observation, info = self.env.reset(seed=seed)
        self._waiting[:] = False
        out.observation[:], out.mask[:] = self._read(observation, info, live=True)
        self._show_starts(np.ones(self.env.num_envs, bool), observation, info)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        observation, reward, terminated, truncated, info = self.env.step(self._for_env(actions))
        out.reward[:] = out.raw_reward[:] = reward
        out.terminated[:], out.truncated[:] = terminated, truncated
        ended = out.terminated | out.truncated
        live = ~ended | (self._mode is AutoresetMode.SAME_STEP)
        out.observation[:], out.mask[:] = self._read(observation, info, live)
        actions[self._waiting], out.reward[self._waiting] = NO_STEP, 0
        self._show_steps(actions, observation, info, out)
        self._waiting = ended & (self._mode is AutoresetMode.NEXT_STEP)
        self._infos, self._ended = info, {}
        if not ended.any():
            return
        self._ended = {env: self.numbers(env) for env in np.flatnonzero(ended).tolist()}
        each = ({name: (n, 1) for name, n in own.items()} for own in self._ended.values())
        self._totals = summed([self._totals, *each])
        if self._mode is AutoresetMode.SAME_STEP:
            for env in np.flatnonzero(ended).tolist():
                final = self._read_final(env, info, bool(out.terminated[env]))
                out.final_observation[env], out.final_mask[env] = final
            return
        out.final_observation[ended] = out.observation[ended]
        out.final_mask[ended] = out.mask[ended]
        if self._mode is AutoresetMode.DISABLED:
            observation, info = self.env.reset(options={"reset_mask": ended.copy()})
            fresh = self._read(observation, info, live=ended, only_live=True)
            out.observation[ended], out.mask[ended] = fresh.features[ended], fresh.mask[ended]
            self._show_starts(ended, observation, info)

    def numbers(self, env: int) -> dict[str, float]:
        """Those in that env's info, at the latest step."""
        if env in self._ended:  # a reset may have written to the info since
            return self._ended[env]
        info = info_of(self._infos, env, self.env.num_envs)
        return numbers_in({**info.get("final_info", info), ACTION_MASK: None, "final_obs": None})

    def episode_numbers(self) -> Totals:
        totals, self._totals = self._totals, {}
        return totals

    def close(self) -> None:
        self.env.close()

    def _show_starts(self, started: np.ndarray, observation: Any, info: Infos) -> None:
        if self._watcher:
            shown = unbatch(self.env, observation, info)
            for index in np.flatnonzero(started).tolist():
                self._watcher.start(index, shown[index])

    def _show_steps(self, actions: np.ndarray, observation: Any, info: Infos, out: Step) -> None:
        if not self._watcher:
            return
        real = is_step(actions, 1)
        for index, seen in enumerate(unbatch(self.env, observation, info)):
            ended, action = out.terminated[index] or out.truncated[index], actions[index]
            action = int(action) if self.layout.is_flat else self._for_env(action)
            if not real[index]:
                self._watcher.start(index, seen)
            elif ended and self._mode is AutoresetMode.SAME_STEP:
                final = Seen(seen.info.pop("final_obs"), seen.info.pop("final_info", {}))
                self._watcher.step(index, action, final, out)
                self._watcher.start(index, seen)
            else:
                self._watcher.step(index, action, seen, out)

    def _for_env(self, actions: np.ndarray) -> Any:
        if self.layout.is_flat:
            return actions.copy()
        return self.layout.from_columns(actions, rescale=self._rescale)

    def _read(
        self, observation: Any, info: Infos, live: bool | np.ndarray, only_live: bool = False
    ) -> _Inputs:
        """After a reset of some envs, `only_live` says that the others show no mask."""
        count = self.env.num_envs
        if self._in_observation:
            mask = check_mask(
                observation.get(ACTION_MASK), self.layout, live=live, leading=(count,)
            )
            observation = without_mask(observation)
        else:
            mask = self._stacked(_masks_beside(self.env, info), live if only_live else True)
            make_playable(mask, self.layout, live)
        return _Inputs(flat_rows(self.space, observation, (count,)), mask)

    def _stacked(self, masks: Any, shown: bool | np.ndarray) -> np.ndarray:
        count, layout = self.env.num_envs, self.layout
        if not isinstance(masks, list | tuple) or len(masks) != count:
            return check_mask(masks, layout, live=False, leading=(count,))
        rows = np.zeros((count, layout.mask_size), bool)
        for env in np.flatnonzero(np.broadcast_to(shown, count)).tolist():
            rows[env] = check_mask(masks[env], layout, live=False, leading=())
        return rows

    def _read_final(self, env: int, infos: Infos, terminated: bool) -> _Inputs:
        info = info_of(infos, env, self.env.num_envs)
        final = info["final_obs"]
        if self._in_observation:
            mask = check_mask(final.get(ACTION_MASK), self.layout, live=False, leading=())
            final = without_mask(final)
        elif (given := info.get("final_info", {}).get(ACTION_MASK)) is not None:
            mask = check_mask(given, self.layout, live=False)
        elif self._needs_final_mask and not terminated:
            raise MaskError(
                "DQN needs the mask of a truncated episode's final state, which a same-step vector "
                f'env has lost by the time action_masks() is called. Give it in info["{ACTION_MASK}'
                '"], or wrap each sub-env in MaskedEnv.'
            )
        else:
            mask = np.zeros(self.layout.mask_size, bool)
        return _Inputs(flat_rows(self.space, final, ()), mask)
