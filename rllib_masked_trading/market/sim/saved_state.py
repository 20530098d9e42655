"""Records in checkpoints, which are restored by their fields' names, and earlier layouts."""

from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_masked_trading.market.book_settings import BookSettings
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.records import ACCOUNT_FIELDS, BAR, TERMS
from rllib_masked_trading.market.kernel.terms import make_terms
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.sim import timeline
from rllib_masked_trading.market.universe import make_limits

# RLlib's checkpoints of the first release hold this by position, as `market.book.Universe`.
Universe = namedtuple("Universe", "times names group caps limits wait session", defaults=[0])

# A run's checkpoint holds the bytes of these records, so a new field needs a new format.
_EPISODE = np.dtype([(name, "i8") for name in ("row", "last", "end", "random")])
# Version 1 of a run's checkpoint holds the bytes of these records.
_ACCOUNT_V1 = np.dtype(
    [
        *[(name, "f8") for name in ("cash", "quantity", "level", "entry_price")],
        *[("bars_held", "i8"), ("bars_in_position", "i8"), ("best_price", "f8")],
        *[("cooldown", "i8"), ("trades_today", "i8"), ("bought_today", "f8")],
        *[(name, "f8") for name in ("day_start_equity", "day_loss", "peak_equity", "max_drawdown")],
    ]
)


def store_books(books: timeline.Book, joint: bool) -> dict[str, Any]:
    accounts = books.accounts if joint else books.accounts[:, 0]
    stored = {
        "accounts": {name: accounts[name].copy() for name in ACCOUNT_FIELDS},
        "episodes": (books.episode if joint else books.episode[:, 0]).view(np.uint8),
    }
    if not joint:  # no order of a lone name waits, and its row is its episode's
        return stored
    return stored | {
        "reduce_only": books.fills["reduce_only"].copy(),
        "rows": books.rows,
        "targets": books.targets,
        "sessions": {name: books.sessions[name].copy() for name in records.Session.__annotations__},
    }


def restore_books(stored: Mapping[str, Any], books: timeline.Book) -> None:
    """A field of the accounts that was not stored is 0."""
    accounts = stored["accounts"]
    fields = accounts if isinstance(accounts, Mapping) else _fields(accounts.view(_ACCOUNT_V1))
    books.accounts[:] = _filled(np.zeros(fields["cash"].shape, records.ACCOUNT), fields).reshape(
        books.accounts.shape
    )
    _filled(books.episode[:, 0], _fields(np.ravel(stored["episodes"]).view(_EPISODE)))
    books.fills["reduce_only"] = stored.get("reduce_only", False)
    books.rows[:] = stored.get("rows", books.episode["row"])
    books.targets[:] = stored.get("targets", books.accounts["level"])
    _filled(books.sessions, stored.get("sessions", {}))


def restore_market(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled Market, in today's records. A rule that they lack is off, and
    any other field is 0."""
    terms, universe = _upgrade_terms(stored["terms"]), stored.get("universe")
    if universe:
        parts = universe._asdict() if isinstance(universe, Universe) else universe
        off = make_limits(BookSettings(), AccountSettings())
        universe = timeline.Universe(**parts)._replace(
            names=_upgrade(parts["names"], records.SPAN),
            limits=_filled(off, _fields(parts["limits"])),
        )
    return dict(stored) | {
        "tape": _upgrade_tape(stored["tape"]),
        "spans": _upgrade(stored["spans"], records.SPAN),
        "levels": _upgrade(stored["levels"], records.LEVEL),
        "terms": terms,
        "rates": _upgrade_rates(stored.get("rates", records.no_rates()), terms),
        "universe": universe,
        "returns": stored.get("returns", records.no_returns()),
        "outlook": _upgrade_outlook(stored.get("outlook", np.zeros(0, records.OUTLOOK))),
        "values": stored.get("values", np.zeros((0, 2, 0))),
    }


def _upgrade(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array if array.dtype == dtype else _filled(np.zeros(len(array), dtype), _fields(array))


def _upgrade_tape(tape: np.ndarray) -> np.ndarray:
    if tape.dtype == BAR:
        return tape
    fields = dict.fromkeys(("has_open", "has_high", "has_low"), np.ones(1, bool)) | _fields(tape)
    if "in_hours" in fields:
        fields["can_trade"] = tape["in_hours"]
    if "order_day" in fields:
        fields["ends_today"] = tape["order_day"] == tape["day"]
    return _filled(np.zeros(len(tape), BAR), fields)


def _upgrade_outlook(outlook: np.ndarray) -> np.ndarray:
    if outlook.dtype == records.OUTLOOK:
        return outlook
    fields = {"scale": np.ones(1)} | _fields(outlook)
    return _filled(np.zeros(len(outlook), records.OUTLOOK), fields)


def _upgrade_terms(terms: np.ndarray) -> np.ndarray:
    if terms.dtype == TERMS:
        return terms
    first = {"short_rate": terms["borrow_rate"], "least_equity": terms["fee_fixed"]}
    off = make_terms(AccountSettings(), RuleSettings(limit_tolerance=None), 1.0)
    return _filled(off.repeat(len(terms)), first | _fields(terms))


def _upgrade_rates(rates: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """A rate that they lack is the symbol's own, on every bar."""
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
