"""Carrying a stored portfolio over splits, dividends and restated prices, and to a new policy."""

import math
from collections.abc import Iterator, Mapping

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.brokers.interface import Action
from rllib_masked_trading.market.kernel.ledger import ROUNDING
from rllib_masked_trading.market.partial_fills import nearest_level
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.workflows.trade.deciders import Json
from rllib_masked_trading.workflows.trade.feed import Feed, Restated
from rllib_masked_trading.workflows.trade.journal import Head
from rllib_masked_trading.workflows.trade.link import Link, microseconds

Actions = dict[int, dict[str, Action]]  # by the bar that opens without them, and by symbol


class Levels:
    """A policy's own, for those of an earlier one."""

    def __init__(self, about: Json) -> None:
        self._account = AccountSettings.parse(about["account"])
        self._rules = RuleSettings.parse(about["rules"])

    def nearest(self, symbol: str, level: float) -> float:
        if level in (positions := self._account.positions_of(symbol)):
            return level
        try:
            return nearest_level(positions, self._rules, level)
        except UserError as error:
            raise UserError(
                f"this policy cannot take over {symbol}: {error}. Close it with the old policy "
                "and --flatten, and continue with this one and --resume"
            ) from None

    def of(self, targets: Mapping[str, float]) -> dict[str, float]:
        return {symbol: self.nearest(symbol, level) for symbol, level in targets.items()}


def corporate_actions(
    feed: Feed, link: Link, head: Head, times: list[int]
) -> tuple[Actions, dict[str, float]]:
    """Those at the new `times` that the prices alone would not give, and the ratios of the splits
    that come before the next close."""
    clock, last = feed.clock, feed.times[-1]
    start, end = clock.closes(head.bar if head.portfolio else last), clock.next_close(last)
    told: Actions = {}
    ahead = {}
    for action in link.actions(feed.listed(last), start, end):
        time, symbol = microseconds(action.time), action.symbol
        if start <= time < end:
            own = (t for t in times if feed.has(symbol, t) and time < clock.closes(t))
            if (bar := next(own, None)) is not None:
                other = told.setdefault(bar, {}).get(symbol, Action(symbol, action.time))
                both = other.split * action.split, other.dividend + action.dividend
                told[bar][symbol] = Action(symbol, action.time, *both)
            elif action.split != 1:
                ahead[symbol] = action.split
    return {time: feed.stated_splits(time) | told.get(time, {}) for time in times}, ahead


def carry_over(head: Head, feed: Feed, actions: Actions) -> list[str]:
    """Bring the head's portfolios to this policy and these prices. Returns any notes."""
    portfolios, notes = [own for own in (head.portfolio, head.backtest) if own], []
    if head.policy not in ("", policy := feed.about["fingerprint"]):
        notes.append(f"policy {policy} took over from {head.policy}")
        head.ordered = (levels := Levels(feed.about)).of(head.ordered)
        for stored in portfolios:
            _take_over(stored, levels)
    head.policy = policy
    found = {s: feed.restated(s, own["time"], own["closes"]) for s, own in head.names.items()}
    changes = {symbol: change for symbol, change in found.items() if change}
    for stored in portfolios:
        _restate(stored, changes, head.names, (feed.about["rules"]["lot_size"] or 0) >= 1)
    for own in actions.values():  # or they would count twice
        for symbol in own.keys() & changes.keys():
            del own[symbol]
    return notes


def _take_over(stored: Json, levels: Levels) -> None:
    """Positions keep their shares, entry prices and ages. One at a level that the policy lacks
    gets the nearest, and is owed the difference. A recurrent policy starts with no memory."""
    stored |= {"memory": {}, "targets": levels.of(stored["targets"])}
    for _, symbol, own in _names(stored):
        level = own["level"]
        for key in own.keys() & {"level", "owed_level", "waiting"}:
            own[key] = levels.nearest(symbol, own[key])
        if own["level"] != level:
            own.update(owed=own["quantity"] * (own["level"] / level - 1), owed_level=own["level"])


def _restate(stored: Json, changes: Mapping[str, Restated], names: Json, in_lots: bool) -> None:
    """Into the feed's present prices, at which each position is then worth what it was."""
    for book, symbol, own in _names(stored):
        if not (own["quantity"] and (change := changes.get(symbol))):
            continue
        size = names[symbol]["value"] / names[symbol]["closes"][-1]
        own["entry_price"] /= change.ratio
        own["best_price"] /= change.ratio
        book["cash"] += own["quantity"] * size * change.paid
        if not change.paid:
            for key in own.keys() & {"quantity", "bought_today", "owed"}:
                own[key] *= change.ratio
            whole = math.trunc(own["quantity"] * (1 + ROUNDING))
            if in_lots and whole:  # part of a share is paid out
                book["cash"] += (own["quantity"] - whole) * size * change.close
                own |= {"quantity": whole, "bought_today": min(own["bought_today"], max(whole, 0))}


def _names(stored: Json) -> Iterator[tuple[Json, str, Json]]:
    for book in stored["books"].values():
        for symbol, own in book["names"].items():
            yield book, symbol, own
