"""Games that punish every mistake in masking, in each interface that users bring."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

ACTIONS = {"ann": 4, "bob": 6, "cat": 4}
WIDTHS = {"ann": 3, "bob": 2, "cat": 3}


class Rules:
    """Three agents, with two kinds of spaces, that leave one by one, some after their first move.

    Action 0 is never legal, and an illegal action raises. `where` the mask lies is "info", or the
    key that holds the rest of the observation. `spoil(mask)` rewrites Bob's second mask.
    """

    def __init__(self, config=None):
        config = config or {}
        self.where, self.spoil = config.get("where", "observation"), config.get("spoil")
        self.all_legal, self.centre = config.get("all_legal"), config.get("centre", 0)
        self.metadata, self.possible_agents = {"name": "strict"}, list(ACTIONS)
        self.rng, self.log = np.random.default_rng(), []

    def observation_space(self, agent):
        inner = spaces.Box(self.centre - 1, self.centre + 1, (WIDTHS[agent],))
        mask = spaces.Box(0, 1, (ACTIONS[agent],), np.int8)
        return (
            inner if self.where == "info" else spaces.Dict({self.where: inner, "action_mask": mask})
        )

    def action_space(self, agent):
        return spaces.Discrete(ACTIONS[agent])

    def deal(self, seed):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.moves = list(ACTIONS), dict.fromkeys(ACTIONS, 0)
        self.lives = {agent: self.rng.integers(1, 5) for agent in ACTIONS}
        self.masks = {agent: np.zeros(size, np.int8) for agent, size in ACTIONS.items()}
        self.seen, self.infos = {}, {}
        for agent in ACTIONS:
            self.show(agent)

    def play(self, agent, action):
        """The reward, and whether the agent has left."""
        if not self.masks[agent][action]:
            raise RuntimeError(f"illegal action {action} of {agent} under {self.masks[agent]}")
        reward = float(action) / 4
        self.log.append((agent, self.masks[agent].tolist(), int(action), reward))
        self.moves[agent] += 1
        self.show(agent)
        return reward, bool(self.moves[agent] == self.lives[agent])

    def show(self, agent):
        mask, live = self.masks[agent], self.moves[agent] < self.lives[agent]
        mask[:] = bool(self.all_legal)
        mask[self.rng.permutation(np.arange(1, len(mask)))[: 2 * live]] = 1
        if self.spoil and live and (agent, self.moves[agent]) == ("bob", 1):
            mask = self.spoil(mask)
        inner = (self.centre + self.rng.uniform(-1, 1, WIDTHS[agent])).astype(np.float32)
        if self.where == "info":
            self.seen[agent], self.infos[agent] = inner, {"action_mask": mask} if live else {}
        else:
            self.seen[agent], self.infos[agent] = {self.where: inner, "action_mask": mask}, {}


class Simultaneous(Rules, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.deal(seed)
        return dict(self.seen), dict(self.infos)

    def step(self, actions):
        played = {agent: self.play(agent, actions[agent]) for agent in self.agents}
        self.agents = [agent for agent, (_, left) in played.items() if not left]
        return (
            {agent: self.seen[agent] for agent in played},
            {agent: reward for agent, (reward, _) in played.items()},
            {agent: left for agent, (_, left) in played.items()},
            dict.fromkeys(played, False),
            {agent: self.infos[agent] for agent in played},
        )


class TurnBased(Rules, AECEnv):
    def reset(self, seed=None, options=None):
        self.deal(seed)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(ACTIONS, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(ACTIONS, False) for _ in range(2))
        self.agent_selection = self.agents[0]

    def observe(self, agent):
        return self.seen[agent]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent], self.terminations[agent] = self.play(agent, action)
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self._deads_step_first()
