"""A check that users run on their own env before they train on it."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.agents import AgentsStep, MaskedAgents, blaming, has_agents
from rllib_masked_trading.masking.checks import check_mask, check_observation
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, layout_of
from rllib_masked_trading.masking.wrapper import MaskedEnv, given_masks, renamed


def check_masked_env(env: Any, *, steps: int = 1000, seed: int = 0) -> None:
    """Take `steps` random legal actions, and raise `MaskError` at the first violation.

    `env` is a `gymnasium.Env`, an env of PettingZoo's or an RLlib `MultiAgentEnv`. A `CompiledEnv`
    is first run uncompiled, so that a bad index names its line, and is then compiled.

    The spaces must be maskable and each observation must lie in its space. Each mask must have
    the right shape, hold only 0 and 1, allow an action unless the episode is over, and agree
    with `info["action_mask"]` and `action_masks()` where the env has them. The env must accept
    every action that its mask allows. No illegal action is ever tried.
    """
    if not (has_agents(env) or isinstance(env, gym.Env)):
        raise UserError(
            "check_masked_env takes one gymnasium.Env, or one env with several agents, not "
            f"{type(env).__name__}."
        )
    if has_agents(env):
        _play(_Agents(env), steps, seed)
    elif hasattr(env.unwrapped, "uncompiled"):
        with env.unwrapped.uncompiled():
            has_mask = isinstance(env.observation_space, gym.spaces.Dict)
            _play(_Agent(env if has_mask else MaskedEnv(env)), steps, seed)
        env.reset(seed=seed)  # which compiles it
    else:
        _play(_Agent(renamed(env)), steps, seed)


def _play(player: "_Agent | _Agents", steps: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    episode, step = 0, 0
    try:
        player.reset(seed)
        for _ in range(steps):
            step += 1
            if player.step_ends_episode(rng):
                episode, step = episode + 1, 0
                player.reset(None)
    except MaskError as error:
        when = f"step {step}" if step else "reset"
        raise MaskError(f"At {when} of episode {episode}: {error}") from error.__cause__


class _Agent:
    def __init__(self, env: gym.Env) -> None:
        self._env, self._layout = env, layout_of(env.observation_space, env.action_space)

    def reset(self, seed: int | None) -> None:
        self._check(*self._env.reset(seed=seed), live=True)

    def step_ends_episode(self, rng: np.random.Generator) -> bool:
        action = self._layout.random_action(self._legal, rng)
        observation, _, terminated, truncated, info = _accepted(self._env.step, action)
        self._check(observation, info, live=not (terminated or truncated))
        return terminated or truncated

    def _check(self, observation: Any, info: dict[str, Any], *, live: bool) -> None:
        env = self._env
        self._legal = check_observation(observation, self._layout, live=live)
        _check_consistency(env.observation_space, self._layout, observation, info)
        if env.has_wrapper_attr("action_masks"):
            other = given_masks(env.get_wrapper_attr("action_masks"))
            _require_same_mask("action_masks()", other, observation, self._layout)


class _Agents:
    def __init__(self, env: Any) -> None:
        self._env = MaskedAgents(env)

    def reset(self, seed: int | None) -> None:
        self._check(self._env.reset(seed=seed))

    def step_ends_episode(self, rng: np.random.Generator) -> bool:
        step = _accepted(self._env.step, self._env.random_actions(rng))
        self._check(step)
        return step.ended()

    def _check(self, step: AgentsStep) -> None:
        for agent, observation in step.observations.items():
            space, layout = self._env.observation_spaces[agent], self._env.layouts[agent]
            with blaming(agent):
                _check_consistency(space, layout, observation, step.infos.get(agent) or {})


def _accepted(step: Callable[[Any], Any], action: Any) -> Any:
    try:
        return step(action)
    except MaskError:
        raise
    except Exception as error:
        raise MaskError(
            f"The env raised {error!r} on action {action}, which its mask allows. "
            "Check that 1 means legal, and that the mask is for the state after the step."
        ) from error


def _check_consistency(
    space: Any, layout: ActionLayout, observation: Any, info: dict[str, Any]
) -> None:
    if not space[OBSERVATIONS].contains(observation[OBSERVATIONS]):
        raise MaskError(
            f"The observation {observation[OBSERVATIONS]!r} lies outside its space "
            f"{space[OBSERVATIONS]}. Check its shape, dtype and bounds."
        )
    if ACTION_MASK in info:
        _require_same_mask(f'info["{ACTION_MASK}"]', info[ACTION_MASK], observation, layout)


def _require_same_mask(source: str, other: Any, observation: Any, layout: ActionLayout) -> None:
    own = check_mask(observation[ACTION_MASK], layout, live=False)
    if not np.array_equal(check_mask(other, layout, live=False), own):
        raise MaskError(
            f"{source} disagrees with the observation's mask. Compute both from the same state."
        )
