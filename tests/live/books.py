"""A ragged book, its policies, and trading it close by close."""

import json

import numpy as np
from gymnasium.spaces import Box

from rllib_masked_trading import LiveBook, Policy
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.policy.saved.manifest import NetworkSpec
from tests.market.panels import random_panel
from tests.policies import random_policy

LEVELS = [-0.25, 0, 0.25]
ACCOUNT = {"positions": LEVELS, "fee_bps": 10, "borrow_rate": 0.3, "delist_after_days": 2}
BOOK = {"max_names": 4, "max_net": 0.55, "max_gross": 1, "max_group": 0.55}


def ragged():
    rng = np.random.default_rng(3)
    bars = random_panel(rng, 7, 70).assign(spread=lambda bars: bars["close"] / 500)
    bars["sector"] = np.where(bars["symbol"] < "N3", "Energy", "Banks")
    return bars.assign(in_universe=1 * (rng.random(len(bars)) > 0.05))


def made(bars, account=ACCOUNT, book=BOOK, features=("returns", "range"), **rules):
    data = {"source": bars, "jumps": "real", "features": features, "window": 2}
    return random_policy({"data": data, "account": account, "rules": rules, "book": book}, seed=2)


def recurrent(policy):
    size, architecture = policy.manifest.network.observation_size, AlgorithmSettings(network="gru")
    network = Network(Box(-10, 10, (size,)), 3, architecture.architecture())
    network.weights.mul_(4)
    spec = NetworkSpec.of("ppo", size, 3, network.architecture)
    return Policy(policy.manifest.model_copy(update={"network": spec}), network.tensors())


def records(frame):
    return frame.astype({"timestamp": str}).to_dict("records")


def trade_live(policy, bars, times, ask):
    """Each close's decision and equity, with a restart from saved JSON at every seventh."""
    past, latest, live, answer = {}, {}, None, {}
    for count, (time, table) in enumerate(bars.groupby("timestamp")):
        now = {bar["symbol"]: bar for bar in records(table)}
        latest |= now
        for symbol, bar in now.items():
            past[symbol] = [*past.get(symbol, []), bar][-policy.lookback - 30 :]
        if time < times[0]:
            continue
        if live is None:
            live = LiveBook(policy, latest)
        else:
            targets = {symbol: one["target"] for symbol, one in answer["decisions"].items()}
            live.update(now, targets, live.paper_fills(now, targets))
        if count % 7 == 0:
            live = LiveBook(policy.describe(), latest, json.loads(json.dumps(live.state)))
        if time in times:
            request = {"bars": dict(reversed(past.items())), "book": live.state}
            answer = ask(request | {"state": answer.get("state")})
            yield time, answer, live
        else:
            answer = answer | {"decisions": {}}
