"""The orders that follow from decisions: a book's are sized together, and cut back to its limits
as a backtest's next open would."""

import math
from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.market.kernel import exits, ledger, records, sessions
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.records import TERMS, Account, Bar, Terms
from rllib_masked_trading.market.orders import OWED, REASONS, Order
from rllib_masked_trading.market.partial_fills import resizes
from rllib_masked_trading.market.rates import WHOLE
from rllib_masked_trading.market.rules import cuts, hooks, limits
from rllib_masked_trading.market.rules.blocking import NAMES, exchange_rules
from rllib_masked_trading.market.rules.limits import Room
from rllib_masked_trading.market.settings import RuleSettings
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.sim.plan import flat_action, take
from rllib_masked_trading.market.sim.timeline import book_at, room_of
from rllib_masked_trading.policy.decide.step import Decisions
from rllib_masked_trading.policy.request.holdings import Held

SIZING_ROUNDS = 4  # each divides the error by about 1 / (cost × turnover)
Planned = tuple[float, float, float, int]  # as in _PLAN
_UNSIZED = np.zeros(0)
_REASONS = (*REASONS, OWED)
_OWED, _CUT = len(REASONS), len(exits.EXITS) - 1  # a cut's reason is at _CUT + its index in CUTS
_PLAN = np.dtype([("traded", float), ("stop", float), ("profit", float), ("reason", int)])


def shed_names(books: Books, made: Decisions) -> None:
    """After the turns, the weakest names leave if more than `max_names` are held and would stay.
    No backtest gets there, but a broker that fills an entry and not its exit does."""
    book, market = book_at(books.state, 0), books.market
    room, flat = room_of(book, market.book_arrays()), flat_action(market.levels)
    stays = (book.accounts["quantity"] != 0) & (book.targets != 0) & ~_is_due(book.accounts)
    excess = stays.sum() - room.limits[0].max_names
    if excess > 0 and market.terms["limit_tolerance"][0] < math.inf:
        free = stays & ~book.bars["absent"] & (book.own[:, flat] == 0)
        for k in book.turns[free[book.turns]][-int(excess) :]:
            take(book, room, k, 0.0)
            book.blocked[k] |= NAMES
            made.action[k], book.blocked[k, flat] = flat, 0
            made.scores[k] = book.blocked[k] == 0


def plan(books: Books, actions: np.ndarray, held: Sequence[Held]) -> list[Planned]:
    """For each name. One with no bar now trades nothing. Separate accounts are left as filled."""
    market, state = books.market, books.state
    arrays = market.tape, market.levels, market.terms, market.rates
    accounts, rows = state.accounts.ravel(), state.rows.ravel()
    if not market.universe:
        resized = _resized(books, actions, held, None)
        return _orders(*arrays, accounts, rows, actions, resized, _UNSIZED).tolist()

    book = book_at(state, 0)
    orders: np.ndarray = np.zeros(len(rows), _PLAN)
    room, present = room_of(book, market.book_arrays()), np.flatnonzero(~book.bars["absent"])
    chosen = rows[present], actions[present], _resized(books, actions, held, room)[present]
    before, closes, costs = accounts[present], book.bars["close"][present], np.zeros(len(present))
    for _ in range(SIZING_ROUNDS):
        after = before.copy()
        after["others"] -= costs.sum() - costs
        orders[present] = _orders(*arrays, after, *chosen, _UNSIZED)
        costs = before["cash"] - after["cash"] + (before["quantity"] - after["quantity"]) * closes
    if room.limits[0].has_limits and market.terms["limit_tolerance"][0] < math.inf:
        accounts, bars, fills = _at_next_open(accounts, book.bars, present, after, costs)
        _plan_cuts(accounts, bars, book.terms, fills, room)
        cut = fills["cut"] != cuts.NO_CUT
        sized = np.where(fills["pending"] | cut, fills["order_quantity"], accounts["quantity"])
        orders[present] = _orders(*arrays, before, *chosen, sized[present])
        orders["reason"][cut] = _CUT + fills["cut"][cut]
    return orders.tolist()


def as_order(planned: Planned, symbol: str | None, target: float, rules: RuleSettings) -> Order:
    traded, stop, profit, reason = planned
    reason = reason if traded else 0
    is_exit, name = 0 < reason <= _CUT, _REASONS[reason]
    if reason == _CUT + cuts.LEVERAGE and not rules.max_real_leverage:
        name = "max_leverage"
    return Order.of(symbol, traded, 0.0 if is_exit else target, name, stop, profit)


