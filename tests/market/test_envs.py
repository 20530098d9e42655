import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

from rllib_masked_trading import Experiment, TradingEnv, TradingVectorEnv, check_masked_env
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.errors import IllegalActionError
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim.cpu import Books
from tests.market.helpers import FLAT, FREE, LONG, Game, frame, random_frame

SMALL = {"data": {"source": "synthetic:planted?bars=400&symbols=3"}}


def test_gymnasiums_checker_and_ours_pass():
    check_env(gym.make("MaskedTrading-v0", **SMALL).unwrapped, skip_render_check=True)
    check_masked_env(TradingEnv(SMALL | {"rules": {"min_hold_bars": 3}}, episode_length=20))


def test_the_vector_env_is_registered_and_an_experiment_configures_it():
    assert isinstance(gym.make_vec("MaskedTrading-v0", 3, **SMALL).unwrapped, TradingVectorEnv)
    env = TradingVectorEnv(Experiment.load(SMALL), 4)
    assert env.reset(seed=0)[0] in env.observation_space


def test_every_mask_handed_out_is_a_copy():
    env = TradingEnv(SMALL)
    observation, info = env.reset(seed=0)
    for mask in (observation["action_mask"], info["action_mask"], env.action_masks()):
        assert mask.all()
        mask[:] = 0
    assert env.action_masks().all()


@pytest.mark.parametrize("action", [-1, 5, 1.5, "long", [1, 2]])
def test_an_action_outside_the_space_is_refused(action):
    env = TradingEnv(SMALL)
    env.reset(seed=0)
    with pytest.raises(IllegalActionError, match="from 0 to 4"):
        env.step(action)


def test_a_single_env_and_its_copy_step_as_the_vector_env_does():
    settings = {"data": {"source": "synthetic:planted?bars=2000"}, "scale_rewards": True}
    single, vector = TradingEnv(**settings), TradingVectorEnv(**settings)
    single.reset(seed=0), vector.reset(seed=0)
    copied = copy.deepcopy(single)
    for action in (4, np.int32(1), np.array([0]), np.int64(2)):
        _, reward, _, _, info = vector.step(np.reshape(action, -1))
        for env in (single, copied):
            _, own_reward, _, _, own_info = env.step(action)
            assert own_reward == reward[0]
            assert all(np.array_equal(value, info[key][0]) for key, value in own_info.items())


def test_stepping_needs_a_reset():
    env = TradingEnv(SMALL, episode_length=1)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(FLAT)
    env.reset()
    env.step(FLAT)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(FLAT)


def test_the_autoreset_modes_play_the_same_episodes():
    def second_episode(mode):
        env = TradingVectorEnv(SMALL, 2, autoreset_mode=mode, episode_length=1)
        env.reset(seed=3)
        observation, _, _, truncated, info = env.step([4, 4])
        assert truncated.all()
        final = observation["observations"][0]
        if mode is AutoresetMode.SAME_STEP:
            final = info["final_obs"][0]["observations"]
        elif mode is AutoresetMode.NEXT_STEP:
            observation, reward, _, truncated, _ = env.step([0, 99])  # ignored
            assert not reward.any() and not truncated.any()
        else:
            observation, _ = env.reset(options={"reset_mask": truncated})
        return [final.tolist(), observation["observations"].tolist(), env.step([0, 0])[1].tolist()]

    first, *others = map(second_episode, AutoresetMode)
    assert others == [first, first]


def test_later_bars_change_no_earlier_observation_or_mask():
    bars = random_frame(np.random.default_rng(0), 100, flags=True)
    changed = bars.copy()
    changed.loc[81:] = random_frame(np.random.default_rng(1), 100, 5, flags=True).loc[81:]
    changed["timestamp"] = bars["timestamp"].where(bars.index < 81, bars["timestamp"].max())
    changed.loc[81:, "timestamp"] += np.arange(19) * np.timedelta64(1, "h")
    rules = {"max_volume_share": 0.5, "t_plus_one": True, "stop_loss": 0.02, "lot_size": 10}
    data = {"features": ["returns", "volatility", "range", "volume"], "window": 3}
    data["split"] = {"validation": bars["timestamp"][60].isoformat(), "test": 0}
    data["jumps"] = "real"

    def seen(source):
        env = TradingEnv(
            {"data": data | {"source": source}, "rules": rules}, split="all", episode_length=0
        )
        observation, rng, log = env.reset(seed=0)[0], np.random.default_rng(2), []
        for _ in range(22, 84):
            log.append([part.tolist() for part in observation.values()])
            observation = env.step(rng.choice(np.flatnonzero(env.action_masks())))[0]
        return log

    assert seen(bars)[:59] == seen(changed)[:59]  # the decisions at bars 22 to 80
    assert seen(bars)[59] != seen(changed)[59]


def test_the_observation_is_the_window_of_features_then_the_account():
    bars = random_frame(np.random.default_rng(0), 30)
    game = Game(bars, features=["returns", "range"], window=3).play(3)
    observation = game.observation["observations"]
    assert observation[:6].tolist() == game.env.market.features[2:5].ravel().tolist()
    assert observation[6] == 0.5


def test_the_policy_can_observe_how_near_each_limit_is():
    rules = {"cooldown_bars": 4, "max_drawdown": 0.2, "daily_loss_limit": 0.1, "t_plus_one": True}
    rules |= {"max_trades_per_day": 5, "min_hold_bars": 8, "max_hold_bars": 10, "stop_loss": 0.1}
    rules |= {"take_profit": 0.2, "max_real_leverage": 2, "observe_limits": True}
    bars = frame([100, 100, 96, 105, 85, 85, 85], "2024-01-01 19:00", "1h")
    game = Game(bars, FREE | {"maintenance_margin": 0.3}, rules)

    def limits(*actions):
        return game.play(*actions).observation["observations"][3:].tolist()

    assert limits() == [0] * 11
    losing = [0, 0.04 / 0.2, 0.04 / 0.1, 1 / 5, 1, 6 / 8, 2 / 10, 4 / 10, 0, 1 / 2, 0.3]
    assert limits(LONG, LONG) == pytest.approx(losing)
    assert limits(LONG)[7:9] == pytest.approx([0, 5 / 20])
    assert limits(LONG)[2:8] == pytest.approx(
        [0, 0, 0, 4 / 8, 4 / 10, 1]
    )  # midnight; a stop is due
    assert limits(LONG) == pytest.approx([1, 20 / 105 / 0.2, 0, 1 / 5] + [0] * 7)
    assert limits(FLAT)[0] == 3 / 4
    assert len(Game(bars).observation["observations"]) == 3


def test_episodes_and_labels_stay_inside_the_training_period_and_reach_all_of_it():
    experiment = Experiment.load(SMALL)
    dataset = prepare(experiment.data)
    market = Market.build(experiment, dataset, "train", episode_length=7, horizon=5)
    simulator, out = Books(market, 500, np.random.SeedSequence(0)), market.new_step(500)
    simulator.reset(out)
    periods, close, visited = dataset.periods["train"], dataset.bars.close, set()
    for _ in range(60):
        rows = simulator.state.rows[:, 0].copy()
        end = periods[np.searchsorted(periods[:, 0], rows, "right") - 1, 1]
        label = np.log(close[rows + 5] / close[rows]) / dataset.volatility / 5**0.5
        np.testing.assert_allclose(out.label, np.where(rows + 5 <= end, label, np.nan), 1e-6)
        simulator.advance(np.full(500, FLAT), out.mask, out)
        visited |= set(rows)
    assert visited == {row for first, last in periods for row in range(first, last)}
