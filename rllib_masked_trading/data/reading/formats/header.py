"""Finding the header among a table's first rows, or knowing a vendor's rows without one."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from rllib_masked_trading.data.reading.columns.headings import (
    VALUES,
    plain,
    role_in_any_language,
    role_of,
)
from rllib_masked_trading.data.reading.columns.vendors import SECURITY, TICKER_ROW, VENDORS, Vendor
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

HEAD = 100  # rows searched for the header


class Header(NamedTuple):
    names: list[str]
    body: int = 0  # the first row of values
    tickers: list[str] | None = None  # the second level of a two-level header
    guessed: Vendor | None = None  # where the names came from, if the file has none
    symbol: str = ""  # that a title names, or one sheet among several
    may_end: bool = False  # further tables may follow, as in Kenneth French's files


def _roles(row: list[str], settings: DataSettings) -> set[str]:
    chosen = {plain(name): role for role, name in settings.roles.items() if name}
    return {role for cell in row if (role := chosen.get(plain(cell)) or role_in_any_language(cell))}


def _weight(row: list[str], settings: DataSettings) -> float:
    """A row of tickers may have C, V and LOW among them, but its row of fields has more."""
    named = [cell for cell in row if _roles([cell], settings)]
    return sum(1 if len(cell.encode()) > 1 else 0.5 for cell in named)


def is_header(row: list[str], settings: DataSettings) -> bool:
    roles = _roles(row, settings)
    valued = bool(roles & {"close", "adj_close", "target"})
    return valued and len(row) > 1 and (len(roles) > 1 or not _is_values(row))


def _is_values(row: list[str]) -> bool:
    numeric = sum(bool(re.match(r"(?!.*[A-Za-z]{4})\W*\d", cell)) for cell in row)
    return numeric >= 2 or (numeric == 1 and len(row) > 1 and not row[0][:3].isalpha())


def find_header(name: str, rows: list[list[str]], settings: DataSettings) -> Header:
    values = [i for i, row in enumerate(rows) if _is_values(row)]
    if values:  # a title may hold a date or two, but it is narrower than the table
        usual = Counter(_filled(rows[i]) for i in values).most_common(1)[0][0]
        values = [i for i in values if _filled(rows[i]) >= min(usual, 4)]
    if settings.header:
        return Header(settings.header, values[0] if values else 0)
    headers = [i for i, row in enumerate(rows) if is_header(row, settings)]
    if headers:
        weight = {i: _weight(rows[i], settings) for i in headers}.__getitem__
        top = max(headers, key=weight)
        body = next((i for i in values if i > top), top)  # Bloomberg describes, then names, a field
        top = max(reversed([top, *(i for i in headers if top < i < body)]), key=weight)
        return _with_tickers(rows, top)._replace(may_end=bool(settings.returns))
    first = values[0] if values else len(rows)
    if values and not rows[first][0] and any(cell[:1].isalpha() for cell in rows[first]):
        first += 1  # portfolios that are headed Lo, 2, 3 and Hi
    for top in reversed(range(first)):
        if _filled(rows[top][1:]) and (not values or len(rows[top]) >= _filled(rows[values[0]])):
            under = top > 0 and len(rows[top - 1]) == len(rows[top]) and _are_units(rows[top])
            return Header(rows[top - under], top + 1, may_end=True)
    typical = next((rows[i] for i in values if rows[i][0]), [])  # the first may lack its time
    row = "|".join(typical).rstrip("|").replace(",", ".")
    for vendor in VENDORS:
        if vendor.row and re.fullmatch(vendor.row, row):
            return Header(vendor.header.split()[: row.count("|") + 1], first, guessed=vendor)
    raise UserError(
        f"{name} has no header that names its columns. Add one, or list them in data.header, "
        "such as [timestamp, open, high, low, close, volume]"
    )


def _are_units(row: list[str]) -> bool:
    cells = [cell for cell in row[1:] if cell]
    unlike_names = all(re.fullmatch(r"[-%]|[(\[].*", cell) for cell in cells)
    return unlike_names or (len(cells) > 1 and len(set(cells)) == 1)


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _with_tickers(rows: list[list[str]], top: int) -> Header:
    fields = rows[top]
    blocks = _repeats(fields, "timestamp")
    if header := (None if blocks else _two_levels(rows, top)) or _side_by_side(rows, top, blocks):
        return header
    titles = {cell for row in rows[:top] for cell in row if re.fullmatch(SECURITY, cell)}
    return Header(fields, top + 1, symbol=titles.pop() if len(titles) == 1 else "")


def _repeats(fields: list[str], role: str) -> list[int]:
    """The columns of that role whose heading is not the only one of its spelling."""
    found = [i for i, field in enumerate(fields) if role_in_any_language(field) == role]
    counts = Counter(fields[i] for i in found)
    return [i for i in found if counts[fields[i]] > 1]


def _two_levels(rows: list[list[str]], top: int) -> Header | None:
    """yfinance puts a row of tickers below or above the fields, then a row that names the index."""
    fields = rows[top]
    for other in (top + 1, top - 1):
        row = rows[other] if 0 <= other < len(rows) else []
        if _filled(row[1:]) < max(_filled(fields[1:]), 1) or _describes(row):
            continue
        words = all(re.match(r"[^#]*[A-Za-z]", cell) for cell in row[1:] if cell)
        labelled = plain(row[0]) in TICKER_ROW and role_of(fields[0]) != "symbol"
        if labelled or (not row[0] and words and len(set(row[1:])) <= len(row) / 2):
            body = max(top, other) + 1
            if body < len(rows) and _filled(rows[body]) == 1 and role_of(rows[body][0]):
                body += 1
            return Header(["Date", *fields[1:]], body, tickers=["", *row[1 : len(fields)]])
    return None


def _describes(row: list[str]) -> bool:
    return any(len(cell) > 4 and role_of(cell) == "close" for cell in row[1:])


def _side_by_side(rows: list[list[str]], top: int, blocks: list[int]) -> Header | None:
    """Bloomberg names each security once, somewhere above its fields. Each may have its own
    times, which begin the `blocks`."""
    fields = rows[top]
    closes = _repeats(fields, "close") or _repeats(fields, "adj_close")
    titled = [row for row in rows[:top] if any(re.fullmatch(SECURITY, cell) for cell in row)]
    above = [*titled, *reversed(rows[:top])]
    for row in above if closes else ():
        row = [cell * (plain(cell) not in (*TICKER_ROW, "security", "name")) for cell in row]
        row += [""] * (len(fields) - len(row))
        names = row[: len(fields)]
        for i in range(1, len(names)):
            names[i] = names[i] or names[i - 1]
        for start, stop in pairwise([*blocks, len(fields)]):
            names[start:stop] = [next(filter(None, row[start:stop]), "")] * (stop - start)
        own = {names[i] for i in closes}
        whole = all(name for name, f in zip(names, fields, strict=True) if role_of(f) in VALUES)
        if whole and len(own) == len(closes) and not _describes(row) and not _is_values(row):
            shared = [not blocks and role_of(field) in ("timestamp", "time") for field in fields]
            shared[0] = not blocks
            names = ["" if is_shared else n for is_shared, n in zip(shared, names, strict=True)]
            return Header([fields[0] or "Date", *fields[1:]], top + 1, tickers=names)
    return None


def table_length(header: Header, rows: Iterable[list[str]]) -> int | None:
    """How many of the `rows` below `header` come before a title and another header. It is the same
    table if that repeats the first, and the times go on in the same form."""
    first, length, titled, heading = "", 0, False, None
    for number, row in enumerate(rows):
        time = row[0] if row else ""
        if time[:1].isdigit() and any(row[1:]):
            first = first or time
            unlike = time == first or (first.isdigit() and len(time) != len(first))
            if heading and (unlike or not heading[0] or heading[:2] != header.names[:2]):
                return length
            length, titled, heading = number + 1, False, None
        elif length and titled and len(row) > 1 and row[1] and not re.search(r"\d", time):
            heading = row
        elif time:
            titled = True
    return None
