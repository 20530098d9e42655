"""Whether one curve did better than another on the bars that they share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.evaluation.curve import ROUNDING, Curve, sharpe_per_bar
from rllib_masked_trading.evaluation.statistics.evidence import MIN_RETURNS

LEVEL = 0.05  # two-sided


class Difference(NamedTuple):
    """The second less the first, annualised."""

    value: float
    interval: tuple[float, float]  # 95%
    p: float  # two-sided


def on_times(curve: Curve, times: np.ndarray) -> Curve:
    """At some of its own times, so that a return spans any bars that lie between two of them."""
    if len(times) == len(curve.time):
        return curve
    return Curve(times, curve.equity[np.searchsorted(curve.time, times)], curve.interest_rate)


def differences(first: Curve, second: Curve) -> dict[str, Difference] | None:
    """In Sharpe ratio and in mean return, of curves with the same times. None with too few.

    Each is tested bar by bar, so what the market gave both cancels out. A Sharpe ratio's share of
    a bar is by the delta method, as in Ledoit and Wolf (2008).
    """
    if len(first.returns) < MIN_RETURNS:
        return None
    yearly, gains = first.bars_per_year, second.returns - first.returns
    leads = _sharpe_terms(second.excess) - _sharpe_terms(first.excess)
    return {"sharpe": _mean(leads, math.sqrt(yearly)), "mean_return": _mean(gains, yearly)}


def holm(p_values: Sequence[float]) -> list[float]:
    """Raised so that the chance of any false alarm among them is that of one (Holm 1979).

    The i-th smallest of m becomes min(1, max over j ≤ i of (m − j + 1) × p(j)).
    """
    order = np.argsort(p_values)
    raised = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(raised, 1)[np.argsort(order)].tolist()


def _sharpe_terms(returns: np.ndarray) -> np.ndarray:
    """[T]: SR + z − SR (z² − 1) / 2, of standardised returns z. The mean is SR, and varies so."""
    if returns.std() <= ROUNDING:
        return np.zeros(len(returns))
    sharpe, scores = sharpe_per_bar(returns), (returns - returns.mean()) / returns.std()
    return sharpe + scores - sharpe * (scores**2 - 1) / 2


def _mean(terms: np.ndarray, scale: float) -> Difference:
    """A t test that allows for runs: the variance is that of the slowest cosine waves in the terms
    (Lazarus, Lewis, Stock and Watson 2018).

    For `[T]` terms with cosine transform c, t = mean / √(mean(c[1..B]²) / T), with B = 0.4 T^(2/3)
    degrees of freedom.
    """
    from scipy.fft import dct
    from scipy.special import stdtr, stdtrit

    mean, waves = float(terms.mean()), int(0.4 * len(terms) ** (2 / 3))
    error = math.sqrt(np.mean(dct(terms, norm="ortho")[1 : waves + 1] ** 2) / len(terms))
    if abs(mean) < 1e-11:  # rounding is no difference
        mean = 0.0
    p = 2 * float(stdtr(waves, -abs(mean) / max(error, 1e-300)))
    margin = float(stdtrit(waves, 1 - LEVEL / 2)) * error
    return Difference(mean * scale, ((mean - margin) * scale, (mean + margin) * scale), p)
