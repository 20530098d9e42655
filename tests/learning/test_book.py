"""Sampling and learning in a book, with no Ray."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from rllib_masked_trading import Experiment
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.synthetic import expected_gain, optimal_book
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.learning.on_policy.trainer import OnPolicyTrainer
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.learning.rollout.episode_returns import EpisodeTally
from rllib_masked_trading.learning.trainer import Plan
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.networks.fused import passes
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.plugin.rllib.sources import market_source, window_of
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import NetworkSpec, trading_manifest
from tests.learning.helpers import run, seed
from tests.market.panels import FREE, random_panel

LEVELS = [-0.5, 0, 0.5]
SOURCE = "synthetic:panel?symbols=6&bars=2000&edge=0.5"


def assemble(data, books=4, steps=1000, **algorithm):
    experiment = Experiment(
        data={"window": 2} | data,
        account={"positions": LEVELS} | FREE,
        book={"max_names": 2},
        algorithm={"hidden": [16, 16], "rollout_length": 32, "episode_length": 20} | algorithm,
    )
    settings, dataset = experiment.algorithm, prepare(experiment.data)
    market = Market.build(experiment, dataset, "train", 20, settings.label_horizon)
    architecture = settings.architecture(window_of(market))
    network = Network(Box(-10, 10, (market.observation_size,)), len(LEVELS), architecture)
    source = market_source(market, books, seed(), torch.device("cpu"))
    spec = NetworkSpec.of(settings.name, market.observation_size, len(LEVELS), architecture)
    return SimpleNamespace(
        trainer=OnPolicyTrainer(network, Plan(settings, total_steps=steps)),
        collector=Collector(
            source, network, books, settings.rollout_length, seed(), market.reward_scale
        ),
        backtest=lambda: run_policy(
            Policy(trading_manifest(spec, experiment, dataset), network.tensors()), dataset, "test"
        ),
    )


def test_the_stored_mask_and_log_probability_are_those_of_what_was_drawn():
    parts = assemble({"source": SOURCE}, books=64)
    network = parts.trainer.network
    network.weights.data.normal_(0, 0.25, generator=torch.Generator().manual_seed(0))
    rollout, _ = parts.collector.collect(0.0)
    mask, action = rollout.mask[:-1], rollout.action
    assert (rollout.steps, rollout.agent_steps()) == (32 * 64, 32 * 64 * 6)
    assert mask.gather(2, action[..., None]).all()
    assert (action.view(32, 64, 6) != 1).sum(2).max() == 2
    logits = network(rollout.observation[:-1].flatten(0, 1)).output.view(mask.shape)
    expected = logits.masked_fill(~mask, -torch.inf).softmax(2)
    torch.testing.assert_close(rollout.log_p.exp(), expected)
    # Each action is drawn as often as those chances say, to four standard errors.
    drawn = torch.nn.functional.one_hot(action, 3).sum((0, 1))
    error = (expected * (1 - expected)).sum((0, 1)).sqrt()
    assert ((drawn - expected.sum((0, 1))).abs() < 4 * error).all()
    # No ticker comes first more often than another.
    free = mask.all(2).view(-1, 6).float().mean(0)
    assert free.min() > 0.7 * free.max()


def test_a_rollout_in_one_compiled_call_equals_one_made_step_by_step(monkeypatch):
    data = {"source": random_panel(np.random.default_rng(1), 7, 300), "jumps": "real"}

    def rollouts():
        parts = assemble(data, books=15)  # two threads' halves of the rows would split a book
        parts.trainer.network.weights.data.normal_(
            0, 0.25, generator=torch.Generator().manual_seed(0)
        )
        return [vars(parts.collector.collect(epsilon)[0].numpy()) for epsilon in (0.0, None)]

    with monkeypatch.context() as patch:
        patch.setattr(Collector, "_play", None)
        patch.setattr(torch, "get_num_threads", lambda: 2)
        patch.setattr(passes, "MIN_WORK", 1)
        got = rollouts()
    monkeypatch.setattr(Books, "compiled_step", lambda self: None)
    np.testing.assert_equal(got, rollouts())


def test_the_names_rewards_sum_to_the_books_log_return():
    parts = assemble(
        {"source": random_panel(np.random.default_rng(0), 5, 300), "jumps": "real"}, books=1
    )
    collector, tally = parts.collector, EpisodeTally(1)
    rollout, raw = collector.collect(0.0)
    (episode,) = tally(rollout, raw)
    assert episode["length"] == 20
    equity = collector.source.state.equity[0, 1]
    assert raw[20:].sum().item() == pytest.approx(np.log(equity / 100_000), abs=1e-6)
    assert episode["return"] == pytest.approx(raw[:20].sum().item(), abs=1e-6)


def test_a_restored_collector_goes_on_exactly():
    data = {"source": random_panel(np.random.default_rng(1), 6, 300), "jumps": "real"}
    first, second = (assemble(data).collector for _ in range(2))
    first.collect(0.0)
    second.set_state(first.get_state())
    (one, _), (other, _) = first.collect(0.0), second.collect(0.0)
    for name in ("observation", "mask", "action", "reward"):
        assert torch.equal(getattr(one, name), getattr(other, name))


@pytest.mark.parametrize(("name", "length"), [("ppo", 32), ("a2c", 4)])
@pytest.mark.slow
def test_it_learns_to_give_its_places_to_the_strongest_signals(name, length):
    data = {"source": SOURCE, "features": [], "columns": ["signal"]}
    parts = assemble(
        data, steps=12_000, name=name, lr=5e-3, minibatch_size=256, rollout_length=length
    )
    run(parts.trainer, parts.collector, 12_000)
    result = parts.backtest()
    signals = result.scenario.bars.columns["signal"][result.log.row].reshape(6, -1)
    chosen = np.array(LEVELS)[result.log.action].reshape(6, -1)
    best = optimal_book(signals, LEVELS, 2, SOURCE)
    gains = [expected_gain(signals.ravel(), levels.ravel(), 0, SOURCE) for levels in (chosen, best)]
    assert 0.9 < gains[0] / gains[1] <= 1


@pytest.mark.parametrize("network", ["gru", "lstm", "conv", "attention", "examples.network:Plain"])
@pytest.mark.slow
def test_every_network_trains_a_ragged_book_and_backtests_it(network):
    data = {"source": random_panel(np.random.default_rng(2), 5, 120), "jumps": "real"}
    algorithm = {"epochs": 1, "minibatch_size": 10**6, "forecaster": {"enabled": True}}
    parts = assemble(data, network=network, **algorithm)
    history = run(parts.trainer, parts.collector, 256)
    assert all(abs(metrics["kl"]) < 1e-6 for metrics in history)  # the ratio starts at 1
    assert parts.backtest().log.book.closes["names"].max() <= 2
