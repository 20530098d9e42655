"""Finding the header among a table's first rows, or knowing a vendor's rows without one."""

import re
from collections import Counter
from typing import NamedTuple

from rllib_masked_trading.data.reading.columns.headings import plain, role_in_any_language, role_of
from rllib_masked_trading.data.reading.columns.vendors import TICKER_ROW, VENDORS, Vendor
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

HEAD = 100  # rows searched for the header


class Header(NamedTuple):
    names: list[str]
    body: int  # the first row of values
    tickers: list[str] | None = None
    guessed: Vendor | None = None


def _roles(row: list[str], settings: DataSettings) -> set[str]:
    chosen = {plain(name): role for role, name in settings.roles.items() if name}
    return {role for cell in row if (role := chosen.get(plain(cell)) or role_in_any_language(cell))}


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
        top = max(headers, key=lambda i: len(_roles(rows[i], settings)))
        return _two_levels(rows, top)
    first = values[0] if values else len(rows)
    for top in reversed(range(first)):
        if _filled(rows[top]) >= 2 and (not values or len(rows[top]) >= _filled(rows[first])):
            return Header(rows[top], top + 1)
    typical = next((rows[i] for i in values if rows[i][0]), [])  # the first may lack its time
    row = "|".join(typical).rstrip("|").replace(",", ".")
    for vendor in VENDORS:
        if vendor.row and re.fullmatch(vendor.row, row):
            return Header(vendor.header.split()[: row.count("|") + 1], first, guessed=vendor)
    raise UserError(
        f"{name} has no header that names its columns. Add one, or list them in data.header, "
        "such as [timestamp, open, high, low, close, volume]"
    )


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _two_levels(rows: list[list[str]], top: int) -> Header:
    """yfinance puts a row of tickers below or above the fields, then a row that names the index."""
    fields = rows[top]
    for other in (top + 1, top - 1):
        row = rows[other] if 0 <= other < len(rows) else []
        if _filled(row[1:]) < max(_filled(fields[1:]), 1):
            continue
        words = all(re.search("[A-Za-z]", cell) for cell in row[1:] if cell)
        labelled = plain(row[0]) in TICKER_ROW and role_of(fields[0]) != "symbol"
        if labelled or (not row[0] and words and len(set(row[1:])) <= len(row) / 2):
            body = max(top, other) + 1
            if body < len(rows) and _filled(rows[body]) == 1 and role_of(rows[body][0]):
                body += 1
            return Header(["Date", *fields[1:]], body, tickers=["", *row[1 : len(fields)]])
    return Header(fields, top + 1)
