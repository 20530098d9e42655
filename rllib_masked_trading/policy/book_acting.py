"""A book's decision from a caller's request: the backtest's step, on the names' latest bars."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rllib_masked_trading.data.bars import DAY, iso_time
from rllib_masked_trading.market import records
from rllib_masked_trading.market.book import book_at, room_of
from rllib_masked_trading.market.books import Books
from rllib_masked_trading.market.hooks import Hook
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.rates import make_rates, take_in_units
from rllib_masked_trading.market.rules import UNIVERSE
from rllib_masked_trading.market.tape import make_tape
from rllib_masked_trading.market.universe import make_universe
from rllib_masked_trading.policy import book_inputs, book_step, decision, inputs, snapshot
from rllib_masked_trading.policy.decision import Decision
from rllib_masked_trading.policy.inputs import InputError
from rllib_masked_trading.policy.observer import Joined
from rllib_masked_trading.policy.owed import Owed, reopen
from rllib_masked_trading.policy.reconcile import reconcile
from rllib_masked_trading.policy.step import Scene
from rllib_masked_trading.policy.window import Window

if TYPE_CHECKING:
    from rllib_masked_trading.policy.policy import Policy

SIZING_ROUNDS = 4  # each divides the error by about 1 / (cost × turnover)


@dataclass(frozen=True, slots=True)
class BookDecision:
    """A decision for each name that has a bar at `timestamp`, the latest in the request. Their
    orders are sized together. `skipped` says why each other name has none. `state` is a recurrent
    policy's memory, to be sent back with the next request; otherwise null."""

    timestamp: str
    decisions: dict[str, Decision]
    skipped: dict[str, str]
    fingerprint: str
    state: dict[str, list[float]] | None = field(default=None, repr=False)

    @property
    def targets(self) -> dict[str, float]:
        return {symbol: made.target for symbol, made in self.decisions.items()}


def act(policy: "Policy", given: object) -> BookDecision:
    if not (policy.manifest.book and policy.manifest.data):
        problem = "this policy trades no book; send each symbol to act or POST /v1/act"
        raise InputError("book", problem)
    request = inputs.validated(book_inputs.REQUEST, given)
    sent = book_inputs.by_symbol(request["bars"])
    book = request.get("book")
    flat = book_inputs.flat_book(policy.manifest.account.cash)
    book = flat if book is None else snapshot.read_book(book)
    windows, skipped = _observe(policy, sent, request.get("context"))
    book_inputs.check_held(book, windows, skipped)
    _check_fresh(policy, windows)
    joined, symbols = policy.observer.join(list(windows.values())), list(windows)
    closes = {symbol: window.close for symbol, window in windows.items()}
    whole = snapshot.whole_book(policy, book, closes, policy.manifest.data.interval < DAY)
    held = book_inputs.read_holdings(whole.state, symbols, policy.positions)
    function = snapshot.guarded(policy.mask_function, whole.lacking)
    books = _seat(policy, sent, tuple(symbols), joined, held, function)
    state = _read_state(request.get("state") or {}, symbols, policy.scorer.state_size)
    made = book_step.decide(policy.scorer, books, policy.manifest.network.observation_size, state)
    if not (np.isfinite(made.values).all() and np.isfinite(state).all()):
        raise InputError("state" if state.size else "bars", "the network gives NaN or infinity")

    absent = books.state.bars["absent"][0]
    for k in np.flatnonzero(absent):
        skipped[symbols[k]] = f"has had no bar since {iso_time(windows[symbols[k]].time[-1])}"
    present = np.flatnonzero(~absent)
    columns = (column[present] for column in (books.state.blocked[0], *made[:3]))
    orders = _plan_orders(books, present, made.action, held.owing)
    rows = zip(*(column.tolist() for column in (present, *columns, orders)), strict=True)
    decisions = {
        symbols[k]: decision.assemble(policy.positions, policy.fingerprint, symbols[k], *row)
        for k, *row in rows
    }
    tape, lasts = books.market.tape, books.state.rows[0]
    decisions = {
        symbol: whole.told(own, joined.warnings[k], tape, lasts[k])
        for k, (symbol, own) in zip(present, decisions.items(), strict=True)
    }
    memory = dict(zip(symbols, state.tolist(), strict=True)) if state.size else None
    now = iso_time(books.state.bars["time"][0, 0])
    return BookDecision(now, decisions, skipped, policy.fingerprint, memory)


