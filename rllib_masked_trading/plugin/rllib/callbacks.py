"""RLlib's callbacks on the array runner, which builds episodes only if a hook will read them."""

from collections.abc import Callable, Iterable
from typing import Any

from gymnasium.vector import VectorEnv
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list

from rllib_masked_trading.envs.source import Step
from rllib_masked_trading.envs.step_events import Seen
from rllib_masked_trading.learning.rollout.episode_returns import episode_quota

RUNNER_HOOKS = (
    *("on_environment_created", "on_episode_created", "on_episode_start", "on_episode_step"),
    *("on_episode_end", "on_sample_end"),
)
ALGORITHM_HOOKS = (  # which RLlib's own loop calls
    *("on_algorithm_init", "on_train_result", "on_evaluate_start", "on_evaluate_end"),
    *("on_env_runners_recreated", "on_workers_recreated", "on_checkpoint_loaded"),
)

Hooks = dict[str, list[Callable[..., None]]]


def class_hooks(callbacks: Iterable[RLlibCallback]) -> Hooks:
    """The methods that these objects override, by name."""
    hooks: Hooks = {}
    for callback in callbacks:
        for name, inherited in vars(RLlibCallback).items():
            method = getattr(callback, name, inherited)
            if name.startswith("on_") and getattr(method, "__func__", method) is not inherited:
                hooks.setdefault(name, []).append(method)
    return hooks


def runner_hooks(config: AlgorithmConfig) -> Hooks:
    """The hooks that a runner must call: methods first, then functions, as in RLlib."""
    methods = class_hooks(make() for make in force_list(config.callbacks_class))
    return {
        name: hooks
        for name in RUNNER_HOOKS
        if (hooks := methods.get(name, []) + force_list(getattr(config, f"callbacks_{name}")))
    }


class EpisodeRecorder:
    """A `Watcher` that builds RLlib's episodes, each whole, and calls the hooks as they grow.

    Given a number of `episodes`, it records only those that an evaluation of as many counts.
    """

    def __init__(self, runner: EnvRunner, hooks: Hooks, episodes: int | None = None) -> None:
        self._runner, self._hooks, self._limit = runner, hooks, episodes
        self._running: dict[int, SingleAgentEpisode] = {}
        self._sampled: dict[SingleAgentEpisode, int] = {}  # from which step, in this sample

    def attach(self, env: VectorEnv, context: EnvContext) -> None:
        """Call it before the env's first reset."""
        self._env, self._quota = env, episode_quota(self._limit or 0, env.num_envs)
        self._call("on_environment_created", env=env.unwrapped, env_context=context)

    def start(self, index: int, seen: Seen) -> None:
        if self._limit is not None:
            if not self._quota[index]:
                return
            self._quota[index] -= 1
        episode = self._running[index] = SingleAgentEpisode(
            observation_space=self._env.single_observation_space,
            action_space=self._env.single_action_space,
        )
        self._call_on("on_episode_created", index, episode)
        episode.add_env_reset(seen.observation, seen.info)
        self._call_on("on_episode_start", index, episode)

    def step(self, index: int, action: Any, seen: Seen, out: Step) -> None:
        if (episode := self._running.get(index)) is None:
            return
        self._sampled.setdefault(episode, episode.t)
        episode.add_env_step(
            seen.observation,
            action,
            float(out.reward[index]),
            seen.info,
            terminated=bool(out.terminated[index]),
            truncated=bool(out.truncated[index]),
        )
        self._call_on("on_episode_step", index, episode)
        if episode.is_done:
            del self._running[index]
            self._call_on("on_episode_end", index, episode, prev_episode_chunks=[])

    def forget(self) -> None:
        self._running.clear()

    def end_sample(self) -> None:
        sampled, self._sampled = self._sampled, {}
        if "on_sample_end" in self._hooks:
            self._call("on_sample_end", samples=[episode[t:] for episode, t in sampled.items()])

    def _call_on(self, name: str, index: int, episode: SingleAgentEpisode, **more: Any) -> None:
        if name in self._hooks:
            env, module = self._env.unwrapped, self._runner.module
            self._call(name, episode=episode, env=env, env_index=index, rl_module=module, **more)

    def _call(self, name: str, **arguments: Any) -> None:
        for hook in self._hooks.get(name, ()):
            hook(env_runner=self._runner, metrics_logger=self._runner.metrics, **arguments)
