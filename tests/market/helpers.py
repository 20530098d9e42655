"""Small markets, and a plain ledger that shares no code with the kernel."""

import numpy as np
import pandas as pd

from rllib_masked_trading import TradingEnv

FREE = {"fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0}
SHORT, HALF_SHORT, FLAT, HALF, LONG = range(5)
WEEKEND = {"flat_during": [["Fri 20:00", "Sun 22:00"]]}


def frame(rows, start="2024-01-01", freq="1D", **columns):
    """Bars from closes, or from (open, high, low, close) rows."""
    rows = [row if isinstance(row, tuple) else (row,) * 4 for row in rows]
    bars = pd.DataFrame(rows, columns=["open", "high", "low", "close"], dtype=float)
    bars["timestamp"] = pd.date_range(start, periods=len(rows), freq=freq, tz="UTC")
    return bars.assign(**{"volume": 1e9} | columns)


def random_frame(rng, count=120, price=100.0, volatility=0.02, freq="1h", flags=False):
    close = price * np.exp(np.cumsum(rng.normal(0, volatility, count)))
    opens = np.r_[price, close[:-1]] * np.exp(rng.normal(0, volatility / 2, count))
    high = np.maximum(opens, close) * np.exp(rng.exponential(volatility / 2, count))
    low = np.minimum(opens, close) / np.exp(rng.exponential(volatility / 2, count))
    columns = {"volume": rng.uniform(0, 5e5 / price, count)}
    if flags:
        columns |= {f"can_{x}": (rng.random(count) > 0.15) * 1 for x in ("buy", "sell", "short")}
    bars = frame(list(zip(opens, high, low, close, strict=True)), freq=freq, **columns)
    bars["timestamp"] += pd.to_timedelta(np.cumsum(rng.random(count) < 0.05), unit="D")
    return bars


def sections(bars, account=FREE, rules=None, reward=None, **data):
    data = {"features": [], "window": 1, "split": {"validation": 0, "test": 0}} | data
    return {
        "data": {"source": bars, "jumps": "real", **data},
        "account": account,
        "rules": rules,
        "reward": reward,
    }


class Game:
    """A trading env over all the bars, with its insides in view."""

    def __init__(self, bars, account=FREE, rules=None, reward=None, **data):
        self.env = TradingEnv(sections(bars, account, rules, reward, **data), episode_length=0)
        self.observation, self.info = self.env.reset(seed=0)
        simulator = self.env._vector._simulator
        self.account, self.fills = simulator.state.accounts[0, 0], simulator.state.fills[0, 0]
        self.done = False

    def play(self, *actions):
        for action in actions:
            step = self.env.step(action)
            self.observation, self.reward, self.terminated, self.truncated, self.info = step
            self.done = self.terminated or self.truncated
        return self

    @property
    def equity(self):
        return self.info["equity"]

    @property
    def blocked(self):
        """{action: the rules behind it}, which must agree with the mask."""
        blocked = {a: self.env.blocked_by(a) for a in range(self.env.action_space.n)}
        assert [not rules for rules in blocked.values()] == self.env.action_masks().tolist()
        return {action: rules for action, rules in blocked.items() if rules}


class PlainLedger:
    """The documented accounting, with orders sized by bisection instead of a formula."""

    def __init__(self, account, rules):
        self.terms, self.rules = account, rules
        self.cash, self.quantity, self.level, self.entry, self.held = account["cash"], 0, 0, 0, 0

    def cost(self, change, quote):
        price = quote * (1 + np.sign(change) * self.terms["slippage_bps"] / 1e4)
        fee = abs(change) * price * self.terms["fee_bps"] / 1e4 + self.terms["fee_fixed"]
        return price, change * price + fee

    def size(self, level, quote):
        low, high = -1e12 / quote, 1e12 / quote
        for _ in range(200):
            middle = (low + high) / 2
            equity = self.cash - self.cost(middle - self.quantity, quote)[1] + middle * quote
            low, high = (low, middle) if middle * quote > level * equity else (middle, high)
        return low if level else 0

    def trade(self, level, quote):
        wanted = self.size(level, quote)
        price, paid = self.cost(wanted - self.quantity, quote)
        if np.sign(wanted) != np.sign(self.quantity):
            self.entry = price if wanted else 0
        elif abs(wanted) > abs(self.quantity):
            added = abs(wanted) - abs(self.quantity)
            self.entry = np.average([self.entry, price], weights=[abs(self.quantity), added])
        self.cash, self.quantity, self.level, self.held = self.cash - paid, wanted, level, 0

    def exit_quote(self, bar):
        down, up = self.rules["stop_loss"], self.rules["take_profit"]
        if self.quantity > 0:
            stop, goal = self.entry * (1 - down), self.entry * (1 + up)
            if bar.open <= stop or bar.open >= goal:
                return bar.open
            return stop if bar.low <= stop else goal if bar.high >= goal else None
        stop, goal = self.entry * (1 + down), self.entry * (1 - up)
        if bar.open >= stop or bar.open <= goal:
            return bar.open
        return stop if bar.high >= stop else goal if bar.low <= goal else None

    def step(self, last, bar, level):
        years = (bar.timestamp - last.timestamp) / pd.Timedelta(days=365)
        owed = max(0, -self.quantity) * last.close + max(0, -self.cash)
        self.cash -= owed * self.terms["borrow_rate"] * years
        if level != self.level:
            self.trade(level, bar.open)
        if self.quantity and (quote := self.exit_quote(bar)):
            self.trade(0, quote)
        self.held += 1
        return self.cash + self.quantity * bar.close


def weeks(count, zone="UTC", closes=20):
    """Hourly bars from Sunday 22:00 until Friday's close, always asking for level 1."""
    times = pd.date_range("2024-01-01", periods=168 * count, freq="h", tz=zone)
    hour = 24 * times.day_of_week + times.hour
    times = times[(hour < 96 + closes) | (hour >= 166)]
    return frame([100] * len(times), symbol="X", target=1.0).assign(timestamp=times)


def no_position_when_dear(account, bar, positions):
    return (positions == 0) | (bar["close"] < 101)[:, None]
