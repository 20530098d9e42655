"""Decisions for accounts of their own, from callers' requests: the backtest's step, in one pass."""

import math
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY, iso_time
from rllib_masked_trading.live import last_bar
from rllib_masked_trading.live.partial_fills import Owed, reopen
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.ledger import reset_account
from rllib_masked_trading.market.rates import make_rates, take_in_units
from rllib_masked_trading.market.rules.blocking import CLIENT, rule_names
from rllib_masked_trading.market.tape import make_tape
from rllib_masked_trading.policy.decide import decision, step
from rllib_masked_trading.policy.decide.decision import Decision
from rllib_masked_trading.policy.request import inputs, recurrent_state, snapshot, snapshot_gaps
from rllib_masked_trading.policy.request.bar_window import Window
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.policy.request.observer import Sent
from rllib_masked_trading.policy.request.reconcile import reconcile

if TYPE_CHECKING:
    from rllib_masked_trading.policy.policy import Policy


class _Request(NamedTuple):
    """One that has been checked."""

    symbol: str | None
    window: Window
    context: object
    complete: Collection[str]
    allowed: np.ndarray | None
    state: np.ndarray
    account: tuple[float, ...]  # a row of ACCOUNT
    owed: Owed
    whole: snapshot.Whole


_Read = _Request | InputError


def act_many(policy: "Policy", requests: Iterable[object]) -> list[Decision | InputError]:
    read = _observed(policy, [_read(policy, request) for request in requests])
    read = [_fresh(policy, item) for item in read]  # now, since an old bar still counts in ranks
    sound = [item for item in read if isinstance(item, _Request)]
    answers = iter(_answer(policy, sound) if sound else ())
    return [item if isinstance(item, InputError) else next(answers) for item in read]


def _read(policy: "Policy", given: object) -> _Read:
    if policy.manifest.book:
        problem = "this policy trades a book; send all its names to act_book or POST /v1/book"
        return InputError("bars", problem)
    try:
        request = inputs.validated(inputs.REQUEST, given)
        symbol, seconds = request.get("symbol"), request.get("interval_seconds")
        account, mask = request.get("account"), request.get("action_mask")
        inputs.check_symbol(symbol, policy.manifest.account)
        account = None if account is None else snapshot.read_account(account)
        window = policy.observer.reader.read(
            request["bars"], symbol, seconds and round(seconds * 1e6)
        )
        if account and len(window.time):
            zone = policy.observer.reader.timezone
            last_bar.check_state(account, "account", window.time[-1], [window.sent], zone)
        is_new = account is None or (account["quantity"], account.get("bars_held")) == (0, 0)
        return _Request(
            symbol,
            window,
            request.get("context"),
            policy.complete_contexts(request.get("complete_context")),
            None if mask is None else inputs.read_mask(mask, len(policy.levels)),
            recurrent_state.read(policy, request.get("state"), is_new, window.sent),
            *_account(policy, account, symbol, window),
        )
    except InputError as error:
        return error


def _account(
    policy: "Policy", given: dict[str, Any] | None, symbol: str | None, window: Window
) -> tuple[tuple[float, ...], Owed, snapshot.Whole]:
    if given is None or not len(window.time):  # a symbol with no bars only stands in for a rank
        account = np.zeros(1, records.ACCOUNT)[0]
        reset_account(account, policy.manifest.account.cash)
        return account.item(), Owed(), snapshot.omitted(policy, [symbol])
    whole = snapshot.whole_account(policy, given, symbol, window.close, window.interval < DAY)
    return inputs.account_row(whole.state, policy.positions), Owed.of(whole.state), whole


def _observed(policy: "Policy", read: list[_Read]) -> list[_Read]:
    """Each request with its features, or why it has none."""
    if not (policy.manifest.features and policy.observer.can_fail):
        return read
    sound = {i: item for i, item in enumerate(read) if isinstance(item, _Request)}
    sent = [Sent(each.symbol, each.window, each.context, each.complete) for each in sound.values()]
    seen = policy.observer.observe(sent, refused=len(read) - len(sound))
    for (i, request), window in zip(sound.items(), seen, strict=True):
        read[i] = window if isinstance(window, InputError) else request._replace(window=window)
    return read


