"""The wrappers through which the stock runners see their envs: each mask is checked and copied."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_masked_trading.envs.compiled_env.env import CompiledEnv
from rllib_masked_trading.envs.gym_source import CheckedMask, autoreset_mode_of
from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.agents import ALL, AgentsStep, ByAgent, MaskedAgents, has_agents
from rllib_masked_trading.masking.checks import check_observation
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, layout_of
from rllib_masked_trading.masking.wrapper import MaskedEnv, renamed


class MaskFault(BaseException):
    """Carries a `MaskError` past RLlib, which would drop its message or retry for ever."""


class CheckedEnv(CheckedMask):
    """One agent's env, under our keys."""

    def __init__(self, env: gym.Env) -> None:
        if has_agents(env):
            raise MaskError(
                f"{env} has several agents, and the config has one. Name its policies: "
                'multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared").'
            )
        if isinstance(env.unwrapped, CompiledEnv) and isinstance(env.observation_space, Box):
            env = MaskedEnv(env)
        super().__init__(renamed(env))


class CheckedVectorEnv(VectorWrapper):
    """Refuses an empty mask on a live step, and any autoreset mode but next-step."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._layout = layout_of(env.single_observation_space, env.single_action_space)
        self._legal = np.zeros((env.num_envs, self._layout.mask_size), np.bool_)
        _require_next_step(autoreset_mode_of(env))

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

    def random_legal_actions(self, rng: np.random.Generator) -> Any:
        """An action for each env, uniform over its legal ones."""
        return self._layout.random_action(self._legal, rng)

    def _checked_copy(
        self, observations: Mapping[str, Any], live: bool | np.ndarray
    ) -> dict[str, Any]:
        self._legal = check_observation(observations, self._layout, live=live, rows=self.num_envs)
        # The runner stores views of these arrays, and a vector env may write to them again.
        return {
            OBSERVATIONS: copy.deepcopy(observations[OBSERVATIONS]),
            ACTION_MASK: self._layout.nested_mask(self._legal),
        }


class CheckedMultiAgentEnv(MultiAgentEnv):
    """Any env that `MaskedAgents` takes, as RLlib's runner needs it."""

    def __init__(self, env: Any) -> None:
        self.env, self.masked = env, MaskedAgents(env)
        self.metadata = dict(getattr(env, "metadata", {}))
        self.possible_agents = list(self.masked.agents)
        self.observation_spaces = self.masked.observation_spaces
        self.action_spaces = self.masked.action_spaces
        self.observation_space = gym.spaces.Dict(self.observation_spaces)
        self.action_space = gym.spaces.Dict(self.action_spaces)
        super().__init__()
        self._playing: set[Any] = set()  # those that RLlib has seen, and not seen leave
        self._withheld: AgentsStep | None = None

    def __getattr__(self, name: str) -> Any:
        # Callbacks reach the user's env as `unwrapped`, which RLlib needs to be this class.
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        with _escaping():
            step = self.masked.reset(seed=seed, options=options)
        self._playing, self._withheld = set(step.observations), None
        self.agents = list(getattr(self.env, "agents", self.possible_agents))
        return step.observations, step.infos

    def step(self, action_dict: ByAgent) -> AgentsStep:
        with _escaping():
            step = self.masked.step(action_dict)
        if self._withheld:
            step = AgentsStep(*(a | b for a, b in zip(self._withheld, step, strict=True)))
        self._withheld = None
        newcomers = step.observations.keys() - self._playing
        if newcomers and not step.ended() and all(map(step.ended, self._playing)):
            # RLlib would end the episode, as all whom it knows have left. It is told a step later.
            self._withheld, step = step.of(self._playing), step.of({*newcomers, ALL})
        self._playing = {a for a in self._playing | step.observations.keys() if not step.ended(a)}
        self.agents = list(getattr(self.env, "agents", self.possible_agents))
        return step

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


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
