"""Gymnasium envs over the CPU simulator."""

from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.errors import IllegalActionError, UserError
from rllib_masked_trading.market.market import EPISODE_LENGTH, Market
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.sim.cpu import SKIP, Books
from rllib_masked_trading.market.sim.one_name_at_a_time import Turns
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, masked_space

Observation = dict[str, np.ndarray]
EnvConfig = Market | MarketSettings | Mapping[str, Any] | None
_RESET_NEEDED = "call reset() before step(), and after an episode ends"


def build_market(config: EnvConfig = None, **settings: Any) -> Market:
    """The market of an env's arguments.

    `config` is an Experiment, or a mapping of its sections; keywords add to it. Beside the
    sections go `split` ("train") and `episode_length` (256; 0 for the whole period).
    """
    if isinstance(config, Market):
        return config
    values = dict(config or {}) | settings
    if isinstance(values.get("market"), Market):
        return values["market"]
    split, length = values.pop("split", "train"), values.pop("episode_length", EPISODE_LENGTH)
    if not isinstance(length, int) or length < 0:
        raise UserError(f"episode_length must be 0 or more bars, not {length!r}")
    if values.pop("env", None):
        raise UserError("the trading env needs bars, and this experiment has an env and no data")
    for section in ("algorithm", "run", "walk_forward"):  # the rest of an experiment
        values.pop(section, None)
    parsed = MarketSettings.parse(values, "the trading env's settings")
    return Market.build(parsed, prepare(parsed.data), split, length)


def trading_spaces(market: Market) -> tuple[gym.spaces.Dict, gym.spaces.Discrete]:
    actions: gym.spaces.Discrete = gym.spaces.Discrete(len(market.levels))
    features = gym.spaces.Box(-10, 10, (market.observation_size,), np.float32)
    return masked_space(features, actions), actions


class TradingVectorEnv(VectorEnv):
    """`num_envs` accounts in one compiled step. The other arguments are those of `TradingEnv`."""

    metadata: dict[str, Any] = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        config: EnvConfig = None,
        num_envs: int = 1,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        scale_rewards: bool = False,
        **settings: Any,
    ) -> None:
        self.market = build_market(config, **settings)
        self.num_envs = num_envs
        self._mode = AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self._mode}
        self.single_observation_space, self.single_action_space = trading_spaces(self.market)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._mask_dtype = self.single_observation_space[ACTION_MASK].dtype
        self._scale = self.market.reward_scale if scale_rewards else 1.0
        simulator = Turns if self.market.universe else Books
        self._simulator = simulator(self.market, num_envs, np.random.SeedSequence())
        self._out = self.market.new_step(num_envs)
        self._ended = np.ones(num_envs, bool)
        self._started = False

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        chosen = np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)
        if seed is not None:
            super().reset(seed=seed if isinstance(seed, int) else None)
            fresh = self.market.new_episodes(self.num_envs, np.random.SeedSequence(seed))
            self._simulator.state.episode[chosen, 0] = fresh[chosen]
        self._simulator.restart(chosen, self._out)
        self._out.raw_reward[chosen] = 0
        self._ended &= ~chosen
        self._started = self._started or not self._ended.any()
        return self._observation(self._out.observation, self._out.mask), self._info()

    def step(
        self, actions: Any
    ) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        out, waiting = self._out, self._ended
        if not self._started or (self._mode is AutoresetMode.DISABLED and waiting.any()):
            raise gym.error.ResetNeeded(_RESET_NEEDED)
        self._simulator.step(self._checked(actions), out.mask, out)
        if waiting.any():  # Gymnasium's next-step mode: this call resets them, whatever the action
            self._simulator.restart(waiting, out)
            for column in (out.reward, out.raw_reward, out.terminated, out.truncated):
                column[waiting] = 0
        self._ended = out.terminated | out.truncated
        info = self._info()
        if self._mode is AutoresetMode.SAME_STEP and self._ended.any():
            info = self._restart_now(info)
        observation = self._observation(out.observation, out.mask)
        reward = out.reward * self._scale
        return observation, reward, out.terminated.copy(), out.truncated.copy(), info

    def action_masks(self) -> np.ndarray:
        return self._out.mask.copy()

    def blocked_by(self, env: int, action: int) -> list[str]:
        """The names of the rules that block `action` in `env` now."""
        return self._simulator.blocked_by(env, action)

    def _checked(self, actions: Any) -> np.ndarray:
        given, count = np.asarray(actions), len(self.market.levels)
        if given.shape == (self.num_envs,) and given.dtype.kind in "iu":
            live = given[~self._ended]
            if live.min(initial=0) >= 0 and live.max(initial=0) < count:
                return np.where(self._ended, SKIP, given.astype(np.int64))
        raise IllegalActionError(
            f"each of {self.num_envs} envs takes a whole number from 0 to {count - 1}, "
            f"not {actions!r:.100}"
        )

    def _restart_now(self, final_info: dict[str, Any]) -> dict[str, Any]:
        out, ended = self._out, self._ended
        self._simulator.restart(ended, out)
        self._ended = np.zeros_like(ended)
        final = np.full(self.num_envs, None, object)
        for i in np.flatnonzero(ended):
            final[i] = self._observation(out.final_observation[i], out.final_mask[i])
        extra = {"final_obs": final, "final_info": final_info}
        return self._info() | extra | {"_final_obs": ended, "_final_info": ended}

    def _observation(self, features: np.ndarray, mask: np.ndarray) -> Observation:
        return {OBSERVATIONS: features.copy(), ACTION_MASK: mask.astype(self._mask_dtype)}

    def _info(self) -> dict[str, Any]:
        info = {
            ACTION_MASK: self._out.mask.astype(np.int8),  # what `Discrete.sample(mask)` takes
            "raw_reward": self._out.raw_reward.copy(),
            **{key: values.copy() for key, values in self._simulator.standing().items()},
        }
        return info | {f"_{key}": np.ones(self.num_envs, bool) for key in info}


