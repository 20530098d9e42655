"""What a book's limits change in its guide, which values each name alone: their shadow prices."""

from dataclasses import replace

import numpy as np

from rllib_masked_trading.market.guide.forecast import Forecast, fit_forecast
from rllib_masked_trading.market.guide.values import Problem, later_values
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.sim.cpu import Books

PRICES = (0, 0.25, 0.5, 0.75, 1)  # of a place, as shares of what the last one gains before costs
TRIAL_BARS, TRIAL_NAMES = 512, 200  # on which each is tried


def book_forecast(
    market: Market, lags: int, rows: np.ndarray, returns: np.ndarray
) -> tuple[Forecast, np.ndarray, np.ndarray] | None:
    """The forecast, the features that it reads, and its value at each bar.

    Under `max_net` a book earns mostly what its names return beyond each other. So that is
    forecast, and of what they share only as much is added as the book has room to hold.
    """
    features, times = market.features, market.tape["time"]
    plain = fit_forecast(features, lags, rows, returns, times[rows])
    own = plain(features) if plain else np.zeros(len(features), np.float32)
    if longs := _long_shares(market, rows):
        moment = np.unique(times, return_inverse=True)[1]
        beyond = features.copy()
        for column in beyond.T:
            column -= _means(column, moment)
        gains = returns - _means(returns, moment[rows])
        if relative := fit_forecast(beyond, lags, rows, gains, times[rows]):
            ahead, (least, most) = relative(beyond), longs
            # Added to every name's, these would make those shares of the forecasts positive.
            low, high = -np.quantile(ahead[rows], 1 - np.clip(longs, 0, 1))
            low, high = low if least > 0 else -np.inf, high if most < 1 else np.inf
            return relative, beyond, ahead + _means(own, moment).clip(low, high)
    return (plain, features, own) if plain else None


def _long_shares(market: Market, rows: np.ndarray) -> tuple[float, float] | None:
    """The least and the most of a full book's names that may be long. None unless it can hedge,
    and must."""
    if not market.universe:
        return None
    limits, levels = market.universe.limits[0], _weights(market)
    names = _names(market, rows) * _room(market, rows)[0]
    nets = np.array([-limits["max_net"], min(limits["max_net"], 1 - limits["min_cash"])])
    least, most = (nets / names - levels.min()) / np.ptp(levels)
    return (least, most) if levels.min() < 0 < levels.max() and (least > 0 or most < 1) else None


def _weights(market: Market) -> np.ndarray:
    """That are typical of each level, or 0 for one that may never be held."""
    lowest = 0 if market.terms["long_only"][0] else -np.inf
    return market.levels["value"].clip(min=lowest) * market.level_weight


def _means(values: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """Each one's mean with the others of its `moment`."""
    return np.bincount(moment, values)[moment] / np.bincount(moment)[moment]


def _names(market: Market, rows: np.ndarray) -> float:
    """That have a bar at a time, on average."""
    return len(rows) / len(np.unique(market.tape["time"][rows]))


def _room(market: Market, rows: np.ndarray) -> tuple[float, np.ndarray]:
    """The share of its names that the book can hold at full size, and how much of a place each
    level takes."""
    assert market.universe
    limits, levels = market.universe.limits[0], _weights(market)
    gross = min(limits["max_gross"], market.universe.caps[1:].sum() or np.inf)
    if levels.min() == 0 or levels.max() == 0:  # with no hedge, the net is the gross
        gross = min(gross, limits["max_net"], 1 - limits["min_cash"] if levels.max() else np.inf)
    by_size = gross / np.abs(levels).max()
    taken = np.abs(levels) / np.abs(levels).max() if by_size < limits["max_names"] else levels != 0
    return min(min(by_size, limits["max_names"]) / _names(market, rows), 1), taken


def book_values(
    market: Market, problem: Problem, outlook: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """`later_values`, where each later bar in a place costs what another name would gain there.

    Without that price a name that has faded would keep its place until a rival's gain on a single
    bar paid for the swap. Today's place has none, since the turns give it to the best name. Of a
    few prices, the one is taken with which the guide's own book expects to gain most.
    """
    share, taken = _room(market, rows) if market.universe else (1, np.zeros(0))
    if not 0 < share < 1:
        return later_values(*problem)
    gains = problem.gain.reshape(-1, len(taken))
    last = np.quantile(gains.max(1)[outlook["state"][rows]], 1 - share)
    tried = [
        later_values(*problem._replace(gain=problem.gain - part * last * taken)) for part in PRICES
    ]
    scores = [_expected_gain(market, problem, outlook["state"], values) for values in tried]
    return tried[np.argmax(scores)]


def _expected_gain(
    market: Market, problem: Problem, states: np.ndarray, values: np.ndarray
) -> float:
    """Of greedy books that follow `values`, on the same episodes at every call."""
    actions = len(market.levels)
    # [states, level held, action]
    now = (problem.gain[:, :, None] - problem.cost[:, None]).reshape(-1, actions, actions)
    values = values.reshape(-1, 2, 1, actions)
    worth = now + np.where(np.eye(actions), values[:, 0], values[:, 1])
    count = -(-TRIAL_NAMES // market.names)
    books = Books(replace(market, episode_length=TRIAL_BARS), count, np.random.SeedSequence(0))
    books.start(books.all)
    state, chosen, total = books.state, np.zeros(count * market.names, np.int64), 0.0
    episode, equity = state.episode[:, 0], state.equity[:, 1]
    while (going := (episode["row"] < episode["last"]) & (equity > 0)).any():
        at = states[state.rows.ravel()]
        held = (state.accounts["level"].reshape(-1, 1) == market.levels["value"]).argmax(1)
        books.choose(worth[at, held], True, chosen)
        total += now[at, held, chosen][(going[:, None] & ~state.bars["absent"]).ravel()].sum()
        books.move(going)
    return total
