"""Records in checkpoints: how accounts are stored, and the layouts of earlier formats."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.records import ACCOUNT, ACCOUNT_FIELDS, BAR, TERMS
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.sim.timeline import Book

StoredAccounts = Mapping[str, np.ndarray] | np.ndarray

# Version 1 of a run's checkpoint holds the bytes of these records.
_ACCOUNT_V1 = np.dtype(
    [
        *[(name, "f8") for name in ("cash", "quantity", "level", "entry_price")],
        *[("bars_held", "i8"), ("bars_in_position", "i8"), ("best_price", "f8")],
        *[("cooldown", "i8"), ("trades_today", "i8"), ("bought_today", "f8")],
        *[(name, "f8") for name in ("day_start_equity", "day_loss", "peak_equity", "max_drawdown")],
    ]
)


def store_accounts(accounts: np.ndarray) -> dict[str, np.ndarray]:
    """By field, so that a record can gain one."""
    return {name: accounts[name].copy() for name in ACCOUNT_FIELDS}


def restore_accounts(stored: StoredAccounts) -> np.ndarray:
    """A field that was not stored is 0."""
    fields = stored if isinstance(stored, Mapping) else _fields(stored.view(_ACCOUNT_V1))
    return _filled(np.zeros(fields["cash"].shape, ACCOUNT), fields)


def store_books(books: Book) -> dict[str, Any]:
    return {
        "accounts": store_accounts(books.accounts),
        "episodes": books.episode.view(np.uint8),
        "reduce_only": books.fills["reduce_only"].copy(),
        "rows": books.rows,
        "targets": books.targets,
        "sessions": {name: books.sessions[name].copy() for name in records.Session.__annotations__},
    }


def restore_books(stored: Mapping[str, Any], books: Book) -> None:
    books.accounts[:] = restore_accounts(stored["accounts"])
    books.episode[:] = np.asarray(stored["episodes"]).view(records.EPISODE)
    books.fills["reduce_only"] = stored["reduce_only"]
    books.rows[:], books.targets[:] = stored["rows"], stored["targets"]
    _filled(books.sessions, stored.get("sessions", {}))


def upgrade_tape(tape: np.ndarray) -> np.ndarray:
    """The tape of a Market that an RLlib checkpoint pickled."""
    if tape.dtype == BAR:
        return tape
    fields = dict.fromkeys(("has_open", "has_high", "has_low"), np.ones(1, bool)) | _fields(tape)
    fields["can_trade"] = tape["in_hours"]
    if "order_day" in fields:
        fields["ends_today"] = tape["order_day"] == tape["day"]
    return _filled(np.zeros(len(tape), BAR), fields)


def upgrade_terms(terms: np.ndarray) -> np.ndarray:
    """Its terms. A rule that they lack is off."""
    if terms.dtype == TERMS:
        return terms
    first = {"short_rate": terms["borrow_rate"], "least_equity": terms["fee_fixed"]}
    off = records.make_terms(AccountSettings(), RuleSettings(limit_tolerance=None), 1.0)
    return _filled(off.repeat(len(terms)), first | _fields(terms))


def upgrade_rates(rates: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Its rates. One that they lack is the symbol's own, on every bar."""
    if rates.dtype == records.RATES:
        return rates
    fields = _fields(terms[rates["terms"]]) | _fields(rates)
    return records.read_only(_filled(np.zeros(len(rates), records.RATES), fields))


def _fields(array: np.ndarray) -> dict[str, np.ndarray]:
    return {name: array[name] for name in array.dtype.names or ()}


def _filled(array: np.ndarray, fields: Mapping[str, np.ndarray]) -> np.ndarray:
    for name in fields.keys() & set(array.dtype.names or ()):
        array[name] = fields[name]
    return array