class TradingEnv(gym.Env):
    """One account trading one symbol at a time or, with a `book`, its names choosing in turn.

    Takes an Experiment, or its sections as a mapping or as keywords, with `split` and
    `episode_length` beside them. The reward is the change in log equity plus any shaping;
    `scale_rewards` brings it near 1 in size, which other libraries' learners need.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": []}  # type: ignore[misc]

    def __init__(self, config: EnvConfig = None, **settings: Any) -> None:
        if isinstance(config, Mapping):
            settings, config = {**config, **settings}, None
        self._vector = TradingVectorEnv(config, autoreset_mode=AutoresetMode.DISABLED, **settings)
        self.market = self._vector.market
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space
        self._live, self._action = False, np.zeros(1, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._vector.reset(seed=seed)
        self._live = True
        return self._show()

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        # Not the vector env's `step`: for one account its array operations cost three times more.
        vector, out = self._vector, self._vector._out
        if not self._live:
            raise gym.error.ResetNeeded(_RESET_NEEDED)
        if type(action) not in (int, np.int64) or not 0 <= action < len(self.market.levels):
            action = vector._checked(np.reshape(action, -1))[0]
        self._action[0] = action
        vector._simulator.step(self._action, out.mask, out)
        terminated, truncated = out.terminated.item(), out.truncated.item()
        self._live = not (terminated or truncated)
        observation, info = self._show()
        return observation, out.reward.item() * vector._scale, terminated, truncated, info

    def action_masks(self) -> np.ndarray:
        return self._vector._out.mask[0].copy()

    def blocked_by(self, action: int) -> list[str]:
        """The names of the rules that block `action` now."""
        return self._vector.blocked_by(0, action)

    def _show(self) -> tuple[Observation, dict[str, Any]]:
        out, simulator = self._vector._out, self._vector._simulator
        info = {ACTION_MASK: out.mask[0].astype(np.int8), "raw_reward": out.raw_reward[0]}
        for key, values in simulator.standing().items():
            info[key] = values[0]
        return self._vector._observation(out.observation[0], out.mask[0]), info
