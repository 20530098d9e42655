from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

from tests.learning.helpers import make_trainer, market_collector, market_of, run

ON = {"enabled": True, "lr": 0.005}


@pytest.mark.parametrize(
    ("name", "kind", "edge"),
    [
        *((name, "planted", 0.25) for name in ("ppo", "a2c", "dqn")),
        *((name, "random-walk", 0) for name in ("ppo", "dqn")),  # A2C's labels are PPO's
    ],
)
@pytest.mark.slowest
def test_it_recovers_a_planted_signal_and_finds_none_in_a_random_walk(name, kind, edge):
    schedule = {"minibatch_size": 512, "epochs": 1, "batch_size": 512, "replay_ratio": 1}
    trainer = make_trainer(5, 5, {"total_steps": 150_000}, name=name, forecaster=ON, **schedule)
    run(trainer, market_collector(market_of(kind), trainer.network, 128, 4), 150_000)
    unseen = market_collector(market_of(kind, "test"), trainer.network, 128, 16).collect(0)[0]
    observations = unseen.observation.flatten(0, 1)
    forecast, signal = trainer.network.features(observations)[:, -1], observations[:, 1].round()
    assert (forecast - edge * signal).square().mean().sqrt() < 0.06


def test_its_gradient_is_that_of_the_mean_squared_error_over_known_labels():
    trainer = make_trainer(forecaster=ON, scrambled=True)
    network, x, labels = trainer.network, torch.randn(4, 3), torch.tensor([1, np.nan, -2, 30])
    leaf = network.forecaster.detach().clone().requires_grad_()
    (first, first_bias), (last, last_bias) = network.predictor.layers(leaf)
    forecast = ((x @ first + first_bias).relu() @ last + last_bias)[[0, 2, 3], 0]
    loss = torch.nn.functional.mse_loss(forecast, labels[[0, 2, 3]])
    loss.backward()
    with torch.no_grad():
        trainer.train_forecaster(x, labels)
    torch.testing.assert_close(trainer._forecaster_adam.gradient, leaf.grad)
    assert trainer._drain()["forecast_loss"] == approx(loss.item())
    network(x).output.sum().backward()
    assert network.forecaster.grad is None


def test_its_loss_is_absent_when_it_does_not_update():
    trainer = make_trainer(5, 5, name="a2c", forecaster=ON | {"every": 3})
    history = run(trainer, market_collector(market_of("planted"), trainer.network, 4, 2), 48)
    assert ["forecast_loss" in line for line in history] == [False, False, True] * 2


def test_the_realised_label_is_stored_and_never_observed():
    trainer, market = make_trainer(5, 5, name="dqn", forecaster=ON), market_of("planted")
    rollout, _ = market_collector(market, trainer.network, 4, 8).collect(1)
    blind, _ = market_collector(replace(market, horizon=0), trainer.network, 4, 8).collect(1)
    assert torch.equal(rollout.observation, blind.observation)
    trainer.update([rollout], 0)
    stored, _ = trainer.replay.transitions(np.arange(32))
    # The next bar's `returns` feature is the same return, standardised.
    assert stored.label[:32] == approx(stored.next_observation[:32, 0], abs=0.02)
