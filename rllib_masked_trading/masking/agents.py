"""Envs with several agents, PettingZoo's or RLlib's, behind one masked interface.

Neither library is imported: an env is known by its methods.
"""

import contextlib
from collections.abc import Container, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.checks import check_mask, require_legal
from rllib_masked_trading.masking.parts import mask_space_of
from rllib_masked_trading.masking.spaces import ACTION_MASK, OBSERVATIONS, layout_of, masked_space

ALL = "__all__"  # RLlib's key for the episode as a whole
OBSERVATION = "observation"  # PettingZoo's name for OBSERVATIONS
ByAgent = dict[Any, Any]


class AgentsStep(NamedTuple):
    """As RLlib has it: an agent acts next if it is given an observation and has not ended."""

    observations: ByAgent
    rewards: ByAgent
    terminated: ByAgent
    truncated: ByAgent
    infos: ByAgent

    def ended(self, agent: Hashable = ALL) -> bool:
        return any(flags.get(key) for flags in self[2:4] for key in (agent, ALL))

    def of(self, agents: Container[Hashable]) -> "AgentsStep":
        return AgentsStep(
            *({a: value for a, value in part.items() if a in agents} for part in self)
        )


def has_agents(env: object) -> bool:
    in_rllib = hasattr(getattr(env, "unwrapped", None), "get_observation_space")
    return in_rllib or callable(getattr(env, "observation_space", None))


def masked_agent_space(space: spaces.Space) -> spaces.Space:
    """The masked Dict for a space that holds a mask beside any other keys. Others are left."""
    if not (isinstance(space, spaces.Dict) and ACTION_MASK in space.spaces):
        return space
    inner = beside_mask(space.spaces)
    inner = spaces.Dict(inner) if isinstance(inner, dict) else inner
    return spaces.Dict({OBSERVATIONS: inner, ACTION_MASK: space[ACTION_MASK]})


def beside_mask(parts: Mapping[str, Any]) -> Any:
    """What the network sees, of an observation or of its space."""
    others = {key: part for key, part in parts.items() if key != ACTION_MASK}
    return others.popitem()[1] if [*others] in ([OBSERVATION], [OBSERVATIONS]) else others


class MaskedAgents:
    """Gives each agent `{"observations": ..., "action_mask": ...}`, and lets no illegal action by.

    An agent's mask comes from its observation if that has one, and else from its info.
    """

    def __init__(self, env: Any) -> None:
        if not has_agents(env):
            raise MaskError(
                f"The config is multi-agent, and {env} has one agent. Give a PettingZoo env or a "
                "MultiAgentEnv, or remove multi_agent()."
            )
        self._game = game = _game_of(env)
        self.agents = game.agents()
        if not self.agents:
            raise MaskError(f"{env} names no agents. List all of them in its possible_agents.")
        self.action_spaces, self.observation_spaces = ByAgent(), ByAgent()
        self.layouts: dict[Hashable, ActionLayout] = {}
        self._in_info: set[Hashable] = set()
        self._legal: dict[Hashable, NDArray[np.bool_]] = {}  # of the agents that act next
        self._first_infos: ByAgent | None = None
        for agent in self.agents:
            with blaming(agent):
                self._add(agent, *game.spaces(agent))
        if self._in_info:
            self.reset()  # so that an env with no mask anywhere is refused before it is played

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> AgentsStep:
        return self._masked(self._game.reset(seed, options))

    def step(self, actions: ByAgent) -> AgentsStep:
        for agent in actions.keys() & self._legal.keys():
            with blaming(agent):
                require_legal(actions[agent], self._legal[agent], self.layouts[agent])
        return self._masked(self._game.step(actions))

    def random_actions(self, rng: np.random.Generator) -> ByAgent:
        """For each agent that acts next, uniform over its legal actions."""
        each = self._legal.items()
        return {agent: self.layouts[agent].random_action(legal, rng) for agent, legal in each}

    def _add(self, agent: Hashable, observed: spaces.Space, actions: spaces.Space) -> None:
        space = masked_agent_space(observed)
        if space is observed:
            self._in_info.add(agent)
            space = masked_space(observed, actions, self._mask_space_in_info(agent, actions))
        self.layouts[agent] = layout_of(space, actions)
        self.observation_spaces[agent], self.action_spaces[agent] = space, actions

    def _mask_space_in_info(self, agent: Hashable, actions: spaces.Space) -> spaces.Space | None:
        """No space declares it, so a first mask shows its form: the agent's, or that of a peer."""
        if isinstance(actions, spaces.Discrete | spaces.Box):
            return None
        if self._first_infos is None:
            self._first_infos = self._game.first_infos()
        for peer in (agent, *self.agents):
            mask = (self._first_infos.get(peer) or {}).get(ACTION_MASK)
            if mask is not None and self._game.spaces(peer)[1] == actions:
                return mask_space_of(mask, actions)
        return None

    def _masked(self, step: AgentsStep) -> AgentsStep:
        observations, self._legal = {}, {}
        for agent, observation in step.observations.items():
            live = not step.ended(agent)
            with blaming(agent):
                if agent not in self.layouts:
                    raise MaskError("It is not among the env's possible_agents.")
                if observation is None and not live:
                    continue
                inner, mask = self._split(agent, observation, step.infos.get(agent) or {})
                layout = self.layouts[agent]
                if mask is None and live:
                    raise MaskError(
                        f'The action mask is missing. Give "{ACTION_MASK}" at reset and at every '
                        "step: in the observation and its space, or else in the agent's info."
                    )
                if mask is None:  # an agent that has left has no more choices
                    legal = np.zeros(layout.mask_size, np.bool_)
                else:
                    legal = check_mask(mask, layout, live=live, leading=())
            observations[agent] = {OBSERVATIONS: inner, ACTION_MASK: layout.nested_mask(legal)}
            if live:
                self._legal[agent] = legal
        return step._replace(observations=observations)

    def _split(self, agent: Hashable, observation: Any, info: Mapping[str, Any]) -> tuple[Any, Any]:
        if agent in self._in_info:
            return observation, info.get(ACTION_MASK)
        if not isinstance(observation, Mapping):
            raise MaskError(
                f'Its observation must be a dict with an "{ACTION_MASK}", as its space is.'
            )
        return beside_mask(observation), observation.get(ACTION_MASK)


