"""The runner and its connectors, in this process."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from ray.rllib.connectors.env_to_module import (
    EnvToModulePipeline,
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.tune.registry import register_env

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.wrapper import MaskedEnv
from rllib_masked_trading.plugin.stock.config import add_masking
from tests.masking.envs import BAD_MASKS, NESTED, StrictEnv, with_mask
from tests.plugin.stock.configs import Trainer, dqn, make_runner, ppo, stock_ppo, vector_env

gym.register("Strict-v0", StrictEnv)


def vectorized(config):
    return config.env_runners(gym_env_vectorize_mode="vector_entry_point")


def stored(episodes):
    """The (mask, action) of each stored step."""
    return [
        (mask.tolist(), action.tolist())
        for episode in episodes
        for mask, action in zip(
            episode.get_observations()["action_mask"][:-1], episode.get_actions(), strict=True
        )
    ]


def logged(runner):
    return [step for env in runner.env.unwrapped.envs for step in env.unwrapped.log]


@pytest.mark.parametrize(
    "how", [{}, {"explore": False}, {"random_actions": True}], ids=["explore", "greedy", "random"]
)
@pytest.mark.parametrize(
    "make",
    [
        ppo,
        dqn,
        lambda: ppo(actions=spaces.MultiDiscrete([3, 4])),
        lambda: vectorized(dqn(vector_env())),
    ],
    ids=["ppo", "dqn", "branches", "vector"],
)
def test_stored_steps_are_the_envs_own_log(make, how):
    runner = make_runner(make())
    episodes = [episode for _ in range(3) for episode in runner.sample(num_timesteps=25, **how)]
    assert len(stored(episodes)) >= 75
    assert sorted(stored(episodes)) == sorted(logged(runner))
    for episode in episodes:  # only the last mask of an episode is empty: no step joins two
        legal = episode.get_observations()["action_mask"].any(-1)
        assert legal.tolist() == [True] * len(episode) + [not episode.is_done]


def test_observations_from_a_vector_env_are_copied():
    episodes = make_runner(vectorized(ppo(vector_env()))).sample(num_timesteps=20)
    for episode in episodes:
        observations = episode.get_observations()["observations"]
        assert len(np.unique(observations, axis=0)) == len(observations)


def test_random_actions_are_uniform_over_legal_ones():
    runner = make_runner(dqn(legal=4))
    actions = [
        action for _, action in stored(runner.sample(num_timesteps=600, random_actions=True))
    ]
    assert np.bincount(actions) / len(actions) == pytest.approx([0, *[0.25] * 4], abs=0.06)


def test_no_two_envs_share_a_seed_and_a_seed_repeats():
    def first_observations(worker_index):
        runner = make_runner(ppo().env_runners(num_env_runners=2), worker_index)
        episodes = runner.sample(num_timesteps=2)
        return [tuple(episode.get_observations(0)["observations"]) for episode in episodes]

    assert len({*first_observations(1), *first_observations(2)}) == 4
    assert first_observations(2) == first_observations(2)


@pytest.mark.filterwarnings("error:.*The obs returned")
def test_checked_masks_keep_the_dtype_of_their_space():
    episodes = make_runner(ppo(dtype=np.float32)).sample(num_timesteps=4)
    assert episodes[0].get_observations()["action_mask"].dtype == np.float32


def test_a_gymnasium_id_can_be_wrapped_from_its_env_config():
    runner = make_runner(dqn("Taxi-v3", wrappers=[MaskedEnv]))
    assert all(mask[action] for mask, action in stored(runner.sample(num_timesteps=40)))


@pytest.mark.parametrize("at", [0, 2], ids=["reset", "step"])
@pytest.mark.parametrize("fault", BAD_MASKS)
@pytest.mark.parametrize("env", [StrictEnv, "strict", "Strict-v0"], ids=["class", "name", "id"])
def test_a_bad_mask_is_refused_by_name(env, fault, at):
    register_env("strict", StrictEnv)
    spoil, cause = BAD_MASKS[fault]
    with pytest.raises(MaskError, match=cause):
        make_runner(ppo(env, spoil=spoil, spoil_at=at)).sample(num_timesteps=10)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("at", [0, 2], ids=["reset", "step"])
def test_a_bad_mask_is_not_retried_as_a_crashed_env(at):
    config = ppo(spoil=with_mask([0] * 5), spoil_at=at)
    runner = make_runner(config.fault_tolerance(restart_failed_sub_environments=True))
    for _ in range(2):
        with pytest.raises(MaskError, match="empty on a live step"):
            runner.sample(num_timesteps=10)


def test_a_vector_envs_masks_are_checked():
    config = vectorized(ppo(vector_env(spoil=with_mask([0, 2, 0, 0, 0]))))
    with pytest.raises(MaskError, match="holds 2"):
        make_runner(config).sample(num_timesteps=10)


@pytest.mark.parametrize(
    ("mode", "name"), [(AutoresetMode.SAME_STEP, "same-step"), (AutoresetMode.DISABLED, "disabled")]
)
def test_other_autoreset_modes_are_refused(mode, name):
    with pytest.raises(MaskError, match=f"autoreset mode is {name}"):
        make_runner(vectorized(ppo(vector_env(mode))))


def test_a_same_step_env_that_does_not_say_so_is_refused():
    runner = make_runner(vectorized(ppo(vector_env())))
    runner.env.unwrapped.autoreset_mode = AutoresetMode.SAME_STEP
    with pytest.raises(MaskError, match="autoreset mode is same-step"):
        runner.sample(num_timesteps=40)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env": "CartPole-v1"}, "mask is missing"),
        ({"actions": spaces.Box(-1, 1, (5,))}, "continuous action space"),
        ({"actions": spaces.Discrete(6), "space": StrictEnv().observation_space}, "must be 6"),
    ],
)
def test_bad_spaces_are_refused_before_any_step(options, cause):
    with pytest.raises(MaskError, match=cause):
        make_runner(ppo(**options))


def with_connectors(config, *classes):
    return config.env_runners(
        env_to_module_connector=lambda env, spaces, device: [cls() for cls in classes]
    )


@pytest.mark.parametrize("masked_first", [True, False])
def test_a_filter_scales_the_observations_and_not_the_mask(masked_first):
    options = {"inner": spaces.Box(100, 101, (3,)), "dtype": np.float32}
    if masked_first:
        config = with_connectors(ppo(**options), MeanStdFilter)
    else:
        config = add_masking(with_connectors(stock_ppo(**options), MeanStdFilter))
    runner = make_runner(config)
    episodes = runner.sample(num_timesteps=100)
    assert sorted(stored(episodes)) == sorted(logged(runner))
    scaled = np.concatenate([e.get_observations()["observations"] for e in episodes])
    assert (scaled.mean(), scaled.std()) == pytest.approx((0, 1), abs=0.25)


@pytest.mark.parametrize("make", [ppo, dqn])
@pytest.mark.parametrize(
    ("classes", "width"),
    [((FlattenObservations,), 3), ((PrevActionsPrevRewards, FlattenObservations), 3 + 5 + 1)],
)
def test_flattening_leaves_the_mask_out_of_the_features(make, classes, width):
    trainer = Trainer(with_connectors(make(), *classes))
    assert next(trainer.module.encoder.parameters()).shape == (16, width)
    assert np.isfinite(trainer.train(rounds=1)["total_loss"])


def test_filter_statistics_are_restored(tmp_path):
    inner = spaces.Dict({"window": NESTED["window"]})
    runner = make_runner(with_connectors(ppo(inner=inner), FlattenObservations, MeanStdFilter))
    runner.sample(num_timesteps=30)

    def count(state):
        return state["InnerPipeline"]["MeanStdFilter"][None]["running_stats"][0]["num_pushes"]

    pipeline = runner._env_to_module
    seen = count(pipeline.get_state())
    assert seen > 30
    runner.save_to_path(tmp_path)
    restored = EnvToModulePipeline.from_checkpoint(tmp_path / "env_to_module_connector")
    assert restored.observation_space == pipeline.observation_space
    assert count(restored.get_state()) == seen


def test_frame_stacking_is_refused_with_what_to_use():
    with pytest.raises(MaskError, match="FrameStackObservation"):
        make_runner(with_connectors(ppo(), FrameStackingEnvToModule))
