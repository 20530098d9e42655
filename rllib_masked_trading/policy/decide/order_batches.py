"""A book's orders in batches, so that no limit is broken whichever of them a broker fills.

The orders fit the limits together: an exit makes the room for an entry, and a short hedges a long.
A batch takes only what fits if each of its orders fills whole, in part or not at all.
"""

import math
from collections.abc import Mapping, Sequence
from operator import gt
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.market.arrays import Universe
from rllib_masked_trading.market.kernel.covariance import SHRINKAGE
from rllib_masked_trading.market.kernel.ledger import ROUNDING, terms_of, trading_cost, whole_lots
from rllib_masked_trading.market.kernel.records import Limits, Terms
from rllib_masked_trading.market.rates import contracts
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.policy.decide.decision import Decision

PARTS = (1 / 2, 1 / 4, 1 / 8, 1 / 16)  # of an order, where none fits whole


class _Order(NamedTuple):
    name: int
    quantity: float  # still to trade, in units of the price
    forced: bool  # an exit that a rule calls for, which waits for nothing
    terms: Terms
    # Of its name's `Claim`:
    group: int
    paid: float
    margin: float


class _Reach(NamedTuple):
    """The most that a book may come to hold, in cash."""

    gross: float
    longest: float  # its net
    shortest: float  # less its net
    paid: float  # its net, but for futures
    margin: float
    names: float
    groups: list[float]

    @classmethod
    def of(cls, values: np.ndarray, claims: np.ndarray, groups: int) -> "_Reach":
        sizes, net = np.abs(values), values.sum()
        needs = values @ claims["paid"], sizes @ claims["margin"]
        sums = map(float, (sizes.sum(), net, -net, *needs, np.count_nonzero(sizes)))
        return cls._make((*sums, np.bincount(claims["group"], sizes, groups).tolist()))

    def with_order(self, held: float, traded: float, order: _Order) -> "_Reach":
        growth, groups = max(abs(held + traded) - abs(held), 0), self.groups.copy()
        groups[order.group] += growth
        nets = self.longest + max(traded, 0), self.shortest - min(traded, 0)
        needs = self.paid + max(traded, 0) * order.paid, self.margin + growth * order.margin
        return _Reach(self.gross + growth, *nets, *needs, self.names + (held == 0), groups)

    def passes(self, most: "_Reach", before: "_Reach", group: int) -> bool:
        """A limit, by more than it did `before` an order in that `group`."""
        over = any(map(gt, self[:-1], map(max, most[:-1], before[:-1])))
        return over or self.groups[group] > max(most.groups[group], before.groups[group])


class _Risk(NamedTuple):
    """The covariance of a book's names is `loadings @ loadings.T`, plus `own` on the diagonal."""

    loadings: np.ndarray  # [K, slots]
    own: np.ndarray  # [K]
    most: float = math.inf  # of the variance, in cash

    @classmethod
    def of(cls, universe: Universe, rows: np.ndarray) -> "_Risk":
        loadings, latest = np.zeros((len(rows), universe.slots)), universe.returns[rows]
        for own, row, count in zip(loadings, rows, latest["count"], strict=True):
            past = universe.returns[row + 1 - count : row + 1]
            own[past["slot"]] = past["value"] * math.sqrt((1 - SHRINKAGE) / max(count, 1))
        return cls(loadings, SHRINKAGE * latest["variance"])

    def with_book(self, values: np.ndarray) -> np.ndarray:
        """Each name's covariance with a book of these `values`."""
        return self.loadings @ (values @ self.loadings) + self.own * values


class _RiskReach:
    """A bound on the variance, whichever orders of a batch fill: each is counted with only those
    that add to its risk, and only if it then adds to the book's."""

    def __init__(self, risk: _Risk, values: np.ndarray) -> None:
        self._risk, self._with_book = risk, risk.with_book(values)
        self._room = max(risk.most - values @ self._with_book, 0)
        self._moves, self._added = risk.loadings[:0], np.zeros(0)

    def takes(self, k: int, traded: float, forced: bool) -> bool:
        """Add the order, if it fits or is `forced`."""
        move = traded * self._risk.loadings[k]
        together = np.maximum(self._moves @ move, 0)
        alone = traded * (2 * self._with_book[k] + traded * self._risk.own[k]) + move @ move
        added = np.append(self._added + together, alone + together.sum())
        if added.clip(0).sum() > self._room and not forced:
            return False
        self._moves, self._added = np.vstack([self._moves, move]), added
        return True


