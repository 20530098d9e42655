"""A random policy against a broker that fills at random, judged by the broker's own records."""

import json
from collections import Counter

import numpy as np
import pytest

from rllib_masked_trading import Fill, LiveAccount, load_bars
from tests.policies import random_policy
from tests.serving import as_json

RULES = {"stop_loss": 0.006, "cooldown_bars": 2, "min_hold_bars": 3, "lot_size": 1}
RULES |= {"max_trades_per_day": 9, "min_order_value": 3000}


class Broker:
    """It fills at the last close, so that an order's size can be judged exactly."""

    def __init__(self, rng):
        self.rng, self.cash, self.shares, self.seen = rng, 100_000.0, 0, Counter()
        self.day, self.today, self.stopping = None, 0, False
        self.level, self.since, self.stopped = 0, -99, -99

    def fill(self, quantity, price, target, stop=False):
        filled = int(quantity * self.rng.choice([0, 0.1, 0.6, 1, 1]))
        self.cash, self.shares = self.cash - filled * price, self.shares + filled
        self.today += filled != 0
        return Fill(filled, price, target, stop=stop)

    def order(self, now, made, price):
        quantity = round(made.order.quantity) * (1 if made.order.side == "buy" else -1)
        before, after = self.shares, self.shares + quantity
        if self.stopping:
            assert not after
            self.seen["due"] += 1
        elif quantity:
            assert after == int(made.target * (self.cash + before * price) / price * (1 + 1e-12))
            assert made.target == self.level or not before or now >= self.since + 3
            self.seen["rest" if made.target == self.level else "new"] += 1
        if abs(after) > abs(before) or after * before < 0:
            assert now > self.stopped + 2 and self.today < 9 and abs(quantity) * price >= 3000
        if not quantity:
            return []
        fill = self.fill(quantity, price, made.target)
        arrived = not self.shares or self.shares * made.target > 0
        if fill.quantity and arrived and (made.target != self.level or not self.shares):
            self.level, self.since = made.target if self.shares else 0, now
        if self.stopping and not self.shares:
            self.stopping, self.stopped = False, now
        return [fill]

    def stop(self, now, price, bar):
        reached = price and (bar["low"] <= price if self.shares > 0 else bar["high"] >= price)
        if not reached or self.stopping:
            return []
        fill = self.fill(-self.shares, price, 0, stop=True)
        self.stopping, self.stopped = self.shares != 0, now
        self.level = self.level if self.shares else 0
        return [fill]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_no_order_breaks_a_rule_and_the_account_is_the_brokers(seed):
    frame = load_bars(f"synthetic:random-walk?bars=260&seed={seed}")
    free = {"fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0}
    sections = {"data": {"source": frame}, "account": free, "rules": RULES}
    policy, bars = random_policy(sections, seed=seed)[0], as_json(frame)
    broker, start = Broker(np.random.default_rng(seed)), policy.lookback
    account = LiveAccount(policy, bars[start - 1])
    for now, bar in enumerate(bars[start:], start):
        if broker.day != (day := bar["timestamp"][:10]):
            broker.day, broker.today = day, 0
        made = policy.act(bars[now - start : now], account.state)
        fills = broker.order(now, made, bars[now - 1]["close"])
        fills += [] if fills else broker.stop(now, account.stop_price, bar)
        account.update(bar, fills)
        account = LiveAccount(policy, bar, json.loads(json.dumps(account.state)))
        assert account.reconcile(broker.shares, broker.cash) == pytest.approx((0, 0), abs=1e-6)
    assert min(broker.seen[kind] for kind in ("new", "rest", "due")) > 2