@contextlib.contextmanager
def blaming(agent: Hashable) -> Iterator[None]:
    try:
        yield
    except MaskError as error:
        raise MaskError(f"Agent {agent!r}: {error}") from error.__cause__


class _Game:
    """RLlib's `MultiAgentEnv`, whose interface the two of PettingZoo are given below."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def agents(self) -> list[Hashable]:
        env = self.env.unwrapped
        return list(env.possible_agents or env.observation_spaces or env.agents)

    def spaces(self, agent: Hashable) -> tuple[gym.Space, gym.Space]:
        env = self.env.unwrapped
        return env.get_observation_space(agent), env.get_action_space(agent)

    def first_infos(self) -> ByAgent:
        return self.reset(None, None).infos

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> AgentsStep:
        observations, infos = self.env.reset(seed=seed, options=options)
        return AgentsStep(observations, {}, {}, {}, infos or {})

    def step(self, actions: ByAgent) -> AgentsStep:
        return AgentsStep(*self.env.step(actions))


class _Simultaneous(_Game):
    """PettingZoo's `ParallelEnv`."""

    def agents(self) -> list[Hashable]:
        return list(getattr(self.env, "possible_agents", ()))

    def spaces(self, agent: Hashable) -> tuple[gym.Space, gym.Space]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def step(self, actions: ByAgent) -> AgentsStep:
        step = super().step(actions)
        # Some envs go on reporting an agent that has left, which RLlib refuses.
        here = actions.keys() | {agent for agent in step.observations if not step.ended(agent)}
        return _with_end(step.of(here), over=not self.env.agents or all(map(step.ended, here)))


class _TurnBased(_Simultaneous):
    """PettingZoo's `AECEnv`. An agent learns its reward when its turn comes again."""

    def first_infos(self) -> ByAgent:
        self.env.reset()
        return self.env.infos

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> AgentsStep:
        self.env.reset(seed=seed, options=options)
        return self._until_a_live_turn()

    def step(self, actions: ByAgent) -> AgentsStep:
        self.env.step(actions[self.env.agent_selection])
        return self._until_a_live_turn()

    def _until_a_live_turn(self) -> AgentsStep:
        step = AgentsStep({}, {}, {}, {}, {})
        while self.env.agents:
            agent = self.env.agent_selection
            for part, value in zip(step, self.env.last(), strict=True):
                part[agent] = value
            if not step.ended(agent):
                break
            self.env.step(None)
        return _with_end(step, over=not self.env.agents)


def _with_end(step: AgentsStep, *, over: bool) -> AgentsStep:
    cut_short = over and not all(step.terminated.values())
    step.terminated[ALL], step.truncated[ALL] = over and not cut_short, cut_short
    return step


def _game_of(env: Any) -> _Game:
    # RLlib's wrappers of PettingZoo drop the infos of a reset, and so a mask that lies there.
    if all(
        method.__module__ == "ray.rllib.env.wrappers.pettingzoo_env"
        for method in (env.reset, env.step)
    ):
        env = env.par_env if hasattr(env, "par_env") else env.env
    if hasattr(env, "agent_iter"):
        return _TurnBased(env)
    return _Simultaneous(env) if callable(env.observation_space) else _Game(env)
