"""From one table to its rows of numbers."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from rllib_masked_trading.data.bars import ADJUSTED, MAX_SYMBOLS, PRICES
from rllib_masked_trading.data.reading.cleaning import selection, split_factors
from rllib_masked_trading.data.reading.cleaning.rows import (
    Rows,
    and_more,
    read_symbols,
    rows_with_values,
)
from rllib_masked_trading.data.reading.columns import headings, unused, wide
from rllib_masked_trading.data.reading.columns.layout import (
    ALIAS,
    DELISTING,
    ID,
    RETURN,
    TEXTS,
    Layout,
)
from rllib_masked_trading.data.reading.columns.vendors import SUSPENDED
from rllib_masked_trading.data.reading.formats import cells
from rllib_masked_trading.data.reading.formats.cells import SAMPLE, Column, numbers
from rllib_masked_trading.data.reading.formats.tables import Table, check_size
from rllib_masked_trading.data.reading.times import stamps
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

Columns = Mapping[int, Column]


def table_rows(
    table: Table, symbol: str, settings: DataSettings, notes: list[str], *, every_column: bool
) -> tuple[list[Rows], dict[str, str]]:
    """The table's rows, in one part for each ticker that has its own columns, and the heading
    taken for each role. `symbol` names rows that the table does not."""
    layouts = {
        ticker: Layout.find(table.name, names, settings, every_column)
        for ticker, names in wide.by_symbol(
            table.name, table.header, table.tickers, settings
        ).items()
    }
    if table.guessed:
        notes.append(
            f"{table.name}: no header, so read as {table.guessed.name}: "
            f"{', '.join(table.header)}. data.header overrides this"
        )
    if table.length:
        notes.append(
            f"{table.name}: further tables follow row {table.first_row + table.length - 1}, and "
            "are not read. data.skip_rows chooses one of them"
        )
    columns = _read(table, [*layouts.values()], settings)
    kept = {ticker: _kept(layout, columns, notes) for ticker, layout in layouts.items()}
    for ticker in filter(None, layouts):
        close = columns[layouts[ticker].roles["close"]]
        if close.is_text and kept[ticker].any() and not close.matches(r"\d").any():
            if not (settings.wide or table.tickers):
                raise UserError(f"{table.name}: the column {ticker!r} has no numbers. {wide.WHICH}")
            notes.append(f"{table.name}: {ticker} was skipped, since it has no numbers")
            kept[ticker][:] = False
    mark = settings.decimal or cells.decimal_mark(
        columns[i].only(kept[ticker]) for ticker, layout in layouts.items() for i in layout.numeric
    )
    sharing: dict[int, list[str]] = {}
    for ticker in (ticker for ticker in layouts if kept[ticker].any()):
        sharing.setdefault(layouts[ticker].roles["timestamp"], []).append(ticker)
    parts = {}
    for tickers in sharing.values():
        first, any_kept = layouts[tickers[0]], np.logical_or.reduce([kept[t] for t in tickers])
        own = {i: columns[i].only(any_kept) for i in first.names if i in columns}
        times, clock = stamps.table_times(table, first.names, first.roles, own, settings, notes)
        for ticker in tickers:
            layout, time = layouts[ticker], times
            if len(tickers) > 1:
                own = {i: columns[i].only(kept[ticker]) for i in layout.names if i in columns}
                time = times[kept[ticker][any_kept]]
            rows = parts[ticker] = _rows(
                table, layout, own, mark, ticker or symbol, settings, notes
            )
            heading = first.names[first.roles["timestamp"]]
            rows.fields["time"], settled = stamps.as_starts(
                table, clock, heading, time, rows["symbol"], settings, notes
            )
            rows.clocks.append(settled)
            rows.otherwise = symbol if ticker and len(layouts) == 1 and not table.tickers else ""
    if len(parts) > 1 and all("open" not in part.fields for part in parts.values()):
        wide.check_symbols(table.name, {t: part["close"] for t, part in parts.items()}, settings)
    return list(parts.values()), next(iter(layouts.values())).describe()


def _read(table: Table, layouts: list[Layout], settings: DataSettings) -> Columns:
    numeric: set[int] = set()
    labels: set[int] = set()
    for layout in layouts:
        numeric.update(layout.numeric)
        labels.update(i for role, i in layout.roles.items() if role not in headings.VALUES)
        labels.update(headings.time_columns(layout.names), layout.optional.values(), layout.where)
        labels.update({*layout.adjustments.values(), *layout.statuses.values()} - numeric)
        labels.update(unused.suspects(layout, settings))
    columns = table.read([*numeric, *labels], () if numeric & labels else numeric)
    check_size(table.name, len(columns[min(labels)].cells) * len(layouts))
    return columns


def _kept(layout: Layout, columns: Columns, notes: list[str]) -> np.ndarray:
    roles = layout.roles
    values = [columns[roles[role]] for role in (RETURN, DELISTING, *PRICES) if role in roles]
    labels = [columns[roles[role]] for role in ("timestamp", "symbol") if role in roles]
    labels += [columns[i] for i in headings.time_columns(layout.names)]  # `Total` may be there
    kept = rows_with_values(labels, values, notes)
    for position, allowed in layout.where.items():
        kept &= selection.matching(columns[position], allowed, notes)
    return kept


def _rows(
    table: Table,
    layout: Layout,
    columns: Columns,
    mark: str,
    symbol: str,
    settings: DataSettings,
    notes: list[str],
) -> Rows:
    """All but the times."""
    roles = layout.roles
    fields = _values(layout, columns, mark, settings)
    others = {}
    for i in unused.suspects(layout, settings):
        with suppress(UserError):
            others[i] = numbers(replace(columns[i], cells=columns[i].cells[:SAMPLE]), mark)
    if others:
        unused.ask(table.name, layout, {k: v[:SAMPLE] for k, v in fields.items()}, others, settings)
    own = {name: numbers(columns[i], mark) for name, i in layout.required.items()}
    for name, i in layout.optional.items():
        with suppress(UserError):  # words, which nobody asked for
            if i != roles["timestamp"] and not columns[i].missing().all():
                own[name] = numbers(columns[i], mark)
    for key, i in layout.statuses.items():
        _forbid_trading(own, columns[i], SUSPENDED[key], notes)
    fields["row"] = columns[roles["close"]].rows
    symbols, fields["symbol"] = [symbol], np.zeros(len(fields["row"]), np.int32)
    if "symbol" in roles:
        symbols, fields["symbol"] = read_symbols(columns[roles["symbol"]])
        symbols = list(map(_label, symbols)) if ALIAS in roles else symbols
    texts = {}
    for key in roles.keys() & TEXTS:
        if key == ID and pc.count_distinct(columns[roles[key]].cells).as_py() > MAX_SYMBOLS:
            continue  # it numbers the rows
        found, fields[key] = columns[roles[key]].distinct()
        texts[key] = list(map(_label, found))
    return Rows(fields, own, symbols, [table.name], tables=[table], texts=texts)


def _label(text: str) -> str:
    """A spreadsheet may have saved the id 90001 as 90001.0 or as 90,001."""
    text = unicodedata.normalize("NFKC", text).strip()
    number = re.fullmatch(r"(\d{1,3}(?:[,. ]\d{3})+|\d+)(?:[.,]00?)?", text)
    return re.sub(r"\D", "", number[1]) if number else text


def _values(
    layout: Layout, columns: Columns, mark: str, settings: DataSettings
) -> dict[str, np.ndarray]:
    roles, percent = layout.roles, settings.returns == "percent"
    fields = {
        role: cells.returns(columns[roles[role]], mark, percent=percent)
        for role in roles.keys() & {RETURN, DELISTING}
    }
    if settings.returns:
        returns = cells.returns(columns[roles["close"]], mark, percent=percent)
        return fields | {RETURN: returns, "close": returns.copy()}
    fields |= {r: numbers(columns[roles[r]], mark) for r in headings.VALUES if r in roles}
    if ADJUSTED in roles and headings.plain(layout.names[roles[ADJUSTED]]) in ("adj", "adjusted"):
        moves = [np.count_nonzero(np.diff(fields[name])) for name in (ADJUSTED, "close")]
        if 2 * moves[0] < moves[1] and ADJUSTED not in settings.roles:
            del fields[ADJUSTED]  # a flag or a factor
    fields |= {key: split_factors.read(columns[i], mark) for key, i in layout.adjustments.items()}
    for name, i in (roles | layout.adjustments).items() if settings.reader_version > 1 else ():
        if name in fields and name != "volume" and columns[i].is_float32:
            cells.restore_decimals(fields[name])
    if layout.marks_midpoints and settings.reader_version > 2:
        for name in fields.keys() & PRICES:
            fields[name] = np.where(fields[name] == 0, np.nan, np.abs(fields[name]))
        fields.setdefault(RETURN, np.full(len(fields["close"]), np.nan))
    return fields


def _forbid_trading(
    flags: dict[str, np.ndarray], status: Column, marks: tuple[str, ...], notes: list[str]
) -> None:
    texts, which = status.distinct()
    if (suspended := np.isin([text.lower() for text in texts], marks)[which]).any():
        for name in ("can_buy", "can_sell"):
            flags[name] = np.where(suspended, 0.0, flags.get(name, 1.0))
        notes.append(
            f"{status.file}, row {status.rows[suspended.argmax()]}{and_more(suspended)}: nothing "
            f"trades, since {status.name} marks a suspension"
        )
