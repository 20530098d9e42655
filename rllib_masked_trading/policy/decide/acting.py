"""From checked requests to decisions and orders, by the backtest's own step.

Separate accounts are books of one name. Every list and array here has a row for each name.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from operator import not_
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import Bars, iso_time
from rllib_masked_trading.market.kernel.records import ACCOUNT, Bar, no_rates
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.orders import Order
from rllib_masked_trading.market.rates import futures_held, make_rates, take_in_units
from rllib_masked_trading.market.rules.blocking import CLIENT, UNIVERSE, WANT_FLAT, rule_names
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.tape import make_tape
from rllib_masked_trading.market.universe import make_universe
from rllib_masked_trading.policy.decide import decision, order_batches, orders, step
from rllib_masked_trading.policy.decide.decision import BookDecision, Decision
from rllib_masked_trading.policy.decide.orders import Planned
from rllib_masked_trading.policy.request import recurrent_state, snapshot, snapshot_gaps
from rllib_masked_trading.policy.request.checker import Name, check_accounts, check_book
from rllib_masked_trading.policy.request.inputs import InputError, Where, field_of
from rllib_masked_trading.policy.request.loaded import LoadedPolicy
from rllib_masked_trading.policy.request.reconcile import reconcile

Result = Decision | InputError
_timestamp = lru_cache(64)(iso_time)  # the names of a request share theirs


class _Answered(NamedTuple):
    books: Books
    results: list[Result]
    memory: np.ndarray


def act_many(policy: LoadedPolicy, requests: Iterable[object]) -> list[Result]:
    checked = check_accounts(policy, requests)
    sound = [name for name in checked if isinstance(name, Name)]
    results = iter(_each_alone(policy, sound) if sound else ())
    return [name if isinstance(name, InputError) else next(results) for name in checked]


def _each_alone(policy: LoadedPolicy, names: Sequence[Name]) -> list[Result]:
    try:
        books, results, _ = _answer(policy, "account", names)
    except InputError as error:  # of the user's mask function: find out whose input it fails on
        return [error] if len(names) == 1 else [_each_alone(policy, [n])[0] for n in names]
    if len(names) == 1:
        policy.spare_books.append(books.state)
    return results


def act_book(policy: LoadedPolicy, request: object) -> BookDecision:
    names, skipped = check_book(policy, request)
    books, results, memory = _answer(policy, "book", names)
    bars, decisions, state = books.state.bars[0], {}, {}
    now, absent = int(bars["time"][0]), bars["absent"].tolist()
    for name, result, own, waits in zip(names, results, memory.tolist(), absent, strict=True):
        if isinstance(result, InputError):
            raise result
        if waits:
            skipped[name.symbol] = f"has had no bar since {result.timestamp}"
        else:
            decisions[name.symbol] = result
        if stamped := recurrent_state.stamped(policy, own, now, len(names)):
            state[name.symbol] = stamped
    batches = order_batches.of_book(books, [name.symbol for name in names], decisions)
    fingerprint = policy.fingerprint
    return BookDecision(_timestamp(now), decisions, batches, skipped, fingerprint, state or None)


def _answer(policy: LoadedPolicy, where: Where, names: Sequence[Name]) -> _Answered:
    bars, features, warnings = policy.observer.join([name.window for name in names])
    books = _seat(policy, names, bars, features)
    faults = _apply_masks(where, names, books)
    memory = np.array([name.memory for name in names])
    faults = _doubts(policy, where, names, books) | faults
    made = step.decide(policy.scorer, books, policy.manifest.network.observation_size, memory)
    if books.market.universe:
        orders.shed_names(books, made)
    planned = orders.plan(books, made.action, [name.held for name in names])

    positions, rules = policy.positions, policy.rules
    has_q = policy.manifest.network.algorithm == "dqn"
    columns = books.state.blocked.reshape(len(names), -1), *made, memory
    rows = zip(names, planned, *(column.tolist() for column in columns), strict=True)
    results: list[Result] = []
    for k, (name, order, bits, action, gate, scores, values, kept) in enumerate(rows):
        if not math.isfinite(sum(values) + sum(kept)):
            problem = "the network gives NaN or infinity"
            faults.setdefault(k, InputError("state" if kept else "bars", problem))
        time, target, guess = name.window.time.item(-1), float(positions[action]), name.guess
        if guess and (guess.tolerance or guess.dust):
            order = _from_held(order, target, guess, books.market.tape[bars.offsets[k + 1] - 1])
        placed = orders.as_order(order, name.symbol, target, rules)
        result = faults.get(k) or Decision(
            action=action,
            action_mask=list(map(not_, bits)),
            scores=scores,
            confidence=max(scores),
            q_values=values if has_q else None,
            fingerprint=policy.fingerprint,
            target=target,
            gate=step.GATES[gate],  # type: ignore[arg-type]
            blocked=list(decision.blocked(positions, *bits)),
            order=_in_contract(placed, name) if name.window.contract else placed,
            symbol=name.symbol,
            timestamp=_timestamp(time),
            state=recurrent_state.stamped(policy, kept, time, 1) if where == "account" else None,
            warnings=warnings[k] + guess.warnings if guess else warnings[k],
            assumed=guess.assumed if guess else {},
        )
        results.append(result)
    return _Answered(books, results, memory)


def _seat(policy: LoadedPolicy, names: Sequence[Name], bars: Bars, features: np.ndarray) -> Books:
    """The caller's book or accounts, at the close of the latest bar, with their own masks."""
    manifest, rows, universe = policy.manifest, bars.offsets[1:] - 1, None
    symbols = tuple(name.symbol for name in names)
    intervals = np.array([name.window.interval for name in names])
    tape = make_tape(bars, manifest.rules, intervals, manifest.account.traded_prices)
    rates = no_rates()
    if policy.terms_vary:
        rates = make_rates(bars, policy.costs, policy.terms, symbols=symbols)
    if book := manifest.book:
        if book.max_group is not None:
            book = book.model_copy(update={"groups": {name.symbol: name.group for name in names}})
        named, periods = replace(bars, symbols=symbols), np.stack([rows, rows], 1)
        universe = make_universe(named, periods, intervals, book, manifest.account)
        tape["leave"][rows[[not name.is_member for name in names]]] |= UNIVERSE
    function = policy.mask_function and snapshot.guarded(
        policy.mask_function, {field: at for name in names for field, at in name.lacking.items()}
    )
    arrays = tape, features, policy.levels, policy.terms
    market = Market.of_book(*arrays, universe, function, bars.columns, rates)
    spare = None
    if len(names) == 1 and not universe:
        with suppress(IndexError):
            spare = policy.spare_books.pop()
    books = Books(market, len(names) // market.names, state=spare)
    state, accounts = books.state, books.state.accounts.ravel()
    state.rows.ravel()[:] = rows
    for k, name in enumerate(names):
        accounts[k] = name.held.account
    state.targets.ravel()[:] = [name.held.target for name in names]
    take_in_units(accounts, policy.terms, rates, rows)
    if bars.futures:
        futures = futures_held(accounts, tape, policy.terms, rates, rows)
        accounts["cash"] -= futures.sum() if universe else futures
    if universe:
        state.episode["row"] = len(universe.times) - 1
        values = accounts["quantity"] * tape["close"][rows]
        accounts["others"] = values.sum() - values
    reconcile(accounts, tape, bars.offsets)
    try:
        books.resume()
    except Exception as error:
        if not function or isinstance(error, InputError):
            raise
        raise InputError("rules.mask_function", f"failed on this input: {error!r:.300}") from error
    return books


def _apply_masks(where: Where, names: Sequence[Name], books: Books) -> dict[int, InputError]:
    """Add the callers' masks to the rules'. One that may leave no action is a fault instead.

    A book's limits can take any action from a name but its hold and its exit.
    """
    faults = {}
    for k, name in enumerate(names):
        if name.allowed is None or (where == "book" and books.state.bars["absent"][0, k]):
            continue
        own, levels = books.state.own.reshape(len(names), -1)[k], books.market.levels["value"]
        counts, kind = name.allowed, "action"
        if where == "book":
            stays = np.isin(levels, (0, books.state.accounts["level"][0, k]))
            counts, kind = counts & stays, "hold or exit"
        if (own[counts] == 0).any():
            own |= CLIENT * ~name.allowed
            continue
        rules = ", ".join(sorted({rule for bits in own[counts] for rule in rule_names(bits)}))
        found = f"every {kind} that it allows is blocked, by {rules}"
        faults[k] = InputError(
            field_of(where, "action_mask", name.symbol),
            f"{found if rules else 'it allows only orders that the book may have no room for'}; "
            "allow the present level and level 0, one of which is always legal",
        )
    return faults


def _doubts(
    policy: LoadedPolicy, where: Where, names: Sequence[Name], books: Books
) -> dict[int, InputError]:
    """A fault for each name whose action rests on what a snapshot left out."""
    unknown = [name.guess.unknown if name.guess else {} for name in names]
    if not (any(unknown) and policy.checks_requests):
        return {}
    seated, size = books.state.accounts.ravel(), policy.manifest.network.observation_size
    accounts, closes = seated.copy(), books.market.tape["close"][books.state.rows.ravel()]

    def decide(these: np.ndarray) -> np.ndarray:
        seated[:] = these
        return step.decide(policy.scorer, books, size, np.zeros((len(names), 0), np.float32)).action

    doubted = np.flatnonzero(snapshot_gaps.doubts(policy, accounts, closes, unknown, decide))
    seated[:] = accounts
    # Its own guess, or else one that took its room.
    other = next(filter(None, [*(unknown[k] for k in doubted), *unknown]))
    return {k: snapshot_gaps.refusal(unknown[k] or other, where) for k in doubted.tolist()}


def _in_contract(order: Order, name: Name) -> Order:
    """A position that names no contract is taken to be in that of the bar before the last."""
    window, (account,) = name.window, np.array([name.held.account], ACCOUNT)
    held_in = name.held.contract or window.earlier_contract or window.contract
    return order.in_contract(
        window.contract, float(account.quantity), held_in, float(account.level)
    )


def _from_held(order: Planned, target: float, guess: snapshot.Guess, bar: Bar) -> Planned:
    """A snapshot's order, from the quantity that is really held at the close of `bar`."""
    if traded := order[0]:
        near = abs(traded) <= guess.tolerance * abs(guess.quantity + traded)
        return 0.0 if near and target != guess.level else traded - guess.dust, *order[1:]
    if guess.dust and bar.leave & WANT_FLAT:  # a rule that wants it flat leaves no dust
        can_leave = bar.can_order and (bar.can_sell if guess.dust > 0 else bar.can_buy)
        return (-guess.dust, 0, 0, 0) if can_leave else order
    return order
