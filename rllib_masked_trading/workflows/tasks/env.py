"""The task of an experiment with `env`: play its episodes."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import gymnasium as gym
import numpy as np
import pandas as pd

from rllib_masked_trading.envs.side_by_side import SideBySide, side_by_side
from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.evaluation import episodes
from rllib_masked_trading.evaluation.episode_metric import EpisodeMetric
from rllib_masked_trading.evaluation.episodes import Episode, Play
from rllib_masked_trading.evaluation.repeatability import Repeatability, repeatability
from rllib_masked_trading.evaluation.report.about import Origin
from rllib_masked_trading.evaluation.report.returns import summarise, write_returns
from rllib_masked_trading.evaluation.statistics.summary import json_ready
from rllib_masked_trading.evaluation.wording import History, Summary
from rllib_masked_trading.experiment import Experiment, check_sample_size
from rllib_masked_trading.masking.parts import children_of
from rllib_masked_trading.plugin.distributed.shipping import send_by_value
from rllib_masked_trading.policy.ensemble import members
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec
from rllib_masked_trading.policy.saved.spaces import EnvSpec
from rllib_masked_trading.settings import Flat
from rllib_masked_trading.workflows.tasks.env_maker import MadeEnv, Maker, find_source
from rllib_masked_trading.workflows.tasks.protocol import MisfitError, Scored, Search

if TYPE_CHECKING:
    from rllib_masked_trading.plugin.rllib.config import ArrayConfig

# The first seed of each kind of episode. They are the same for every run, so trials compare.
SCALING, VALIDATION, TEST = 1_000_000, 2_000_000, 3_000_000
SCALING_EPISODES, SCALING_DISCOUNT = 10, 0.99
CUT_STEPS = 1000  # without `env.whole_episodes`
RANDOM_PLAYS = 20  # for the baseline of a deterministic env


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
    metric: EpisodeMetric = EpisodeMetric()  # noqa: RUF009
    repeats: Repeatability = Repeatability()  # noqa: RUF009

    @classmethod
    def load(cls, experiment: Experiment) -> Self:
        """Make the env and play it at random, so that a mistake in it shows before Ray starts."""
        settings = experiment.env
        assert settings
        maker = Maker(settings, find_source(settings.name))
        with side_by_side(maker) as envs:
            limit = settings.max_steps or envs.time_limit
            limit = limit or (None if settings.whole_episodes else CUT_STEPS)
            task = cls(experiment, maker, EnvSpec.of(envs.space, envs.layout), limit)
            played = [*task._play(envs, None, range(SCALING, SCALING + SCALING_EPISODES))]
        metric = EpisodeMetric.of(experiment.run.metric, played)
        task = replace(task, metric=metric, repeats=repeatability(maker, played))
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
        if (items := parent.network.items) and (shape := self.spaces.observation.shape):
            others = self.spaces.layout().output_size - shape[0]
            if (math.prod(shape[1:]), others) == (items.features, items.others):
                return self  # at any number of items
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
        steps = run.envs * algorithm.rollout_length
        check_sample_size(steps * size, "run.envs or algorithm.rollout_length")
        Network(box_space(self.spaces.observation.build()), layout, algorithm.architecture())

    def share(self) -> None:
        send_by_value(self.maker.code)

    def configure(self, config: "ArrayConfig") -> None:
        self.share()
        config.environment(MadeEnv, env_config={"maker": self.maker})
        config.training(reward_scale=self.experiment.reward.scale or self.reward_scale)

    def validate(self, policy: Policy) -> Scored:
        played = self.play(policy, self._seeds(VALIDATION))
        scores = np.resize(self.metric.validation_scores(played), self.maker.settings.episodes)
        unfinished = int(np.resize(self.metric.unfinished(played), len(scores)).sum())
        returns = pd.Series(scores, name="return").rename_axis("episode")
        return Scored(float(scores.mean()), returns, unfinished)

    def test(self, policy: Policy, run: Path, doubt: str | None = None) -> TestEpisodes:
        own = [
            {"seed": seed, **episodes.figures(self.play(member, self._seeds(TEST)))}
            for seed, member in members(policy).items()
        ]
        return TestEpisodes(self.judge(policy, TEST)[1] | ({"members": own} if own else {}))

    def judge(self, policy: Policy, seed: int, samples: int = 1) -> tuple[list[Episode], Summary]:
        """Its episodes from that seed on, and their summary beside as many tries at random."""
        seeds = self._seeds(seed)
        played = self.play(policy, seeds, samples)
        if once := self.repeats.deterministic and len(played) == 1:
            seeds = range(seed, seed + max(RANDOM_PLAYS // samples, 2))
        at_random = self.play(None, seeds, samples)
        name = self.maker.settings.name
        return played, summarise(name, played, at_random, self.metric, samples, deterministic=once)

    def require_fit(self, policy: Policy) -> None:
        layout, space = self.spaces.layout(), self.spaces.observation.build()
        own, stored = policy.interface.for_mask(layout.mask_size), policy.manifest.env
        if (own.size, own.layout.parts) != (gym.spaces.flatdim(space), layout.parts) or (
            stored and _shapes(own.space) != _shapes(space)
        ):
            raise UserError(
                f"the policy reads {own.space!s:.200} and chooses from {own.layout.action_space}, "
                f"but this env has {space!s:.200} and {layout.action_space}. Only a policy with "
                "algorithm.network: set runs on other sizes, with as many features for each item"
            )

    def describe(self, network: NetworkSpec) -> Manifest:
        return Manifest(network=network, env=self.spaces)

    def seen_by_a_sweep(self) -> Flat:
        return {}

    def play(self, policy: Policy | None, seeds: Sequence[int], samples: int = 1) -> list[Episode]:
        """The best of so many plays for each seed, or for the first if all would be the same.
        Without a policy, at random among the legal actions."""
        once = policy and self.repeats.deterministic
        most = min(samples * (1 if once else len(seeds)), self.experiment.run.envs)
        with side_by_side(self.maker, most if self.repeats.by_seed else 1) as envs:
            if once:  # unless the policy goes where random play did not
                first, *second = self._play(envs, policy, seeds[:2])
                if all(map(first.repeats, second)):
                    seeds = seeds[:1]
                if len(seeds) == samples == 1:
                    return [first]
            return self.metric.best_of_each(self._play(envs, policy, seeds, samples))

    def _play(
        self, envs: SideBySide, policy: Policy | None, seeds: Iterable[int], samples: int = 1
    ) -> Iterator[Episode]:
        layout = envs.layout
        player = (
            episodes.policy_player(policy, layout) if policy else episodes.random_player(layout)
        )
        plays = [Play(seed, sample) for sample in range(samples) for seed in seeds]
        if self.max_steps:
            return episodes.play(envs, player, plays, self.max_steps)
        return episodes.play_to_the_end(envs, player, plays, self.usual_steps)

    def _seeds(self, first: int) -> range:
        return range(first, first + self.maker.settings.episodes)


def _shapes(space: gym.Space) -> object:
    """Without the bounds, which may differ between instances."""
    return [(key, _shapes(part)) for key, part in children_of(space).items()] or space.shape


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
