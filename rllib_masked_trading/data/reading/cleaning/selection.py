"""`data.where`: keeping the rows in which a column has one of some values."""

from decimal import Decimal, InvalidOperation

import numpy as np

from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.formats.cells import Column
from rllib_masked_trading.data.reading.formats.tables import Table
from rllib_masked_trading.errors import UserError

UNMATCHED = "which data.where asks for"
MOST_COLUMNS, MOST_VALUES = 32, 100  # in the search for a column that tells duplicates apart


def matching(column: Column, allowed: list[str], notes: list[str]) -> np.ndarray:
    """A mask of the rows. Another file of the source may have what this one lacks."""
    texts, which = column.distinct()
    wanted = set(map(_comparable, allowed))
    hits = np.array([_comparable(text) in wanted for text in texts], bool)
    if texts and not hits.any():
        notes.append(
            f"{column.file}: {column.name} is never {headings.listing(allowed)}, {UNMATCHED}; "
            f"it is {headings.listing(sorted(texts))}"
        )
    return hits[which]


def _comparable(text: str) -> Decimal | str:
    """A spreadsheet may have saved 41 as 41.0, and true as TRUE."""
    try:
        return number if (number := Decimal(text)).is_finite() else text
    except InvalidOperation:
        return text.lower() if text.lower() in ("true", "false") else text


def telling_column(
    table: Table, rows: np.ndarray, twins: np.ndarray
) -> tuple[str, list[str]] | None:
    """The column with the fewest values that sets each of `rows` apart from its twin, and those
    values, commonest first."""
    others = [i for i, n in enumerate(table.header) if n and not headings.role_in_any_language(n)]
    if table.tickers or not others:
        return None
    found = []
    for column in table.read(others[:MOST_COLUMNS]).values():
        try:
            texts, which = column.distinct()
        except UserError:  # of lists, say
            continue
        differ = which[rows - table.first_row] != which[twins - table.first_row]
        repeats = len(texts) <= min(MOST_VALUES, len(which) / 2)  # as a venue does, and no price
        if repeats and differ.all():
            order = np.argsort(-np.bincount(which), kind="stable")
            found.append((column.name, [texts[i] for i in order]))
    return min(found, key=lambda candidate: len(candidate[1]), default=None)
