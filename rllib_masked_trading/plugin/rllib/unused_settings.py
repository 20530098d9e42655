"""Which of RLlib's settings the array algorithms honour, and naming the others.

A setting that is not listed here is idle, so one that Ray adds is warned of from the start.
"""

from collections.abc import Iterable

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.rllib.callbacks import ALGORITHM_HOOKS, RUNNER_HOOKS, class_hooks
from rllib_masked_trading.plugin.rllib.config import ATTRIBUTES, ArrayConfig
from rllib_masked_trading.plugin.rllib.envs import TRADING_ENVS

HOOKS = (*ALGORITHM_HOOKS, *RUNNER_HOOKS)
HONOURED = {
    *("algo_class", "env", "env_config", "observation_space", "action_space", "clip_rewards"),
    *("gamma", "lr", "grad_clip", "train_batch_size", "num_epochs", "minibatch_size"),
    *("explore", "seed", "rollout_fragment_length", "sample_timeout_s"),
    *("env_runner_cls", "num_env_runners", "num_envs_per_env_runner", "num_learners"),
    *("num_cpus_per_env_runner", "num_gpus_per_env_runner", "custom_resources_per_env_runner"),
    *("num_cpus_per_learner", "num_gpus_per_learner", "custom_resources_per_learner"),
    *("num_cpus_for_main_process", "custom_resources_for_main_process", "placement_strategy"),
    *("evaluation_interval", "evaluation_duration", "evaluation_duration_unit"),
    *("evaluation_config", "evaluation_num_env_runners", "evaluation_parallel_to_training"),
    *("evaluation_sample_timeout_s", "evaluation_unhealthy_workers_timeout_s"),
    *("evaluation_error_after_n_consecutive_skips", "custom_evaluation_function"),
    "evaluation_auto_duration_min_env_steps_per_sample",
    "evaluation_auto_duration_max_env_steps_per_sample",
    *("metrics_num_episodes_for_smoothing", "stats_cls_lookup", "log_level", "log_sys_usage"),
    *("min_time_s_per_iteration", "min_sample_timesteps_per_iteration"),
    *("restart_failed_env_runners", "ignore_env_runner_failures", "max_num_env_runner_restarts"),
    *("env_runner_health_probe_timeout_s", "validate_env_runners_after_construction"),
    *("callbacks_class", *(f"callbacks_{hook}" for hook in HOOKS)),
    *ray_private.HONOURED_SETTINGS,
}
# RLlib writes these into a config by itself.
BOOKKEEPING = {"class", "in_evaluation", "simple_optimizer", *ray_private.BOOKKEEPING}


def changed_in_vain(config: ArrayConfig, defaults: ArrayConfig) -> list[str]:
    """RLlib's settings that differ from `defaults` and that nothing reads."""
    given, default = (vars(each) | each.get_state() for each in (config, defaults))
    read = HONOURED | BOOKKEEPING
    if config.learner_class is not defaults.learner_class:
        read = read | {"learner_config_dict"}
    names = vars(AlgorithmConfig())
    return [name for name in names if name not in read and given[name] != default[name]]


def idle_settings(config: ArrayConfig, defaults: ArrayConfig) -> list[str]:
    """The name of each thing that the user set, and that will change nothing."""
    names = changed_in_vain(config, defaults)
    in_evaluation = changed_in_vain(config.get_evaluation_config_object(), defaults)
    names += [
        f"evaluation_config's {name}"
        for name in in_evaluation
        if name not in (*names, "batch_mode")  # RLlib sets that one
    ]
    # `update_from_dict`, and so Tune, takes any key. Tune's own begin with two underscores.
    unknown = vars(config).keys() - vars(type(config)()).keys() - BOOKKEEPING
    names += sorted(name for name in unknown if not name.startswith("__"))

    settings = config.algorithm_settings()
    keys, default = settings.idle_keys(), AlgorithmSettings(name=settings.name)
    if config.env not in TRADING_ENVS and settings.episode_length != default.episode_length:
        keys.append("episode_length")
    if not settings.forecaster.enabled and settings.forecaster != default.forecaster:
        keys.append("forecaster")
    if config.rollout_length(config.num_envs_per_env_runner) != settings.rollout_length and (
        config.rollout_fragment_length not in ("auto", defaults.rollout_fragment_length)
    ):
        keys.append("rollout_length")  # the train batch size decides it
    return names + [key if ATTRIBUTES[key] == key else f"{key} ({ATTRIBUTES[key]})" for key in keys]


def idle_hooks(callbacks: Iterable[RLlibCallback]) -> list[str]:
    return [f"the callback {name}" for name in class_hooks(callbacks) if name not in HOOKS]
