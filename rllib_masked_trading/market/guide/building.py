"""From a market's training period to its guide."""

from dataclasses import replace

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.data.features import rolling
from rllib_masked_trading.market.arrays import BOOK_FEATURES, account_features
from rllib_masked_trading.market.guide.forecast import (
    MAX_NUMBERS,
    MAX_ROWS,
    Forecast,
    lagged_sum,
    sample,
    windows,
)
from rllib_masked_trading.market.guide.limits import book_forecast, book_values
from rllib_masked_trading.market.guide.values import Chain, Problem, transitions
from rllib_masked_trading.market.guide.variance import foreseeable, share_risk
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.ledger import YEAR
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.rates import term
from rllib_masked_trading.market.risk import past_returns
from rllib_masked_trading.market.rules.blocking import level_rules
from rllib_masked_trading.market.sim.regrets import expected_gain, order_cost

MAX_BINS, MIN_BINS, COST_CLASSES = 121, 9, 4
TAIL = 0.0005  # of the outlooks, on either side, that share the last bin
RUN = 1 << 14  # bars in a row, where only some are learned from
TYPICAL_BARS = 16  # of each class of cost, over which each trade's is averaged


def guided(
    market: Market, dataset: Dataset, lags: int, reward_scale: float | None = None
) -> Market:
    """With a guide, if the last `lags` bars of features predict the training period's returns."""
    market = replace(market, unused_inputs=() if market.mask_function else _unread_history(market))
    periods = dataset.periods["train"]
    rows = np.concatenate([np.arange(first, last - 1) for first, last in periods if first >= 0])
    if len(rows) > 2 * MAX_ROWS and not market.universe:  # whole runs, which show what follows what
        rows = rows[np.arange(len(rows)) // RUN % (len(rows) // MAX_ROWS) == 0]
    times, returns = market.tape["time"][rows], order_returns(market, dataset, rows)
    scales = _scales(market)
    if not (found := book_forecast(market, lags, rows, returns / scales[rows])):
        return market
    forecast, features, expected = found
    outlook = np.zeros(len(market.tape), records.OUTLOOK)
    outlook["forecast"], outlook["variance"] = expected * scales, dataset.volatility**2
    outlook["scale"] = scales
    _write_risk(market, dataset, outlook, rows, returns)
    outlook["years"] = (market.tape["time"][rows + 1] - times).mean() / YEAR

    levels = market.levels["value"] * market.level_weight
    aversion = market.terms["risk_aversion"][0]
    worth = (outlook["forecast"] - np.float32(aversion) * outlook["covariance"]) / scales
    size = np.sqrt(np.mean(worth[rows] ** 2.0))
    leverage = np.abs(levels).max()
    unit_cost = _costs(market, np.arange(len(outlook)), scales, np.array([leverage]))[:, 0]
    unit_cost /= leverage
    # About the bars in which a trade earns its costs back.
    horizon = 1 + 2 * np.median(unit_cost[rows]) / size
    bins = _bins(_prospects(features, forecast, worth, rows, horizon), rows)
    classes = _classes(unit_cost, rows)
    outlook["state"] = classes * (bins.max() + 1) + bins
    problem = _problem(market, outlook, rows, classes, bins)
    values = book_values(market, problem, outlook, rows) / market.level_weight
    # In this unit a typical forecast earns a half on each step from one level to the next.
    scale = float((len(levels) - 1) / (2 * size * np.ptp(levels)))
    return replace(
        market,
        outlook=records.read_only(outlook),
        values=records.read_only(values.reshape(-1, 2, len(levels))),
        guide_scale=scale,
        reward_scale=reward_scale or scale,
    )


def _scales(market: Market) -> np.ndarray:
    """float32 `[bars]`: how large each one's returns are beside a typical name's. Futures differ a
    hundredfold, and where they are sized to one risk, they are forecast and valued as if alike."""
    if not market.terms["future"].any():
        return np.ones(len(market.tape), np.float32)
    weight = market.rates["level_weight"]
    return rolling.ratio(np.full(len(weight), market.level_weight), weight, 1.0).astype(np.float32)


def _write_risk(
    market: Market, dataset: Dataset, outlook: np.ndarray, rows: np.ndarray, returns: np.ndarray
) -> None:
    aversion, times = market.terms["risk_aversion"][0], market.tape["time"]
    weight = market.rates["level_weight"] if len(market.rates) else np.ones(len(times))
    if (weight != 1).any():  # the estimate's noise is in the weights too, and cancels
        outlook["variance"] = past_returns(dataset.bars, dataset.spec.least_bars - 1)["variance"]
    elif aversion:
        estimates = (market.universe or market).returns["variance"]
        outlook["variance"] = foreseeable(estimates, rows, returns, times[rows])
    if aversion and market.universe:
        levels = market.levels["value"]
        bounds = np.outer(
            [0 if market.terms["long_only"][0] else levels.min(), levels.max()], weight
        )
        share_risk(outlook, times, rows, returns, bounds, aversion)


def _unread_history(market: Market) -> tuple[int, ...]:
    """Where the observation has the position's gain and age, and a book's drawdown, if no rule
    reads them."""
    terms, at = market.terms[0], market.window * market.features.shape[1]
    exits = ("stop_loss", "take_profit", "trailing_stop", "max_hold_bars", "min_hold_bars")
    unread = () if any(0 < terms[name] < np.inf for name in exits) else (at + 1, at + 2)
    if market.universe and np.isinf(terms["max_drawdown"]):
        return (*unread, at + account_features(terms) + BOOK_FEATURES - 1)
    return unread


def order_returns(market: Market, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """What an order at each close holds until the next can fill: from open to open."""
    opens = dataset.bars.open
    funding = market.rates["funding"][rows + 1] if len(market.rates) else 0.0
    return opens[rows + 2] / opens[rows + 1] - 1 - funding


def _prospects(
    features: np.ndarray, forecast: Forecast, now: np.ndarray, rows: np.ndarray, horizon: float
) -> np.ndarray:
    """`[bars]`: the forecasts to come, discounted over `horizon`, as far as a regression on the
    inputs behind the present one can tell. It weighs a slow signal above a fast one."""
    from scipy.signal import lfilter  # half a second to import

    used = np.logical_or.accumulate(forecast.weights != 0)  # with the later bars of each
    if used.sum() == 1 and not forecast.trees:
        return now
    later = lfilter([1], [1, 1 / horizon - 1], now[rows + 1][::-1])[::-1]
    kept = sample(len(rows), MAX_NUMBERS // max(used.size, 24) // 4)
    x = windows(features, rows[kept], len(used))[:, used.ravel()]
    x = np.column_stack([x, now[rows[kept]] / now[rows].std()]).astype(np.float64)
    x -= x.mean(0)
    found = np.linalg.solve(x.T @ x + 1e-4 * len(x) * np.eye(x.shape[1]), x.T @ later[kept])
    weights = np.zeros(used.shape)
    weights[used] = found[:-1]
    return lagged_sum(features, weights) + now * (found[-1] / now[rows].std())


def _bins(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Of equal width, and as many as the training `rows` can fill."""
    count = int(np.clip(np.sqrt(len(rows)) / 3, MIN_BINS, MAX_BINS))
    low, high = np.quantile(values[rows], [TAIL, 1 - TAIL])
    edges = np.linspace(low, high, count - 1)
    return np.searchsorted(edges[edges < values[rows].max()], values).astype(np.int32)


def _classes(costs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """By their quantiles in training. Costs within a hundredth of each other are alike."""
    steps = np.maximum(costs, 1e-9)
    np.log(steps, out=steps).round(2, out=steps)
    shares = np.arange(1, COST_CLASSES) / COST_CLASSES
    edges = np.unique(np.quantile(steps[rows], shares, method="lower"))
    return np.searchsorted(edges[edges < steps[rows].max()], steps).astype(np.int32)


def _problem(
    market: Market, outlook: np.ndarray, rows: np.ndarray, classes: np.ndarray, bins: np.ndarray
) -> Problem:
    """At the typical weight of a level. Gains and costs both grow with it, and so do these."""
    terms = market.terms.copy().view(np.recarray)[0]
    terms.future = term("future", market.terms, market.rates, rows).mean()
    terms.level_weight, levels = market.level_weight, market.levels["value"] * market.level_weight
    chain = Chain(*(transitions(s[rows], s[rows + 1], s.max() + 1) for s in (classes, bins)))
    counts = np.maximum(np.bincount(bins[rows], minlength=len(chain.outlooks)), 1)
    typical = np.zeros((len(counts), 1), records.OUTLOOK).view(np.recarray)
    for name, power in (("forecast", 1), ("variance", 2), ("covariance", 1), ("years", 0)):
        alike = outlook[name][rows] / outlook["scale"][rows] ** power
        typical[name][:, 0] = np.bincount(bins[rows], alike, len(counts)) / counts
    changes, cost = levels - levels[:, None], []
    for own in (rows[classes[rows] == c] for c in range(len(chain.costs))):
        each = _costs(
            market, own[sample(len(own), TYPICAL_BARS)], outlook["scale"], changes.ravel()
        )
        cost.append(each.mean(0).reshape(changes.shape))
    forbidden = [
        [level_rules(held, level, terms) != 0 for level in market.levels.view(np.recarray)]
        for held in market.levels["value"]
    ]
    grows = (np.abs(levels) > np.abs(levels[:, None])) | (levels * levels[:, None] < 0)
    return Problem(
        chain,
        gain=np.tile(expected_gain(levels, typical, terms), (len(cost), 1, 1)),
        cost=np.where(grows & forbidden, np.inf, cost),
        locks=levels != 0,
        lock_bars=int(terms.min_hold_bars),
    )


def _costs(market: Market, rows: np.ndarray, scales: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """`[rows, changes]`: of each change of a typical name's weight, with the starting cash."""
    arrays, out = market.arrays(), changes / scales[rows, None]
    _write_costs(arrays.tape, arrays.terms, arrays.rates, market.terms.copy(), rows, out)
    return out


@compiled(allocates=False)
def _write_costs(
    tape: np.ndarray,
    terms: np.ndarray,
    rates: np.ndarray,
    spare: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """In place of the changes in `out`."""
    for i, row in enumerate(rows):
        own = terms_at(terms, rates, row, spare, 0)
        for j in range(out.shape[1]):
            out[i, j] = order_cost(out[i, j], own.cash, tape[row].close, own)
