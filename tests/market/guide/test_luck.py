import numpy as np
import pytest

from rllib_masked_trading import Experiment
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.market.guide.building import guided
from rllib_masked_trading.market.guide.luck import forecast_luck
from rllib_masked_trading.market.market import Market


@pytest.mark.slow
def test_it_takes_the_signals_path_out_of_a_score_and_leaves_the_mean():
    source = "synthetic:costly?bars=60000&persistence=0.8&edge=0.3"
    experiment = Experiment.load("costly", {"data.source": source, "account.fee_bps": 72})
    dataset = prepare(experiment.data)
    market = guided(Market.build(experiment, dataset, "train", 256), dataset, 1)
    signal = dataset.bars.columns["signal"][:40_000]
    levels = np.zeros(len(signal))
    for t in range(1, len(signal)):
        levels[t] = np.sign(signal[t]) if abs(signal[t]) > 2 else levels[t - 1]
    gains = 9e-4 * signal * levels - 72e-4 * np.abs(np.diff(levels, prepend=0))

    parts, actions = np.arange(len(signal)).reshape(20, -1), (2 + 2 * levels).astype(int)
    plain = gains[parts].sum(1)
    luck = np.array([forecast_luck(market, rows, actions[rows]) for rows in parts])
    assert (plain - luck).std() < plain.std() / 3
    assert abs(luck.mean()) < 2 * luck.std() / len(luck) ** 0.5
