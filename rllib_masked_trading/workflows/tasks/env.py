"""The task of an experiment with `env`: play its episodes."""

import copy
import hashlib
import importlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator

from rllib_masked_trading.envs.settings import EnvSettings
from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.evaluation import episodes
from rllib_masked_trading.evaluation.report.about import Origin
from rllib_masked_trading.evaluation.report.output import History
from rllib_masked_trading.evaluation.report.returns import summarise, write_returns
from rllib_masked_trading.evaluation.statistics.summary import json_ready
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.experiment import MAX_SAMPLE_VALUES, Experiment
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.masking.agents import has_agents
from rllib_masked_trading.masking.spaces import OBSERVATIONS, layout_of
from rllib_masked_trading.plugin.distributed.shipping import send_by_value
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.ensemble import members
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec
from rllib_masked_trading.policy.saved.spaces import EnvSpec
from rllib_masked_trading.settings import Flat
from rllib_masked_trading.workflows.tasks.env_arguments import call_with_config
from rllib_masked_trading.workflows.tasks.protocol import MisfitError, Search

if TYPE_CHECKING:
    from rllib_masked_trading.plugin.rllib.config import ArrayConfig

# The first seed of each kind of episode. They are the same for every run, so trials compare.
SCALING, VALIDATION, TEST = 1_000_000, 2_000_000, 3_000_000
SCALING_EPISODES, SCALING_DISCOUNT = 10, 0.99
CUT_STEPS = 1000  # without `env.whole_episodes`


class _Config(dict):
    """RLlib's `EnvContext`, as far as envs read it."""

    worker_index = vector_index = num_workers = 0


@dataclass(frozen=True)
class Maker:
    """Holds the env's class and not its name, so that workers need no registry or file."""

    settings: EnvSettings
    source: Callable[..., Any] | Registration

    def __call__(self, context: Any = None) -> gym.Env:
        name, config = self.settings.name, _Config(copy.deepcopy(self.settings.config))
        for key in ("worker_index", "vector_index", "num_workers"):
            setattr(config, key, getattr(context, key, 0))
        try:
            if isinstance(self.source, Registration):
                # The passive checker would fail first on a bad mask, with an assertion.
                env = gym.make(self.source, **{"disable_env_checker": True, **config})
            else:
                env = call_with_config(self.source, config)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"env: cannot make {name} from env.config: {error!r:.500}") from error
        if has_agents(env):
            raise UserError(f"env: {name} has several agents; train it with add_masking")
        if not isinstance(env, gym.Env):
            raise UserError(f"env: {name} gives a {type(env).__name__}, and not one gymnasium.Env")
        return env


class MadeEnv:
    """RLlib takes an env as a class. This one gives the env of its config's `maker`."""

    def __new__(cls, context: Any) -> Any:
        return context["maker"](context)


@dataclass(frozen=True)
class TestEpisodes:
    summary: Summary

    def write(self, folder: Path, history: History, origin: Origin) -> Summary:
        write_returns(self.summary, folder, history, origin=origin)
        return self.summary

    def write_sweep(self, folder: Path, search: Search, origin: Origin) -> None:
        warnings = [*self.summary["warnings"], *search.warnings]
        summary = json_ready(self.summary | {"warnings": warnings, "sweep": search.figures})
        write_returns(summary, folder, search.histories[0], search.trials, origin=origin)


