"""Books in a run's checkpoint. Their records are restored by their fields' names."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_masked_trading.market.arrays import Book
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.records import ACCOUNT_FIELDS, fields_of, filled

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


def store_books(books: Book, joint: bool) -> dict[str, Any]:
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


def restore_books(stored: Mapping[str, Any], books: Book) -> None:
    """A field of the accounts that was not stored is 0."""
    accounts = stored["accounts"]
    fields = accounts if isinstance(accounts, Mapping) else fields_of(accounts.view(_ACCOUNT_V1))
    books.accounts[:] = filled(np.zeros(fields["cash"].shape, records.ACCOUNT), fields).reshape(
        books.accounts.shape
    )
    filled(books.episode[:, 0], fields_of(np.ravel(stored["episodes"]).view(_EPISODE)))
    books.fills["reduce_only"] = stored.get("reduce_only", False)
    books.rows[:] = stored.get("rows", books.episode["row"])
    books.targets[:] = stored.get("targets", books.accounts["level"])
    filled(books.sessions, stored.get("sessions", {}))
