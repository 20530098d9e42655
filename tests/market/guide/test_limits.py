"""Books that learn under their limits, judged by the market's true expected returns."""

import numpy as np

from rllib_masked_trading import Experiment
from rllib_masked_trading.market.guide import limits
from rllib_masked_trading.workflows.tasks.market import MarketTask
from tests.learning.helpers import make_trainer, market_collector, run

NAMES, GAIN, STEPS = 10, 6e-4, 10_000


def task_of(book, fee=0, drift=0):
    source = f"synthetic:panel?symbols={NAMES}&bars=6000&edge=0.2&drift={drift}"
    data = {"source": source, "features": [], "window": 1}
    account = {"positions": [-0.1, 0, 0.1], "fee_bps": 1e4 * fee, "slippage_bps": 0}
    return MarketTask.load(Experiment(data=data, account=account, book=book))


def played(book, drift):
    """The levels `[bars, books, names]` of a trained policy, in lots, and expected returns."""
    task = task_of(book, drift=drift)
    market, spec = task.guided_market, task.dataset.spec
    settings = task.experiment.algorithm.model_dump() | {"minibatch_size": 256}
    trainer = make_trainer(market.observation_size, 3, {"total_steps": STEPS}, **settings)
    run(trainer, market_collector(market, trainer.network, 8, 64), STEPS)
    rollout, _ = market_collector(market, trainer.network, 12, 256).collect(None)
    signal = rollout.observation[:-1, :, 0].numpy() * spec.scale[0] + spec.mean[0]
    shape = (256, -1, NAMES)
    return rollout.action.numpy().reshape(shape) - 1, drift + GAIN * signal.reshape(shape)


def test_a_neutral_book_learns_pairs_in_a_rising_market():
    lots, returns = played({"max_net": 0.15}, drift=2 * GAIN)
    ranked = np.sort(returns, 2)
    pairs = ranked[..., 5:].sum(2) - ranked[..., :5].sum(2)
    # The best book holds five pairs, or drops the last short if that name is expected to rise.
    assert (lots * returns).sum() > 0.9 * (pairs + ranked[..., 4].clip(min=0)).sum()


def test_a_book_that_has_room_for_the_drift_takes_it():
    lots, returns = played({"max_net": 0.85}, drift=GAIN)
    assert (lots * returns).sum() > 0.95 * np.abs(returns).sum()


def test_the_price_of_a_place_shows_when_a_swap_pays(monkeypatch):
    def gain_and_trades(fee=4 * GAIN, places=2):
        """Of a book that gives its places to the names that the guide values most over flat."""
        task, lots = task_of({"max_names": places}, fee), np.array([-1, 0, 1])
        market, held, gain, trades = task.guided_market, np.zeros(NAMES), 0, 0
        signals = task.dataset.bars.columns["signal"].reshape(NAMES, -1).T
        for outlook, signal in zip(market.outlook.reshape(NAMES, -1).T, signals, strict=True):
            worth = outlook["forecast"][:, None] * lots - fee * np.abs(lots - held[:, None])
            worth += market.values[outlook["state"], 0] / 0.1
            placed = (worth[:, 1] - worth.max(1)).argsort().argsort() < places
            before, held = held, lots[worth.argmax(1)] * placed
            gain, trades = gain + GAIN * signal @ held, trades + np.abs(held - before).sum()
        return gain - fee * trades, trades

    gain, trades = gain_and_trades()
    monkeypatch.setattr(limits, "PRICES", (0,))
    unpriced, fewer = gain_and_trades()
    assert gain > 1.04 * unpriced > 0 and trades > fewer
