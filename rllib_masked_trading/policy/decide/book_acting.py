"""A book's decision from a caller's request: the backtest's step, on the names' latest bars."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rllib_masked_trading.data.bars import DAY, iso_time
from rllib_masked_trading.live import last_bar
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.rates import make_rates, take_in_units
from rllib_masked_trading.market.rules.blocking import UNIVERSE
from rllib_masked_trading.market.rules.hooks import Hook
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.tape import make_tape
from rllib_masked_trading.market.universe import make_universe
from rllib_masked_trading.policy.decide import book_orders, book_step, decision
from rllib_masked_trading.policy.decide import order_batches as batches
from rllib_masked_trading.policy.decide.decision import Decision
from rllib_masked_trading.policy.decide.step import Decisions
from rllib_masked_trading.policy.request import (
    book_inputs,
    completeness,
    inputs,
    recurrent_state,
    snapshot,
    snapshot_gaps,
)
from rllib_masked_trading.policy.request.bar_window import Window
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.policy.request.observer import Joined
from rllib_masked_trading.policy.request.reconcile import reconcile

if TYPE_CHECKING:
    from rllib_masked_trading.policy.policy import Policy


@dataclass(frozen=True, slots=True)
class BookDecision:
    """A decision for each name that has a bar at `timestamp`, the latest in the request. Their
    orders are sized together. `skipped` says why each other name has none. `state` is a recurrent
    policy's memory, to be sent back with the next request; otherwise null.

    `batches` has the same orders as quantities by name, negative for a sale. Send a batch only
    once all before it have filled. Then no limit is broken, whichever of its orders fill.
    """

    timestamp: str
    decisions: dict[str, Decision]
    batches: list[dict[str, float]]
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
    omitted = snapshot.omitted(policy, sent) if request.get("book") is None else None
    book = omitted.state if omitted else snapshot.read_book(request["book"])
    read = policy.observer.read_symbols(sent)
    windows, skipped = _observe(policy, read, request)
    book_inputs.check_held(book, windows, skipped)
    if policy.checks_requests:
        _check_whole(policy, {s: own.sent for s, own in read.items()}, book, request)
    _check_fresh(policy, windows)
    joined, symbols = policy.observer.join(list(windows.values())), list(windows)
    closes = {symbol: window.close for symbol, window in windows.items()}
    intraday = policy.manifest.data.interval < DAY
    whole = omitted or snapshot.whole_book(policy, book, closes, intraday)
    held = book_inputs.read_holdings(whole.state, symbols, policy.positions)
    function = snapshot.guarded(policy.mask_function, whole.lacking)
    books = _seat(policy, sent, tuple(symbols), joined, held, function)
    times = {symbol: window.sent for symbol, window in windows.items()}
    state = recurrent_state.read_book(
        policy, request.get("state"), bool(omitted or book.get("new")), times
    )
    made = _decide(policy, books, state, [whole.unknown(symbol) for symbol in symbols])
    if not (np.isfinite(made.values).all() and np.isfinite(state).all()):
        raise InputError("state" if state.size else "bars", "the network gives NaN or infinity")

    absent = books.state.bars["absent"][0]
    for k in np.flatnonzero(absent):
        skipped[symbols[k]] = f"has had no bar since {iso_time(windows[symbols[k]].time[-1])}"
    present = np.flatnonzero(~absent)
    columns = (column[present] for column in (books.state.blocked[0], *made[:3]))
    now = int(books.state.bars["time"][0, 0])
    before = books.state.accounts[0].copy()
    orders = book_orders.plan(books, present, made.action, held.owing)
    rows = zip(*(column.tolist() for column in (present, *columns, orders)), strict=True)
    timestamp, positions, fingerprint = iso_time(now), policy.positions, policy.fingerprint
    decisions = {
        symbols[k]: decision.assemble(positions, fingerprint, symbols[k], timestamp, *row)
        for k, *row in rows
    }
    tape, lasts = books.market.tape, books.state.rows[0]
    decisions = {
        symbol: whole.told(own, joined.warnings[k], tape, lasts[k])
        for k, (symbol, own) in zip(present, decisions.items(), strict=True)
    }
    in_turn = batches.of_book(books, before, symbols, decisions)
    each = zip(symbols, state.tolist(), strict=True)
    kept = {
        s: stamped
        for s, own in each
        if (stamped := recurrent_state.stamped(policy, own, now, len(state)))
    }
    return BookDecision(timestamp, decisions, in_turn, skipped, fingerprint, kept or None)


def _observe(
    policy: "Policy", read: Mapping[str, Window], request: Mapping[str, Any]
) -> tuple[dict[str, Window], dict[str, str]]:
    """The windows of the names that have enough bars, and what the others lack."""
    complete = policy.complete_contexts(request.get("complete_context"))
    seen = policy.observer.observe_symbols(read, request.get("context"), complete)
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


def _check_whole(
    policy: "Policy",
    times: Mapping[str, np.ndarray],
    book: Mapping[str, Any],
    request: Mapping[str, Any],
) -> None:
    """That the book is of the latest bar, and that no name is missing."""
    assert policy.manifest.data
    now = max(int(time[-1]) for time in times.values() if len(time))
    booked = [times[symbol] for symbol in book.get("present", ()) if symbol in times]
    last_bar.check_state(book, "book", now, booked, policy.observer.reader.timezone)
    listings = policy.manifest.data.timetables.names
    completeness.check_names(times, book, listings, request.get("universe"), policy.lookback)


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


def _decide(
    policy: "Policy", books: Books, state: np.ndarray, unknown: Sequence[snapshot_gaps.Unknown]
) -> Decisions:
    def decide(accounts: np.ndarray) -> Decisions:
        books.state.accounts[0] = accounts
        size = policy.manifest.network.observation_size
        return book_step.decide(policy.scorer, books, size, state)

    accounts, closes = books.state.accounts[0].copy(), books.state.bars["close"][0]
    doubts = snapshot_gaps.doubts(
        policy, accounts, closes, unknown, lambda these: decide(these).action
    )
    if doubts.any():  # a name's own guess, or else one that took its room
        causes = [unknown[k] for k in np.argsort(~doubts, kind="stable")]
        raise snapshot_gaps.refusal(next(filter(None, causes)), "LiveBook")
    made = decide(accounts)
    book_orders.shed_names(books, made)
    return made
