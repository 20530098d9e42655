"""Small books that between them reach every part of the ledger."""

from dataclasses import replace

import numpy as np

from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.market.kernel.records import OUTLOOK, read_only
from tests.market.futures import account_of, world
from tests.market.panels import random_account, random_panel


def _book(bars, **sections):
    data = {"source": bars, "jumps": "real", "features": ["returns"], "window": 2}
    return replace(build_market(data=data, episode_length=12, **sections), horizon=2)


def shares(limited=True):
    """With two calendars, and so with bars that overlap."""
    rng = np.random.default_rng(0)
    bars = random_panel(rng, 5, 100)
    groups = {symbol: "ab"[i % 2] for i, symbol in enumerate(bars["symbol"].unique())}
    limits = {"max_names": 3, "max_net": 0.5, "max_group": 0.5, "groups": groups}
    return _book(
        bars,
        account=random_account(rng, [-0.25, 0, 0.25]) | {"by_symbol": {"N1": {"fee_min": 300}}},
        rules={"stop_loss": 0.03, "min_hold_bars": 2},
        book=limits if limited else {},
    )


def futures(together=True):
    """In three currencies, with their risk limited and penalised."""
    bars, rates = world(0, symbols=("BUND", "KOSPI", "SAP"))
    risk = {"volatility_bars": 8, "bars_per_year": 365}
    return _book(
        bars,
        account=account_of(bars, rates, positions=[-0.5, 0, 0.5], interest_rate=0.03, **risk),
        rules={"max_hold_bars": 3, "limit_tolerance": 0.001},
        book={"max_volatility": 0.16, "max_position": 0.5} if together else None,
        reward={"risk_aversion": 2},
    )


def neutral():
    """Its names often have to wait for a hedge."""
    bars = random_panel(np.random.default_rng(1), 7, 100)
    return _book(bars, account={"positions": [-0.1, 0, 0.1]}, book={"max_net": 0.12})


def reckless():
    """Often called for margin or ruined. Its learner has a guide."""
    rng = np.random.default_rng(5)
    account = {"positions": [-20, 0, 20], "maintenance_margin": 0.005, "fee_bps": 20}
    return guided(_book(random_panel(rng, 3, 100), account=account, book={}))


def guided(market):
    """With a guide of random numbers. `train` gives one wherever the features predict returns."""
    rng, outlook = np.random.default_rng(0), np.zeros(len(market.tape), OUTLOOK)
    outlook["forecast"], outlook["scale"] = rng.normal(0, 1e-3, len(outlook)), 1
    values = rng.normal(0, 1e-3, (1, 2, len(market.levels)))
    return replace(market, outlook=read_only(outlook), values=values, guide_scale=100.0)


BOOKS = {
    "books under limits": shares,
    "books with no limits": lambda: shares(False),
    "books of futures": futures,
    "books in distress": reckless,
}
