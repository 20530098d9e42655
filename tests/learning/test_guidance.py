"""The whole way from a costly market to a policy that keeps to its band, without Ray."""

import numpy as np
import pytest
import torch
from pytest import approx

from rllib_masked_trading import Experiment
from rllib_masked_trading.workflows.tasks.market import MarketTask
from tests.learning.helpers import make_trainer, market_collector, run

SOURCE = "synthetic:panel?symbols=1&market=0&bars=40000&edge=0.2&persistence=0.99"
GAIN, FEE, BAND = 6e-4, 72e-4, 0.66


def task_of(name="ppo", **sections):
    data = {"source": SOURCE, "features": ["returns"], "columns": ["signal"], "window": 1}
    account = {"fee_bps": 1e4 * FEE, "slippage_bps": 0}
    given = {"data": data, "account": account, "algorithm": {"name": name}} | sections
    return MarketTask.load(Experiment(**given))


def trained(task, steps):
    market, algorithm = task.guided_market, task.experiment.algorithm.fitted(steps)
    settings = algorithm.model_dump() | {"minibatch_size": 256}
    trainer = make_trainer(market.observation_size, 5, {"total_steps": steps}, **settings)
    collector = market_collector(market, trainer.network, 64, algorithm.rollout_length)
    run(trainer, collector, steps)
    return trainer.network


def gain(levels, signal):
    return (GAIN * signal * levels).sum() - FEE * np.abs(np.diff(levels, axis=0, prepend=0)).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn"])
def test_each_algorithm_learns_the_band_of_a_slow_signal(name):
    task = task_of(name)
    network, market = trained(task, 100_000), task.guided_market
    rollout, _ = market_collector(market, network, 100, 256).collect(None)
    spec = task.dataset.spec
    signal = rollout.observation[:-1, :, 1].numpy() * spec.scale[1] + spec.mean[1]
    best = np.zeros_like(signal)
    for t, now in enumerate(signal):
        best[t] = np.where(np.abs(now) > BAND, np.sign(now), best[t - 1] * (t > 0))
    assert gain(market.levels["value"][rollout.action], signal) > 0.9 * gain(best, signal)

    # The position's gain and age, which no rule reads here, change nothing.
    seen = rollout.observation[100]
    other = torch.cat([seen[:, :-2], torch.rand(100, 2)], 1)
    assert torch.equal(network(seen).output, network(other).output)


def test_a_regret_holds_the_exact_cost_and_no_price_noise():
    market = task_of().guided_market
    network = make_trainer(market.observation_size, 5).network
    rollout, raw = market_collector(market, network, 50, 40).collect(1)
    regret = -rollout.guide[:-1].numpy() / market.guide_scale
    assert regret.min(2) == approx(0)
    # From flat, buying and selling alike pay the fee, and what one expects to gain the other loses.
    assert np.median(regret[0, :, [0, 4]].mean(0) - regret[0, :, 2]) == approx(FEE, rel=0.1)
    taken = rollout.guide[:-1].gather(2, rollout.action[..., None])[..., 0]
    assert torch.equal(rollout.reward, taken.clamp(min=-4)) and raw.max() > 0


@pytest.mark.parametrize("reward", [{"guide": False}, {"drawdown_penalty": 0.1}, {"clamp": True}])
def test_a_reward_that_the_user_reshapes_has_no_guide(reward):
    task = task_of(reward=reward)
    assert not task.guided_market.guided and task.experiment.algorithm.lr == 1e-3


def test_the_guide_reads_nothing_after_the_training_period():
    task = task_of()
    bars, end = task.dataset.bars, task.dataset.periods["train"][0, 1]
    before = task.guided_market
    for prices in (bars.open, bars.close):
        prices.setflags(write=True)
        prices[end + 1 :] *= np.random.default_rng(0).lognormal(0, 0.1, len(prices) - end - 1)
    after = MarketTask(task.experiment, task.dataset).guided_market
    assert np.array_equal(before.values, after.values)
    assert np.array_equal(before.outlook[: end + 1], after.outlook[: end + 1])
