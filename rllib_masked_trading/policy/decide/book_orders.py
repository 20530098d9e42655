"""A book's orders: sized together, and cut back to its limits as a backtest's next open would."""

import math
from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.live.partial_fills import Owed, reopen
from rllib_masked_trading.market.kernel import records, sessions
from rllib_masked_trading.market.rules import cuts
from rllib_masked_trading.market.rules.blocking import NAMES
from rllib_masked_trading.market.rules.limits import Room
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.sim.joint_mask import flat_action, take
from rllib_masked_trading.market.sim.timeline import book_at, room_of
from rllib_masked_trading.policy.decide.decision import UNSIZED, plan_orders
from rllib_masked_trading.policy.decide.step import Decisions, Scene

SIZING_ROUNDS = 4  # each divides the error by about 1 / (cost × turnover)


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
            take(book, market.arrays(), room, k, 0.0)
            book.blocked[k] |= NAMES
            made.action[k], book.blocked[k, flat] = flat, 0
            made.scores[k] = book.blocked[k] == 0


def plan(
    books: Books, present: np.ndarray, actions: np.ndarray, owing: Sequence[Owed]
) -> np.ndarray:
    """As `plan_orders`, for the names that are `present`."""
    market, book = books.market, book_at(books.state, 0)
    features = records.read_only(market.features)
    scene = Scene(market.tape, features, market.levels, market.terms, 0, market.rates)
    owing = [
        Owed() if absent else owed for owed, absent in zip(owing, book.bars["absent"], strict=True)
    ]
    function, room = market.mask_function, room_of(book, market.book_arrays())
    reopen(scene, book.accounts, book.rows, actions, owing, function, market.columns, room)
    before, rows = book.accounts[present], book.rows[present]
    closes, costs = market.tape["close"][rows], np.zeros(len(present))
    for _ in range(SIZING_ROUNDS):
        after = before.copy()
        after["others"] -= costs.sum() - costs
        orders = plan_orders(scene, after, rows, actions[present], UNSIZED)
        costs = before["cash"] - after["cash"] + (before["quantity"] - after["quantity"]) * closes
    if not room.limits[0].has_limits or market.terms["limit_tolerance"][0] == math.inf:
        return orders

    accounts, bars, fills = _at_next_open(book.accounts, book.bars, present, after, costs)
    _plan_cuts(accounts, bars, book.terms, fills, room)
    trades = fills["pending"] | (fills["cut"] != cuts.NO_CUT)
    sized = np.where(trades, fills["order_quantity"], accounts["quantity"])
    return plan_orders(scene, before, rows, actions[present], sized[present])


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
def _plan_cuts(
    accounts: np.ndarray, bars: np.ndarray, terms: np.ndarray, fills: np.ndarray, room: Room
) -> None:
    cuts.plan_cuts(accounts, bars, terms, fills, room, sessions.TOGETHER, 0.0)  # type: ignore[arg-type]
