"""Trading a backtest's bars again, with other traders or over fewer dates."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.evaluation.backtest.replay import Log, Scenario, Trader, replay
from rllib_masked_trading.evaluation.backtest.run import _turns
from rllib_masked_trading.policy.policy import Policy


def features_of(policy: Policy, bars: Bars, blanked: str | None = None) -> np.ndarray:
    spec = policy.manifest.features
    assert spec
    features = spec.compute(bars)
    if blanked is not None:
        features[:, spec.labels.index(blanked)] = 0
    return features


def relay(scenario: Scenario, policies: Sequence[Policy], traders: Iterable[Trader]) -> Log:
    """Each trader takes the turn of its policy."""
    log = scenario.new_log()
    turn = _turns(policies, scenario.bars.time[log.row])
    for i, trader in enumerate(traders):
        replay(scenario, trader, log, np.flatnonzero(turn == i))
    return log


def shortened(scenario: Scenario, most: int) -> Scenario:
    """Its first dates, which hold about `most` bars; itself, if it has no more."""
    time, periods = scenario.bars.time, scenario.periods.copy()
    traded = np.flatnonzero(periods[:, 0] >= 0)
    times = [time[first : last + 1] for first, last in periods[traded]]
    if sum(map(len, times)) <= most:
        return scenario
    end = max(np.partition(np.concatenate(times), most)[most], min(own[1] for own in times))
    for symbol, own in zip(traded, times, strict=True):
        count = np.searchsorted(own, end, "right")
        periods[symbol] = periods[symbol, 0] + np.array([0, count - 1]) if count > 1 else -1
    return replace(scenario, periods=periods)
