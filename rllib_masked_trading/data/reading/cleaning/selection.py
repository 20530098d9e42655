"""Which rows are kept: those that hold a bar, and that the settings ask for."""

from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

import numpy as np

from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.data.reading.formats.cells import Column
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

_UNMATCHED = "which data.where asks for"
_SUMMARY = r"(?i)^(grand |sub)?(totals?|sum|average|mean)\b"


def with_values(labels: list[Column], values: list[Column], notes: list[str]) -> np.ndarray:
    """A mask without blank lines, holidays, footers, totals and repeats of the header."""
    empty = np.logical_and.reduce([column.missing for column in values])
    repeated = values[-1].matches(rf"^\Q{values[-1].name}\E$")
    time = labels[0]
    summary = time.matches(_SUMMARY) & ~empty if time.may_have_words else np.zeros_like(empty)
    for label in labels[1:]:  # SUM is a ticker too
        if (untimed := time.missing & ~empty).any():
            summary |= untimed & label.matches(_SUMMARY)
    dropped = {"empty": empty, "a repeat of the header": repeated, "a total": summary}
    for what, rows in dropped.items():
        if rows.any():
            notes.append(f"{time.where(rows)}: dropped, being {what}")
    return ~(empty | repeated | summary)


def matching(column: Column, allowed: list[str], notes: list[str]) -> np.ndarray:
    """A mask, for `data.where`. Another file of the source may have what this one lacks."""
    texts, which = column.distinct()
    wanted = set(map(_comparable, allowed))
    hits = np.array([_comparable(text) in wanted for text in texts], bool)
    if texts and not hits.any():
        notes.append(
            f"{column.file}: {column.name} is never {listing(allowed)}, {_UNMATCHED}; "
            f"it is {listing(sorted(texts))}"
        )
    return hits[which]


def _comparable(text: str) -> Decimal | str:
    """A spreadsheet may have saved 41 as 41.0, and true as TRUE."""
    try:
        return number if (number := Decimal(text)).is_finite() else text
    except InvalidOperation:
        return text.lower() if text.lower() in ("true", "false") else text


def select(rows: Rows, settings: DataSettings) -> None:
    """Keep `data.symbols` between `data.start` and `data.end`."""
    kept = np.ones(len(rows), bool)
    if settings.symbols:
        kept &= np.isin([*rows.symbols], settings.symbols)[rows["symbol"]]
    if settings.start:
        kept &= rows["time"] >= settings.microseconds(settings.start)
    if settings.end:
        kept &= rows["time"] < settings.microseconds(settings.end)
    if not kept.all():
        rows.take(kept)


def check_selection(
    settings: DataSettings, symbols: set[str], count: int, notes: Sequence[str] = ()
) -> None:
    for symbol in (symbols and settings.symbols) or ():
        if symbol not in symbols:
            raise UserError(
                f"{settings.source_name} has no symbol {symbol!r}, which data.symbols names; "
                f"it has {listing(sorted(symbols))}"
            )
    if not count:
        limited = " between data.start and data.end" if settings.start or settings.end else ""
        unmatched = [note for note in notes if _UNMATCHED in note and not symbols]
        raise UserError(next(iter(unmatched), f"{settings.source_name} has no bars{limited}"))
