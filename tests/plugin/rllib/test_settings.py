"""Each setting of an array config is honoured, refused or warned of."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray._common.deprecation import DEPRECATED_VALUE
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_masked_trading import (
    Experiment,
    MaskedA2CConfig,
    MaskedDQNConfig,
    MaskedPPOConfig,
    UserError,
)
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.networks.fused.products import VECTORS
from rllib_masked_trading.plugin.rllib.unused_settings import (
    BOOKKEEPING,
    HONOURED,
    changed_in_vain,
    idle_settings,
)
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.train.algorithm import Training
from tests.learning.logged_env import LoggedEnv
from tests.plugin.arrays import built, recorded, small

pytestmark = pytest.mark.usefixtures("ray_cluster")

# Each was looked up in Ray's source. A setting that Ray adds belongs here or in HONOURED.
IDLE = """
_disable_action_flattening _disable_initialize_loss_from_dummy_batch _disable_preprocessor_api
_dont_auto_sync_env_runner_states _env_to_module_connector _fake_gpus _is_atari _is_online
_learner_connector _module_to_env_connector _tf_policy_handles_more_than_one_loss
_torch_grad_scaler_class _torch_lr_scheduler_classes action_mask_key actions_in_input_normalized
add_default_connectors_to_env_to_module_pipeline add_default_connectors_to_learner_pipeline
add_default_connectors_to_module_to_env_pipeline algorithm_config_overrides_per_module batch_mode
broadcast_env_runner_states broadcast_offline_eval_runner_states callbacks_on_evaluate_offline_end
callbacks_on_evaluate_offline_start callbacks_on_offline_eval_runners_recreated
checkpoint_trainable_policies_only clip_actions compress_observations count_steps_by
create_env_on_local_worker create_local_env_runner custom_resources_per_offline_eval_runner
dataset_num_iters_per_eval_runner dataset_num_iters_per_learner delay_between_env_runner_restarts_s
disable_env_checking eager_max_retraces eager_tracing enable_env_runner_and_connector_v2
enable_rl_module_and_learner enable_tf1_exec_eagerly env_runner_restore_timeout_s
env_runner_state_server_max_concurrency episode_lookback_horizon episodes_to_numpy
evaluation_force_reset_envs_before_iteration exploration_config export_native_model_files
extra_python_environs_for_driver extra_python_environs_for_worker fake_sampler framework_str
grad_clip_by gym_env_vectorize_mode ignore_final_observation ignore_offline_eval_runner_failures
input_ input_compress_columns input_config input_filesystem input_filesystem_kwargs
input_read_batch_size input_read_episodes input_read_method input_read_method_kwargs
input_read_sample_batches input_read_schema input_spaces_jsonable iter_batches_kwargs
keep_per_episode_custom_metrics learner_config_dict local_gpu_idx local_tf_session_args
log_gradients map_batches_kwargs materialize_data materialize_mapped_data
max_num_offline_eval_runner_restarts max_requests_in_flight_per_aggregator_actor
max_requests_in_flight_per_env_runner max_requests_in_flight_per_learner
max_requests_in_flight_per_offline_eval_runner merge_env_runner_states
metrics_episode_collection_timeout_s min_train_timesteps_per_iteration model never_skip_update
normalize_actions num_aggregator_actors_per_learner num_consecutive_env_runner_failures_tolerance
num_cpus_per_offline_eval_runner num_gpus num_gpus_per_offline_eval_runner num_offline_eval_runners
observation_filter observation_fn off_policy_estimation_methods offline_data_class
offline_eval_batch_size_per_runner offline_eval_rl_module_inference_only offline_eval_runner_class
offline_eval_runner_health_probe_timeout_s offline_eval_runner_restore_timeout_s
offline_evaluation_duration offline_evaluation_interval offline_evaluation_parallel_to_training
offline_evaluation_timeout_s offline_evaluation_type offline_loss_for_module_fn offline_sampling
ope_split_batch_by_episode optimizer output output_compress_columns output_config output_filesystem
output_filesystem_kwargs output_max_file_size output_max_rows_per_file output_write_episodes
output_write_method output_write_method_kwargs output_write_remaining_data policies
policies_to_train policy_map_capacity policy_mapping_fn policy_states_are_swappable
postprocess_inputs prelearner_buffer_class prelearner_buffer_kwargs prelearner_class
prelearner_module_synch_period prelearner_use_recorded_module_states preprocessor_pref
remote_env_batch_wait_ms remote_worker_envs render_env replay_sequence_length
restart_failed_offline_eval_runners restart_failed_sub_environments sample_collector
sampler_perf_stats_ema_coef shuffle_batch_per_epoch shuffle_buffer_size
sync_filters_on_rollout_workers_timeout_s tf_session_args torch_compile_learner
torch_compile_learner_dynamo_backend torch_compile_learner_dynamo_mode
torch_compile_learner_what_to_compile torch_compile_worker torch_compile_worker_dynamo_backend
torch_compile_worker_dynamo_mode torch_ddp_kwargs torch_skip_nan_gradients
update_worker_filter_stats use_env_runner_state_server use_worker_filter_stats
validate_offline_eval_runners_after_construction
""".split()  # noqa: SIM905


def idle_warnings(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    texts = [str(warning.message).partition(" has no effect") for warning in caught]
    return sorted(name for name, found, _ in texts if found)


def train(config):
    with built(config) as algorithm:
        return [algorithm.train(), algorithm.train()]


def test_every_setting_of_rllib_is_known_and_each_idle_one_is_named():
    settings = vars(AlgorithmConfig())
    removed = {name for name, value in settings.items() if value == DEPRECATED_VALUE}
    assert settings.keys() - HONOURED - BOOKKEEPING - removed == set(IDLE)
    assert HONOURED - settings.keys() == {"callbacks_on_workers_recreated"}
    for name in IDLE:
        config = MaskedPPOConfig()
        setattr(config, name, "changed")
        assert changed_in_vain(config, MaskedPPOConfig()) == [name]


class Offline(RLlibCallback):
    def on_learn_on_batch(self, **_): ...

    def on_train_result(self, **_): ...


def test_each_idle_setting_is_warned_of_once_and_changes_nothing():
    config = (
        small(MaskedPPOConfig)
        .environment(clip_actions=True, action_space=gym.spaces.Discrete(9))
        .env_runners(batch_mode="complete_episodes", create_local_env_runner=False)
        .reporting(min_train_timesteps_per_iteration=10)  # RLlib would wait for them for ever
        .learners(num_aggregator_actors_per_learner=1)
        .training(double_q=False, tau=0.5, episode_length=9)
        .callbacks(Offline, on_evaluate_offline_end=print)
        .evaluation(evaluation_interval=1, evaluation_config={"compress_observations": True})
        .update_from_dict({"vf_clip_param": 1})
    )
    results = []
    assert idle_warnings(lambda: results.extend(train(config))) == [
        *("action_space", "batch_mode", "callbacks_on_evaluate_offline_end", "clip_actions"),
        *("create_local_env_runner", "double (double_q)", "episode_length"),
        *("evaluation_config's compress_observations", "min_train_timesteps_per_iteration"),
        *("num_aggregator_actors_per_learner", "tau", "the callback on_learn_on_batch"),
        "vf_clip_param",
    ]
    assert results[1]["learners"] == train(small(MaskedPPOConfig))[1]["learners"]


@pytest.mark.parametrize("kind", [MaskedPPOConfig, MaskedA2CConfig, MaskedDQNConfig])
def test_a_config_that_went_through_tune_or_a_checkpoint_has_nothing_idle(kind):
    config = small(kind)
    config.validate()
    for copy in (kind().update_from_dict(config.to_dict()), kind.from_state(config.get_state())):
        assert idle_settings(copy, kind()) == []


def test_a_train_batch_size_makes_a_rollout_length_idle():
    config = MaskedPPOConfig().training(train_batch_size=640)
    assert idle_settings(config, MaskedPPOConfig()) == []
    assert idle_settings(config.training(rollout_length=7), MaskedPPOConfig()) == [
        "rollout_length (rollout_fragment_length)"
    ]


def test_the_config_of_an_experiment_adds_no_warning():
    experiment = Experiment.load("planted", {"algorithm.tau": 0.5, "algorithm.episode_length": 9})
    dataset = prepare(experiment.data)
    assert idle_warnings(lambda: Training(MarketTask(experiment, dataset)).close()) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.env_runners(env_runner_cls=SingleAgentEnvRunner), "env_runner_cls must"),
        (lambda c: c.learners(learner_class=TorchLearner), "learner_class must"),
        (lambda c: c.environment(clip_rewards=-0.5), "clip_rewards takes"),
        (lambda c: c.environment(clip_rewards=(2, 1)), "clip_rewards takes"),
        (lambda c: c.reporting(metrics_num_episodes_for_smoothing=0), "smoothing must be 1"),
    ],
)
def test_a_value_that_cannot_work_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        change(small(MaskedPPOConfig)).build_algo()


@pytest.mark.parametrize(
    ("clip", "expected"),
    [
        (False, lambda reward: reward),
        (True, lambda reward: 1),
        (5.5, lambda reward: min(reward, 5.5)),
        ((6, 20), lambda reward: min(max(reward, 6), 20)),
    ],
)
def test_the_learner_gets_clipped_rewards_and_the_metrics_do_not(clip, expected):
    config = small(MaskedA2CConfig, LoggedEnv).environment(clip_rewards=clip)
    with built(config.training(reward_scale=0.5, iteration_steps=1)) as algorithm:
        rounds = recorded(algorithm)
        result = algorithm.train()
        envs = algorithm.env_runner.collector.source.env.envs
    logged = [[expected(row[3] / 2) for row in env.unwrapped.log] for env in envs]
    assert rounds[0][0][0].reward.T.tolist() == logged
    assert result["env_runners"]["episode_return_max"] > 280  # 10 + 20 + ... + 70


@pytest.mark.parametrize("window", [1, 5, 100])
def test_metrics_are_over_the_last_episodes_also_after_a_restore(window):
    returns = []
    config = small(MaskedA2CConfig, LoggedEnv).reporting(metrics_num_episodes_for_smoothing=window)
    config.callbacks(on_episode_end=lambda episode, **_: returns.append(episode.get_return()))
    with built(config) as first, built(config) as second:
        first.train()
        second.set_state(first.get_state())
        before, metrics = len(returns), second.train()["env_runners"]
    assert metrics["num_episodes"] == len(returns) - before < 100 < len(returns)
    assert metrics["episode_return_mean"] == pytest.approx(np.mean(returns[-window:]))
    assert metrics["episode_return_min"] == min(returns[-window:])


def test_without_exploration_training_takes_the_greedy_action():
    config = small(MaskedPPOConfig).env_runners(explore=False)
    with built(config) as algorithm:
        rounds = recorded(algorithm)
        algorithm.train()
    rollout = rounds[0][0][0]
    assert np.array_equal(rollout.action, rollout.log_p.argmax(-1))


def test_dqns_unset_schedules_fit_the_run_and_set_ones_stay():
    config = MaskedDQNConfig().environment(LoggedEnv).env_runners(num_envs_per_env_runner=8)
    config.training(total_steps=800, iteration_steps=256, batch_size=32, hidden=[8])
    config = MaskedDQNConfig().update_from_dict(config.to_dict())
    assert train(config)[1]["learners"]["default_policy"]["epsilon"] == pytest.approx(0.1)
    settings = config.training(epsilon_steps=100_000).algorithm_settings()
    assert (settings.warmup_steps, settings.epsilon_steps) == (80, 100_000)


@pytest.mark.parametrize("kind", [MaskedPPOConfig, MaskedDQNConfig])
def test_bfloat16_is_used_where_it_is_faster_can_be_turned_off_and_resumes_exactly(kind):
    config, weights = small(kind), []
    with built(config.copy().training(bfloat16=False)) as plain, built(config.copy()) as rounded:
        plain.train(), rounded.train()
        assert torch.equal(plain.network.weights, rounded.network.weights) != VECTORS.pairs
    config.environment(
        "MaskedTrading-v0", env_config={"data": {"source": "synthetic:planted?bars=2000"}}
    )
    with built(config.copy()) as first, built(config.copy()) as second:
        first.train()
        second.resume_training(first.training_state())
        for algorithm in (first, second):
            algorithm.train()
            weights.append(algorithm.network.weights)
    assert torch.equal(*weights)


@pytest.mark.parametrize("interval", [None, 9])  # with None, the training runner evaluates
def test_an_evaluation_scores_in_float32_and_leaves_training_as_it_was(interval):
    config = small(MaskedPPOConfig).training(hidden=[64, 64])
    config.evaluation(evaluation_interval=interval)
    with (
        built(config.copy().training(bfloat16=False)) as plain,
        built(config.copy()) as rounded,
        built(config.copy()) as undisturbed,
    ):
        runners = [
            each.eval_env_runner if interval else each.env_runner for each in (plain, rounded)
        ]
        np.testing.assert_array_equal(*(runner.sample()[0].log_p for runner in runners))
        rounded.train(), undisturbed.train()
        assert torch.equal(rounded.network.weights, undisturbed.network.weights)
