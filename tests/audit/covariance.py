"""The predicted volatility of docs/book.md, by a whole covariance matrix."""

from collections import defaultdict

import numpy as np


class Covariance:
    def __init__(self, account):
        self.count, self.yearly = account.get("volatility_bars", 60), account.get("bars_per_year")
        self.closes, self.returns = {}, defaultdict(list)

    def note(self, bar):
        close = getattr(bar, "adj_close", bar.close)
        if bar.symbol in self.closes:
            self.returns[bar.symbol].append((bar.timestamp, close / self.closes[bar.symbol] - 1))
        self.closes[bar.symbol] = close

    def is_new(self, symbol):
        return len(self.returns[symbol]) < self.count

    def matrix(self, symbols, still_open=()):
        """For one bar."""
        known = [self.returns[s][: -1 if s in still_open else None] for s in symbols]
        last = [dict(own[-self.count :]) for own in known]
        sample = [
            sum(a[t] * b[t] for t in a.keys() & b.keys()) / max(len(a) * len(b), 1) ** 0.5
            for a in last
            for b in last
        ]
        return np.reshape(sample, (len(last),) * 2) * np.where(np.eye(len(last)), 1, 0.95)

    def volatility(self, weights, still_open=()):
        sizes = np.array(list(weights.values()))
        return (self.yearly * sizes @ self.matrix(weights, still_open) @ sizes) ** 0.5