def of_book(
    books: Books, symbols: Sequence[str], decisions: Mapping[str, Decision]
) -> list[dict[str, float]]:
    """Of the one book in `books`."""
    state, universe, accounts = books.state, books.market.book_arrays(), books.state.accounts[0]
    signed = {k: decisions[s].order.signed for k, s in enumerate(symbols) if s in decisions}
    terms = {k: terms_of(state.terms[0], k) for k, quantity in signed.items() if quantity}
    claims, limits = state.claims[0], universe.limits[0]
    due, needs = accounts["exit_due"], claims[["group", "paid", "margin"]]
    orders = [
        _Order(k, float(signed[k] * own.multiplier), due.item(k) != 0, own, *needs.item(k))
        for k, own in terms.items()
    ]
    batches = [orders] if orders else []
    if orders and limits.has_limits:
        closes, held = state.bars["close"][0], accounts["quantity"].copy()
        after = held.copy()
        after[list(terms)] += [order.quantity for order in orders]
        costs = sum(trading_cost(o.quantity, closes.item(o.name), o.terms) for o in orders)
        ends = _Reach.of(after * closes, claims, len(universe.caps))
        equity, risk = state.equity.item(0, 1) - costs, None
        most = _most(limits, universe.caps, equity, ends)
        if (limit := limits.max_variance) < math.inf:
            risk = _Risk.of(universe, state.rows[0])
            end = after * closes @ risk.with_book(after * closes)
            risk = risk._replace(most=max(limit * equity**2, end) * (1 + 1e3 * ROUNDING))
        batches = _in_turn(orders, held, closes, claims, most, risk)
    return [{symbols[order.name]: _in_contracts(order) for order in own} for own in batches]


def _in_contracts(order: _Order) -> float:
    size = order.terms.multiplier
    return float(order.quantity if size == 1 else contracts(order.quantity, size))


def _most(limits: Limits, caps: np.ndarray, equity: float, ends: _Reach) -> _Reach:
    """The limits in cash, or where the book `ends` if that is past them."""
    equity = max(equity, 1e-100)
    shares = limits.max_gross, limits.max_net, limits.max_net, 1 - limits.min_cash, 1.0
    slack = 1e3 * ROUNDING * equity
    sizes = (max(share * equity, end) + slack for share, end in zip(shares, ends[:5], strict=True))
    groups = np.maximum(caps * equity, ends.groups) + slack
    return _Reach._make((*sizes, max(limits.max_names, ends.names), groups.tolist()))


def _in_turn(
    orders: list[_Order],
    held: np.ndarray,
    closes: np.ndarray,
    claims: np.ndarray,
    most: _Reach,
    risk: _Risk | None,
) -> list[list[_Order]]:
    def fitting(candidates: Sequence[_Order]) -> list[_Order]:
        reach, batch = _Reach.of(held * closes, claims, len(most.groups)), []
        risked = risk and _RiskReach(risk, held * closes)
        for order in candidates:
            k, quantity, forced = order[:3]
            traded = quantity * closes.item(k)
            further = reach.with_order(held.item(k) * closes.item(k), traded, order)
            fits = forced or (quantity and not further.passes(most, reach, order.group))
            if fits and (not risked or risked.takes(k, traded, forced)):
                reach = further
                batch.append(order)
        return batch

    def parts(share: float) -> list[_Order]:
        return [o._replace(quantity=whole_lots(share * o.quantity, o.terms)) for o in left]

    left = sorted(orders, key=lambda o: (not o.forced, o.quantity * held[o.name] >= 0))
    batches: list[list[_Order]] = []
    while left:
        batch = fitting(left)
        for share in PARTS:
            batch = batch or fitting(parts(share))
        batch = batch or left[:1]  # no part of any fits alone, so the first exit goes
        sent = {order.name: order.quantity for order in batch}
        for k, quantity in sent.items():
            rest = held[k] + quantity
            held[k] = rest if abs(rest) > ROUNDING * abs(quantity) else 0.0
        rests = [(order, order.quantity - sent.get(order.name, 0)) for order in left]
        left = [_Order(order.name, rest, *order[2:]) for order, rest in rests if rest]
        batches.append(batch)
    return batches