def _resized(
    books: Books, actions: np.ndarray, held: Sequence[Held], room: Room | None
) -> np.ndarray:
    """Whether each name's hold orders what a broker left unfilled, as far as the rules allow. In a
    book each takes the `room` that the decisions left."""
    resized = np.zeros(len(held), bool)
    if not any(name.owed for name in held):
        return resized
    market, accounts, rows = books.market, books.state.accounts.ravel(), books.state.rows.ravel()
    banned = np.zeros((len(rows), len(market.levels)), bool)
    if market.mask_function:
        every = np.ones(books.state.rows.shape, bool)
        banned = hooks.bans(market.mask_function, market.closes(books.state, every), market.levels)
    for k, (_, _, owed, tolerance, _) in enumerate(held):
        account, level = accounts[k], market.levels[actions[k]]
        bar = books.state.bars[0, k] if room else market.tape[rows[k]]
        terms = terms_at(market.terms, market.rates, rows[k], np.empty(1, TERMS), 0)
        if not resizes(account, bar, level, terms, owed, tolerance):
            continue
        quantity = ledger.sized_quantity(account, bar.close, level.value, terms)
        if not banned[k, actions[k]] or ledger.is_exit(account, level.value, quantity):
            resized[k] = not room or _takes_room(room, k, account, bar, terms)
    return resized


def _takes_room(room: Room, k: int, account: Account, bar: Bar, terms: Terms) -> bool:
    if not room.limits[0].has_limits:
        return True
    tally = room.claims, room.total, room.groups, room.past
    before = [part.copy() for part in tally]
    limits.count(room, room.claims[k], -1)
    limits.claim_order(room.claims[k], account, bar, account.level, True, terms)
    limits.count(room, room.claims[k], 1)
    if not limits.breaches(room):
        return True
    for part, was in zip(tally, before, strict=True):
        part[:] = was
    return False


def _at_next_open(
    held: np.ndarray, last: np.ndarray, present: np.ndarray, after: np.ndarray, costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The accounts, bars and pending orders that `plan_cuts` would meet if no price moved. The
    exits that are due come before it."""
    accounts, bars, fills = held.copy(), last.copy(), np.zeros(len(held), records.FILLS)
    bars["open"], bars["can_trade"] = bars["close"], bars["can_order"]
    accounts["bought_today"] *= bars["ends_today"]
    gone = _is_due(held[present]) & (after["quantity"] == 0)
    accounts["quantity"][present[gone]] = 0
    accounts["others"] += (held["quantity"] - accounts["quantity"]) * bars["close"]
    accounts["others"] -= costs[gone].sum()
    fills["order_quantity"][present] = after["quantity"]
    fills["pending"][present] = after["quantity"] != accounts["quantity"][present]
    return accounts, bars, fills


def _is_due(accounts: np.ndarray) -> np.ndarray:
    return accounts["exit_due"] != 0


@compiled
def _orders(
    tape: np.ndarray,
    levels: np.ndarray,
    all_terms: np.ndarray,
    rates: np.ndarray,
    accounts: np.ndarray,
    rows: np.ndarray,
    actions: np.ndarray,
    resized: np.ndarray,
    sized: np.ndarray,
) -> np.ndarray:
    """A _PLAN for each. Leaves `accounts` as their orders would.

    `sized` has the quantity that each is to hold, where a book has settled that; or is empty.
    """
    orders, spare = np.zeros(len(rows), _PLAN), np.empty(1, TERMS)
    for i, row in enumerate(rows):
        terms, order = terms_at(all_terms, rates, row, spare, 0), orders[i]
        account, bar, level = accounts[i], tape[row], levels[actions[i]].value
        quantity = account.quantity
        if account.exit_due and not exchange_rules(account, bar, 0.0, terms):
            quantity, order["reason"] = 0.0, account.exit_due
        elif level != account.level or resized[i]:
            quantity = ledger.sized_quantity(account, bar.close, level, terms)
            order["reason"] = _OWED * resized[i]
        elif terms.max_real_leverage < math.inf:
            cut = cuts.cut_quantity(account, bar.close, terms)
            if not exchange_rules(account, bar, cut, terms):
                quantity, order["reason"] = cut, _CUT + cuts.LEVERAGE
        if len(sized):
            quantity = sized[i]
        if quantity != account.quantity:
            traded = ledger.trade(account, quantity, bar.close, level, terms)[0]
            order["traded"] = count = traded / terms.multiplier
            if terms.multiplier != 1 and abs(count - round(count)) <= WHOLE * abs(count):
                order["traded"] = round(count)
        if account.quantity != 0:
            order["stop"] = exits.stop_price(account, terms)[0]
            order["profit"] = exits.target_price(account, terms) if terms.take_profit > 0 else 0.0
    return orders


@compiled
def _plan_cuts(
    accounts: np.ndarray, bars: np.ndarray, terms: np.ndarray, fills: np.ndarray, room: Room
) -> None:
    cuts.plan_cuts(accounts, bars, terms, fills, room, sessions.TOGETHER, 0.0)  # type: ignore[arg-type]
