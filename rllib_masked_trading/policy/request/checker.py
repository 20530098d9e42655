"""From a caller's request to checked names, ready to decide. An account is a book of one name."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.policy.request import holdings, inputs, recurrent_state, snapshot
from rllib_masked_trading.policy.request.bar_window import Window
from rllib_masked_trading.policy.request.inputs import InputError, Where, field_of, validated
from rllib_masked_trading.policy.request.last_bar import check_state
from rllib_masked_trading.policy.request.loaded import LoadedPolicy
from rllib_masked_trading.policy.request.names import by_symbol, check_names, group_of, is_member
from rllib_masked_trading.policy.request.observer import Sent


class Name(NamedTuple):
    """One name of a request."""

    symbol: Any  # an account's may be None
    window: Window
    held: holdings.Held
    allowed: np.ndarray | None  # by the caller's own mask
    memory: np.ndarray  # of a recurrent network
    guess: snapshot.Guess | None  # how its part of a snapshot was completed
    lacking: Mapping[str, str]  # as in `snapshot.Whole`
    is_member: bool = True  # of a book's universe
    group: str | None = None  # in a book with `max_group`


def check_accounts(policy: LoadedPolicy, requests: Iterable[object]) -> list[Name | InputError]:
    """Each request's one name, or why it cannot be decided."""
    results: list[Name | InputError] = []
    sound: dict[int, tuple[Name, Sent]] = {}
    for i, request in enumerate(requests):
        try:
            sound[i] = _check_account(policy, request)
            results.append(sound[i][0])
        except InputError as error:
            results.append(error)
    if sound and policy.observer.can_fail:
        seen = policy.observer.observe([s for _, s in sound.values()], len(results) - len(sound))
        for (i, (name, _)), window in zip(sound.items(), seen, strict=True):
            results[i] = window if isinstance(window, InputError) else name._replace(window=window)
    for i, own in enumerate(results):  # only now, since an old bar still counts in ranks
        if isinstance(own, Name):
            results[i] = _staleness(policy, "account", own.symbol, own.window) or own
    return results


def _check_account(policy: LoadedPolicy, given: object) -> tuple[Name, Sent]:
    if policy.manifest.book:
        problem = "this policy trades a book; send all its names to act_book or POST /v1/book"
        raise InputError("bars", problem)
    request = validated(inputs.ACT_REQUEST, given)
    symbol, seconds = request.get("symbol"), request.get("interval_seconds")
    inputs.check_symbol(symbol, policy.manifest.account)
    account, reader = request.get("account"), policy.observer.reader
    book = None if account is None else snapshot.read_account(account, symbol)
    window = reader.read(request["bars"], symbol, seconds and round(seconds * 1e6))
    if book and len(window.time):
        check_state(book, "account", window.time[-1], [window.sent], reader.timezone)
        own = book["names"][symbol]
        book["new"] = (own["quantity"], own.get("bars_held")) == (0, 0)
    else:  # a symbol with no bars only stands in for a rank
        book = None
    complete = policy.complete_contexts(request.get("complete_context"))
    masks = {symbol: request.get("action_mask")}
    (name,) = _names(policy, "account", {symbol: window}, book, masks, request.get("state"))
    return name, Sent(symbol, window, request.get("context"), complete)


def check_book(policy: LoadedPolicy, given: object) -> tuple[list[Name], dict[str, str]]:
    """The names that have enough bars, and what each of the others lacks."""
    settings, data = policy.manifest.book, policy.manifest.data
    if not (settings and data):
        problem = "this policy trades no book; send each symbol to act or POST /v1/act"
        raise InputError("book", problem)
    request = validated(inputs.BOOK_REQUEST, given)
    sent = by_symbol(request["bars"])
    book = None if request.get("book") is None else snapshot.read_book(request["book"])
    read = policy.observer.read_symbols(sent)
    windows, skipped = _observe(policy, read, request)
    stated = book or holdings.flat_book(0)
    holdings.check_held(stated, windows, skipped)
    if policy.checks_requests:
        times = {symbol: window.sent for symbol, window in read.items()}
        now = max(time.item(-1) for time in times.values() if len(time))
        booked = [times[symbol] for symbol in stated.get("present", ()) if symbol in times]
        check_state(stated, "book", now, booked, policy.observer.reader.timezone)
        listed, universe = data.timetables.names, request.get("universe")
        check_names(times, now, stated, listed, universe, policy.lookback)
    latest = max(windows, key=lambda symbol: windows[symbol].time[-1])  # no older one is decided
    calendars = tuple({own for window in windows.values() for own in window.calendars})
    if error := _staleness(policy, "book", latest, windows[latest]._replace(calendars=calendars)):
        raise error
    masks = request.get("action_mask")
    masks = {} if masks is None else validated(inputs.BY_SYMBOL, masks, "action_mask")
    if strangers := sorted(masks.keys() - sent.keys()):
        raise InputError("action_mask", f"names {listing(strangers)}, whose bars were not sent")
    windows |= {
        symbol: window._replace(interval=data.interval)
        for symbol, window in windows.items()
        if window.interval != data.interval
    }
    names = _names(policy, "book", windows, book, masks, request.get("state"))
    for k, symbol in enumerate(windows):
        group = group_of(symbol, sent[symbol], settings)
        if not (member := is_member(symbol, sent[symbol])) or group:
            names[k] = names[k]._replace(is_member=member, group=group)
    return names, skipped


def _names(
    policy: LoadedPolicy,
    where: Where,
    windows: Mapping[Any, Window],
    book: dict[str, Any] | None,
    masks: Mapping[Any, Any],
    state: object,
) -> list[Name]:
    """Of a validated book or snapshot, or of a new flat one."""
    allowed = {
        symbol: inputs.read_mask(field_of(where, "action_mask", symbol), mask, len(policy.levels))
        for symbol, mask in masks.items()
        if mask is not None
    }
    times = {symbol: window.sent for symbol, window in windows.items()}
    is_new = not book or book.get("new", False)
    memories = recurrent_state.read(policy, where, state, is_new, times)
    if book:
        intraday = next(iter(windows.values())).interval < DAY
        whole = snapshot.complete(policy, where, book, intraday, windows)
    else:
        whole = snapshot.omitted(policy, windows)
    held = holdings.read_holdings(whole.state, windows, policy.manifest.account, where)
    return [
        Name(s, windows[s], own, allowed.get(s), memory, whole.guesses.get(s), whole.lacking)
        for s, own, memory in zip(windows, held, memories, strict=True)
    ]


def _observe(
    policy: LoadedPolicy, read: Mapping[str, Window], request: Mapping[str, Any]
) -> tuple[dict[str, Window], dict[str, str]]:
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


def _staleness(
    policy: LoadedPolicy, where: Where, symbol: str | None, window: Window
) -> InputError | None:
    problem = policy.freshness.problem(window, policy.rules)
    return InputError(f"{field_of(where, 'bars', symbol)}.timestamp", problem) if problem else None