def _observe(
    policy: "Policy", sent: Mapping[str, Any], context: object
) -> tuple[dict[str, Window], dict[str, str]]:
    """The windows of the names that have enough bars, and what the others lack."""
    try:
        seen = policy.observer.observe_symbols(sent, context)
    except InputError as error:  # whose field is SYMBOL.bars...
        symbol, _, rest = error.field.rpartition(".bars")
        raise InputError(f"bars.{symbol}{rest}", error.problem) from None
    windows, skipped = {}, {}
    for symbol, window in seen.items():
        if isinstance(window, Window):
            windows[symbol] = window
        elif isinstance(window, inputs.TooFewBarsError):
            skipped[symbol] = window.problem
        else:
            raise window
    if not windows:
        raise InputError("bars", f"no name has the last {policy.lookback} bars that it needs")
    return windows, skipped


def _check_fresh(policy: "Policy", windows: Mapping[str, Window]) -> None:
    """Of the latest bar alone: a name whose last is older gets no decision."""
    symbol = max(windows, key=lambda symbol: windows[symbol].time[-1])
    if problem := policy.freshness.problem(windows[symbol], policy.rules):
        raise InputError(f"bars.{symbol:.60}.timestamp", problem)


def _seat(
    policy: "Policy",
    sent: Mapping[str, Any],
    symbols: tuple[str, ...],
    joined: Joined,
    held: book_inputs.Holdings,
    mask_function: Hook | None,
) -> Books:
    """The caller's book, at the close of the latest bar."""
    manifest, settings = policy.manifest, policy.manifest.book
    assert manifest.data and settings
    if settings.max_group is not None:
        groups = {s: book_inputs.group_of(s, sent[s], settings) for s in symbols}
        settings = settings.model_copy(update={"groups": groups})
    bars, features, _ = joined
    bars, rows = replace(bars, symbols=symbols), bars.offsets[1:] - 1
    intervals = np.full(len(rows), manifest.data.interval)
    tape = make_tape(bars, manifest.rules, intervals, manifest.account.traded_prices)
    tape["leave"][rows[[not book_inputs.is_member(s, sent[s]) for s in symbols]]] |= UNIVERSE
    universe = make_universe(bars, np.stack([rows, rows], 1), intervals, settings, manifest.account)
    rates = make_rates(bars, policy.costs, policy.terms)
    arrays = tape, features, policy.levels, policy.terms
    market = Market.of_book(*arrays, universe, mask_function, bars.columns, rates)

    accounts, targets = held.accounts, held.targets
    take_in_units(accounts, policy.terms, rates, rows)
    values = accounts["quantity"] * tape["close"][rows]
    accounts["others"] = values.sum() - values
    reconcile(accounts, tape, bars.offsets)
    books = Books(market, 1, np.random.SeedSequence(0))
    state = books.state
    state.episode["row"], state.rows[0] = len(universe.times) - 1, rows
    state.accounts[0], state.targets[0] = accounts, targets
    try:
        books.resume()
    except Exception as error:
        if not mask_function or isinstance(error, InputError):
            raise
        raise InputError("rules.mask_function", f"failed on this input: {error!r:.300}") from error
    return books


def _read_state(given: Mapping[str, Any], symbols: Sequence[str], size: int) -> np.ndarray:
    if given and not size:
        raise InputError("state", "this policy is not recurrent, so it has none; leave it out")
    state = np.zeros((len(symbols), size), np.float32)
    for k, symbol in enumerate(symbols):
        if given.get(symbol) is not None:
            state[k] = inputs.read_floats(f"state.{symbol:.60}", given[symbol], size)
    return state


def _plan_orders(
    books: Books, present: np.ndarray, actions: np.ndarray, owing: Sequence[Owed]
) -> np.ndarray:
    """As `decision.plan_orders`, with each sized after the costs of the others."""
    market, rows = books.market, books.state.rows[0, present]
    features, closes = records.read_only(market.features), market.tape["close"][rows]
    scene = Scene(market.tape, features, market.levels, market.terms, 0, market.rates)
    book = book_at(books.state, 0)
    owing = [
        Owed() if absent else owed for owed, absent in zip(owing, book.bars["absent"], strict=True)
    ]
    function, room = market.mask_function, room_of(book, market.book_arrays())
    reopen(scene, book.accounts, book.rows, actions, owing, function, market.columns, room)
    before, costs = book.accounts[present], np.zeros(len(present))
    for _ in range(SIZING_ROUNDS):
        after = before.copy()
        after["others"] -= costs.sum() - costs
        orders = decision.plan_orders(scene, after, rows, actions[present])
        costs = before["cash"] - after["cash"] + (before["quantity"] - after["quantity"]) * closes
    return orders
