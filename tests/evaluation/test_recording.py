import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import (
    Experiment,
    TradingEnv,
    UserError,
    backtest,
    record_backtest,
    record_episodes,
)
from tests.masking.envs import StrictEnv
from tests.masking.rich import RichEnv


def last_legal(observation):
    return np.flatnonzero(observation["action_mask"])[-1]


def test_the_recorded_steps_are_the_envs_own_log(tmp_path):
    env = StrictEnv()
    record_episodes(env, last_legal, tmp_path / "steps.parquet", steps=40)
    rows = pd.read_parquet(tmp_path / "steps.parquet")
    masks = [seen["action_mask"].tolist() for seen in rows["obs"]]
    assert list(zip(masks, rows["actions"], strict=True)) == env.log and len(rows) == 40
    ends = rows["terminateds"] | rows["truncateds"]
    assert ends.tolist() == (rows["eps_id"] != rows["eps_id"].shift(-1)).tolist()
    with pytest.raises(UserError, match="already exists"):
        record_episodes(env, last_legal, tmp_path / "steps.parquet", steps=40)


@pytest.mark.parametrize(
    ("env", "action", "cause"),
    [
        (StrictEnv(), 0, "At step 0 of episode 0: The action 0 is illegal"),
        (StrictEnv(), None, "None is not an action"),
        (RichEnv({"case": "tuple"}), 0, "Make the Tuple a Dict"),
    ],
)
def test_what_could_not_be_cloned_is_not_recorded(env, action, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        record_episodes(env, lambda _: action, tmp_path / "steps.parquet", steps=5)
    assert not env.log and not list(tmp_path.iterdir())


def test_a_backtest_is_recorded_as_the_trading_env_would_show_it(tmp_path):
    rng = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=400, tz="UTC")
    close = 100 * np.exp(rng.normal(0, 0.01, 400).cumsum())
    pd.DataFrame({"timestamp": days, "close": close}).to_csv(tmp_path / "bars.csv", index=False)
    values = {"data": {"source": str(tmp_path / "bars.csv")}, "rules": {"min_hold_bars": 3}}
    experiment = Experiment.parse(values)
    env = TradingEnv(experiment, split="all", episode_length=0)
    first = env.market.spans["first"][0]
    targets = {"timestamp": days[first:], "target": rng.choice([0, 1], 400 - first)}
    pd.DataFrame(targets).to_csv(tmp_path / "targets.csv", index=False)
    steps = backtest(experiment, targets=tmp_path / "targets.csv").steps
    record_backtest(experiment, steps, tmp_path / "steps.parquet")

    rows = pd.read_parquet(tmp_path / "steps.parquet")
    assert len(rows) == 399 - first and rows["actions"].nunique() == 2
    observation, _ = env.reset(seed=0)
    for row in rows.itertuples():
        np.testing.assert_equal(row.obs, observation)
        observation, reward, _, truncated, _ = env.step(row.actions)
        assert (row.rewards, row.truncateds) == (pytest.approx(reward, abs=1e-12), truncated)

    with pytest.raises(UserError, match="not those of this experiment"):
        record_backtest(experiment, steps.assign(close=1.0), tmp_path / "other.parquet")