@dataclass(frozen=True)
class EnvTask:
    KIND: ClassVar[str] = "an env"
    notes: ClassVar[tuple[str, ...]] = ()
    names: ClassVar[int] = 1
    experiment: Experiment
    maker: Maker
    spaces: EnvSpec
    max_steps: int | None  # with none, episodes are played to their end
    reward_scale: float = 1.0
    usual_steps: int | None = None  # the longest episode of random play

    @classmethod
    def load(cls, experiment: Experiment) -> Self:
        """Make the env and play it at random, so that a mistake in it shows before Ray starts."""
        settings = experiment.env
        assert settings
        maker = Maker(settings, _source(settings.name))
        with closing(_masked(maker())) as env:
            layout = layout_of(env.observation_space, env.action_space)
            spaces = EnvSpec.of(env.observation_space[OBSERVATIONS], layout)  # type: ignore[index]
            limit = settings.max_steps or (env.spec.max_episode_steps if env.spec else None)
        limit = limit or (None if settings.whole_episodes else CUT_STEPS)
        task = cls(experiment, maker, spaces, limit)
        played = task.play(None, range(SCALING, SCALING + SCALING_EPISODES))
        rewards = [episode.rewards for episode in played]
        scale, longest = _reward_scale(rewards), max(map(len, rewards))
        # So that a resumed run keeps the scale, even if the env's seeds do not repeat.
        scaled = experiment.inheriting({"reward.scale": scale})
        return replace(task, experiment=scaled, reward_scale=scale, usual_steps=longest)

    @classmethod
    def load_for_sweep(cls, experiment: Experiment, trials: Sequence[Experiment]) -> Self:
        task = cls.load(experiment)
        for trial in trials:
            task.for_trial(trial).check()
        return task

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.spaces.model_dump_json().encode()).hexdigest()[:16]

    @property
    def fingerprinted(self) -> str:
        return f"a space of {self.maker.settings.name}"

    def for_trial(self, experiment: Experiment, periods: object = None) -> Self:
        return replace(self, experiment=experiment)

    def continued_from(self, parent: Manifest) -> Self:
        for name in ("observation", "mask", "action") if parent.env else ():  # format 1 has none
            then, now = (getattr(spaces, name).build() for spaces in (parent.env, self.spaces))
            if then != now:
                raise MisfitError(f"env's {name} space was {then!s:.200} and is now {now!s:.200}")
        if (outputs := self.spaces.layout().output_size) != parent.network.actions:
            raise MisfitError(f"env had {parent.network.actions} actions and now has {outputs}")
        return self

    def test_seen_by(self, parent: Manifest) -> None:
        """No run trains or chooses on the test's seeds."""

    def check(self) -> None:
        from rllib_masked_trading.masking.flatten import box_space  # torch takes seconds to import
        from rllib_masked_trading.networks.network import Network

        layout = self.spaces.layout()
        algorithm, run = self.experiment.algorithm, self.experiment.run
        if algorithm.name == "dqn" and not layout.is_flat:
            raise MaskError(
                f"dqn needs Discrete actions, not {layout.action_space}; use ppo or a2c"
            )
        size = gym.spaces.flatdim(self.spaces.observation.build()) + layout.parameter_size
        if (values := size * run.envs * algorithm.rollout_length) > MAX_SAMPLE_VALUES:
            raise UserError(
                f"one runner's sample would hold {values:,} numbers, and the limit is "
                f"{MAX_SAMPLE_VALUES:,}; lower run.envs or algorithm.rollout_length"
            )
        Network(box_space(self.spaces.observation.build()), layout, algorithm.architecture())

    def share(self) -> None:
        send_by_value(getattr(self.maker.source, "entry_point", self.maker.source))

    def configure(self, config: "ArrayConfig") -> None:
        self.share()
        config.environment(MadeEnv, env_config={"maker": self.maker})
        config.training(reward_scale=self.experiment.reward.scale or self.reward_scale)

    def validate(self, policy: Policy) -> tuple[float, pd.Series]:
        played = episodes.returns_of(self.play(policy, self._seeds(VALIDATION)))
        returns = pd.Series(played, name="return").rename_axis("episode")
        return float(returns.mean()), returns

    def test(self, policy: Policy, run: Path, doubt: str | None = None) -> TestEpisodes:
        played = (self.play(player, self._seeds(TEST)) for player in (policy, None))
        summary = summarise(self.maker.settings.name, *played)
        own = [
            {"seed": seed, **episodes.figures(self.play(member, self._seeds(TEST)))}
            for seed, member in members(policy).items()
        ]
        return TestEpisodes(summary | ({"members": own} if own else {}))

    def describe(self, network: NetworkSpec) -> Manifest:
        return Manifest(network=network, env=self.spaces)

    def seen_by_a_sweep(self) -> Flat:
        return {}

    def play(self, policy: Policy | None, seeds: Iterable[int]) -> list[episodes.Episode]:
        """Without a policy, at random among the legal actions."""
        with closing(_masked(self.maker())) as env:
            player = episodes.greedy_player(policy) if policy else episodes.random_player(env)
            if self.max_steps:
                return episodes.play(env, player, seeds, self.max_steps)
            return episodes.play_to_the_end(env, player, seeds, self.usual_steps)

    def _seeds(self, first: int) -> range:
        return range(first, first + self.maker.settings.episodes)


def _masked(env: gym.Env) -> gym.Env:
    from rllib_masked_trading.envs.gym_source import checked  # it imports torch

    return checked(env)


def _reward_scale(rewards: list[np.ndarray]) -> float:
    """One over the deviation of the running discounted return (Engstrom et al. 2020), but never
    so large that a reward passes 1. It is fixed, so a value that was learned stays true."""
    running = [
        total
        for each in rewards
        for total in itertools.accumulate(each, lambda past, now: SCALING_DISCOUNT * past + now)
    ]
    size = max(np.std(running), np.abs(np.concatenate(rewards)).max())
    return float(f"{1 / size:.2g}") if size else 1.0


def _source(name: str) -> Callable[..., Any] | Registration:
    module, _, rest = name.rpartition(":")
    if module and rest.isidentifier():
        return import_function(name, "env.name")
    try:
        if module:  # Gymnasium's way to name the module that registers an id
            importlib.import_module(module)
        found = gym.spec(rest)
        if isinstance(found.entry_point, str):
            creator: Any = load_env_creator(found.entry_point)
            found = replace(found, entry_point=creator)
    except (gym.error.Error, ImportError, AttributeError) as error:
        raise UserError(
            f"env.name: cannot find {name} ({error}); give a Gymnasium id with its version, such "
            "as Taxi-v3, or a class of yours as module:Class"
        ) from None
    return found