def _fresh(policy: "Policy", item: _Read) -> _Read:
    problem = isinstance(item, _Request) and policy.freshness.problem(item.window, policy.rules)
    return InputError("bars.timestamp", problem) if problem else item


def _answer(policy: "Policy", requests: list[_Request]) -> list[Decision | InputError]:
    bars, features, warnings = policy.observer.join([request.window for request in requests])
    intervals = np.array([request.window.interval for request in requests])
    symbols = [request.symbol for request in requests]
    scene = step.Scene(
        tape=make_tape(bars, policy.rules, intervals, policy.manifest.account.traded_prices),
        features=records.read_only(features),
        levels=policy.levels,
        terms=policy.terms,
        observation_size=policy.manifest.network.observation_size,
        rates=make_rates(bars, policy.costs, policy.terms, symbols=symbols),
    )
    accounts = np.array([request.account for request in requests], records.ACCOUNT)
    rows = bars.offsets[1:] - 1
    take_in_units(accounts, scene.terms, scene.rates, rows)
    reconcile(accounts, scene.tape, bars.offsets)
    lacking = {field: at for request in requests for field, at in request.whole.lacking.items()}
    function = snapshot.guarded(policy.mask_function, lacking)
    try:
        blocked = step.mask(scene, accounts, rows, function, bars.columns)
    except Exception as error:  # the user's function: find out whose input it fails on
        if not policy.mask_function:
            raise
        if len(requests) > 1:
            return [_answer(policy, [request])[0] for request in requests]
        if isinstance(error, InputError):
            return [error]
        failure = InputError("rules.mask_function", f"failed on this input: {error!r:.300}")
        failure.__cause__ = error
        return [failure]
    for i, request in enumerate(requests):
        if request.allowed is not None:
            blocked[i] |= CLIENT * ~request.allowed

    state = np.array([request.state for request in requests])

    def decide(these: np.ndarray) -> step.Decisions:
        return step.decide(policy.scorer, scene, these, rows, blocked == 0, state)

    unknown = [request.whole.unknown(request.symbol) for request in requests]
    closes = scene.tape["close"][rows]
    doubts = snapshot_gaps.doubts(
        policy, accounts, closes, unknown, lambda these: decide(these).action
    )
    made = decide(accounts)
    owing = [request.owed for request in requests]
    reopen(scene, accounts, rows, made.action, owing, function, bars.columns)
    orders = decision.plan_orders(scene, accounts, rows, made.action, decision.UNSIZED)
    columns = (
        scene.tape["time"][rows],
        blocked,
        made.action,
        made.gate,
        made.scores,
        made.values,
        orders,
        state,
    )
    lists = (column.tolist() for column in columns)
    results = [_decision(policy, *row) for row in zip(symbols, *lists, strict=True)]
    for i in np.flatnonzero(doubts):
        results[i] = snapshot_gaps.refusal(unknown[i], "LiveAccount")
    return [
        request.whole.told(result, own, scene.tape, row) if isinstance(result, Decision) else result
        for request, result, own, row in zip(requests, results, warnings, rows, strict=True)
    ]


def _decision(
    policy: "Policy",
    symbol: str | None,
    time: int,
    bits: list[int],
    action: int,
    gate: int,
    scores: list[float],
    values: list[float],
    order: list[float],
    state: list[float],
) -> Decision | InputError:
    if all(bits):
        rules = sorted({name for row in bits if not row & CLIENT for name in rule_names(row)})
        return InputError(
            "action_mask",
            f"every action that it allows is blocked, by {', '.join(rules)}; allow the "
            "present level and level 0, one of which is always legal",
        )
    if not math.isfinite(sum(values) + sum(state)):
        return InputError("state" if state else "bars", "the network gives NaN or infinity")
    q_values = values if policy.manifest.network.algorithm == "dqn" else None
    row = iso_time(time), bits, action, gate, scores, order, q_values
    kept = recurrent_state.stamped(policy, state, time)
    return decision.assemble(policy.positions, policy.fingerprint, symbol, *row, kept)
