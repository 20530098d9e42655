"""Carrying a stored portfolio over to a feed that has restated its prices, or to a new policy."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.kernel.ledger import ROUNDING
from rllib_masked_trading.market.partial_fills import nearest_level
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.workflows.trade.deciders import Json
from rllib_masked_trading.workflows.trade.feed import Restated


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
                "and --flatten, and go on with this one and --resume"
            ) from None

    def of(self, targets: Mapping[str, float]) -> dict[str, float]:
        return {symbol: self.nearest(symbol, level) for symbol, level in targets.items()}


def take_over(stored: Json, levels: Levels) -> None:
    """Positions keep their shares, entry prices and ages. One at a level that the policy lacks
    gets the nearest, and is owed the difference. A recurrent policy starts with no memory."""
    stored |= {"memory": {}, "targets": levels.of(stored["targets"])}
    for _, symbol, own in _names(stored):
        level = own["level"]
        for key in own.keys() & {"level", "owed_level", "waiting"}:
            own[key] = levels.nearest(symbol, own[key])
        if own["level"] != level:
            own |= {
                "owed": own["quantity"] * (own["level"] / level - 1),
                "owed_level": own["level"],
            }


def restate(stored: Json, changes: Mapping[str, Restated], about: Json) -> None:
    """Into the feed's present prices, at which each position is then worth what it was."""
    account = AccountSettings.parse(about["account"])
    for book, symbol, own in _names(stored):
        if not (own["quantity"] and (change := changes.get(symbol))):
            continue
        size = account.of(symbol).multiplier
        own["entry_price"] /= change.ratio
        own["best_price"] /= change.ratio
        book["cash"] += own["quantity"] * size * change.paid
        if not change.paid:
            for key in own.keys() & {"quantity", "bought_today", "owed"}:
                own[key] *= change.ratio
            whole = math.trunc(own["quantity"] * (1 + ROUNDING))
            if (about["rules"]["lot_size"] or 0) >= 1 and whole:  # part of a share is paid out
                book["cash"] += (own["quantity"] - whole) * size * change.close
                own |= {"quantity": whole, "bought_today": min(own["bought_today"], max(whole, 0))}


def _names(stored: Json) -> Iterator[tuple[Json, str, dict[str, Any]]]:
    for book in stored["books"].values():
        for symbol, own in book["names"].items():
            yield book, symbol, own
