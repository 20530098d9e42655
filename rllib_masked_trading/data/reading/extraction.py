"""From one table to its rows of numbers."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from rllib_masked_trading.data.bars import ADJUSTED, CONTRACT, MAX_SYMBOLS, PRICES, SECTOR
from rllib_masked_trading.data.reading.cleaning import selection
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.columns import headings, unused, wide
from rllib_masked_trading.data.reading.columns.headings import ALIAS, DELISTING, ID, RETURN
from rllib_masked_trading.data.reading.columns.layout import Layout
from rllib_masked_trading.data.reading.columns.vendors import SUSPENDED
from rllib_masked_trading.data.reading.formats import cells
from rllib_masked_trading.data.reading.formats.cells import SAMPLE, Column, numbers
from rllib_masked_trading.data.reading.formats.tables import Table, check_size
from rllib_masked_trading.data.reading.times import ends, stamps
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

Columns = Mapping[int, Column]


def table_rows(
    table: Table, symbol: str, settings: DataSettings, *, every_column: bool
) -> tuple[list[Rows], dict[str, str]]:
    """The table's rows, in one part for each ticker that has its own columns, and the heading
    taken for each role. `symbol` names rows that the table does not."""
    header = table.header
    groups = wide.by_symbol(table.name, table.names, header.tickers, settings)
    layouts = {t: Layout.find(table.name, own, settings, every_column) for t, own in groups.items()}
    if vendor := header.guessed:
        names = ", ".join(header.names)
        table.note(f"no header, so read as {vendor.name}: {names}. data.header overrides this")
    if table.length:
        table.note(
            f"further tables follow row {table.first_row + table.length - 1}, and are not read. "
            "data.skip_rows chooses one of them"
        )
    columns = _read(table, [*layouts.values()])
    kept = {ticker: _kept(table, ticker, layout, columns) for ticker, layout in layouts.items()}
    mark = settings.decimal or cells.decimal_mark(
        columns[i].only(kept[ticker]) for ticker, layout in layouts.items() for i in layout.numeric
    )
    sharing: dict[int, list[str]] = {}  # a column of times, which is parsed once
    for ticker in (ticker for ticker in layouts if kept[ticker].any()):
        sharing.setdefault(layouts[ticker].roles["timestamp"], []).append(ticker)
    parts = {}
    for tickers in sharing.values():
        first, any_kept = layouts[tickers[0]], np.logical_or.reduce([kept[t] for t in tickers])
        own = {i: columns[i].only(any_kept) for i in first.names if i in columns}
        times, clock = stamps.table_times(table, first.names, first.roles, own, settings)
        for ticker in tickers:
            layout, time = layouts[ticker], times
            if len(tickers) > 1:
                own = {i: columns[i].only(kept[ticker]) for i in layout.names if i in columns}
                time = times[kept[ticker][any_kept]]
            rows = parts[ticker] = _rows(table, layout, own, mark, ticker or symbol)
            _set_starts(rows, time, clock, first.names[first.roles["timestamp"]], settings)
            rows.otherwise = symbol if ticker and len(layouts) == 1 and not header.tickers else ""
    if len(parts) > 1 and all("open" not in part.fields for part in parts.values()):
        wide.check_symbols(table.name, {t: part["close"] for t, part in parts.items()}, settings)
    return list(parts.values()), next(iter(layouts.values())).describe()


def _read(table: Table, layouts: list[Layout]) -> Columns:
    numeric: set[int] = set()
    labels: set[int] = set()
    for layout in layouts:
        numeric.update(layout.numeric)
        labels.update(i for role, i in layout.roles.items() if role not in headings.VALUES)
        labels.update(headings.time_columns(layout.names), layout.optional.values(), layout.where)
        labels.update({*layout.adjustments.values(), *layout.statuses.values()} - numeric)
        labels.update(unused.suspects(layout))
    columns = table.read([*numeric, *labels], () if numeric & labels else numeric)
    check_size(table.name, len(columns[min(labels)].cells) * len(layouts))
    return columns


def _kept(table: Table, ticker: str, layout: Layout, columns: Columns) -> np.ndarray:
    roles, close = layout.roles, columns[layout.roles["close"]]
    values = [columns[roles[role]] for role in (RETURN, DELISTING, *PRICES) if role in roles]
    labels = [columns[roles[role]] for role in ("timestamp", "symbol") if role in roles]
    labels += [columns[i] for i in headings.time_columns(layout.names)]  # `Total` may be there
    kept = selection.with_values(labels, values, table.notes)
    for position, allowed in layout.where.items():
        kept &= selection.matching(columns[position], allowed, table.notes)
    if ticker and close.is_text and kept.any() and not close.matches(r"\d").any():
        if not (layout.settings.wide or table.header.tickers):
            raise UserError(f"{table.name}: the column {ticker!r} has no numbers. {wide.WHICH}")
        table.note(f"{ticker} was skipped, since it has no numbers")
        kept[:] = False
    return kept


def _rows(table: Table, layout: Layout, columns: Columns, mark: str, symbol: str) -> Rows:
    """All but the times."""
    roles = layout.roles
    fields = _values(layout, columns, mark)
    others = {}
    for i in unused.suspects(layout):
        with suppress(UserError):
            others[i] = numbers(columns[i].sample, mark)
    if others:
        unused.ask(layout, {role: values[:SAMPLE] for role, values in fields.items()}, others)
    own = {name: numbers(columns[i], mark) for name, i in layout.required.items()}
    for name, i in layout.optional.items():
        with suppress(UserError):  # words, which nobody asked for
            if i != roles["timestamp"] and not columns[i].missing.all():
                own[name] = numbers(columns[i], mark)
    for key, i in layout.statuses.items():
        if (suspended := _marked(columns[i], SUSPENDED[key])).any():
            own |= {n: np.where(suspended, 0.0, own.get(n, 1.0)) for n in ("can_buy", "can_sell")}
            why = f"since {columns[i].name} marks a suspension"
            table.notes.append(f"{columns[i].where(suspended)}: nothing trades, {why}")
    fields["row"] = columns[roles["close"]].rows
    symbols, fields["symbol"] = [symbol], np.zeros(len(fields["row"]), np.int32)
    if "symbol" in roles:
        symbols, fields["symbol"] = read_symbols(columns[roles["symbol"]])
        symbols = list(map(_label, symbols)) if ALIAS in roles else symbols
    texts = {}
    for key in roles.keys() & {SECTOR, CONTRACT, ID, ALIAS}:
        if key == ID and pc.count_distinct(columns[roles[key]].cells).as_py() > MAX_SYMBOLS:
            continue  # it numbers the rows
        found, fields[key] = columns[roles[key]].distinct()
        texts[key] = list(map(_label, found))
    return Rows(fields, own, symbols, [table.name], tables=[table], texts=texts)


def _marked(column: Column, marks: tuple[str, ...]) -> np.ndarray:
    return column.map(lambda text: text.lower() in marks)


def _set_starts(
    rows: Rows, times: np.ndarray, clock: stamps.Clock, heading: str, settings: DataSettings
) -> None:
    """The times are moved back if the settings or the table's layout say that they are ends."""
    (table,) = rows.tables
    sign, sure = ("", True) if settings.stamped else ends.by_layout(table, heading, times, settings)
    if settings.stamped == "end" or (sign and sure and settings.reader_version > 1):
        rows.fields["time"] = ends.starts_of(table.name, times, rows["symbol"], table.notes, sign)
        rows.clocks = [clock._replace(moved=bool(sign))]
    else:
        rows.fields["time"] = times
        rows.clocks = [clock._replace(settled=sure and not sign, doubt=sign)]


def read_symbols(column: Column) -> tuple[list[str], np.ndarray]:
    symbols, which = column.distinct()
    spelled = [unicodedata.normalize("NFKC", symbol) for symbol in symbols]
    numbering = {symbol: i for i, symbol in enumerate(dict.fromkeys(spelled))}
    symbols, which = list(numbering), np.array([numbering[s] for s in spelled], np.int32)[which]
    if "" in symbols:
        column.refuse(
            which == symbols.index(""),
            "is empty, so the row has no symbol; fill it in, or set data.roles.symbol",
        )
    return symbols, which


def _label(text: str) -> str:
    """A spreadsheet may have saved the id 90001 as 90001.0 or as 90,001."""
    text = unicodedata.normalize("NFKC", text).strip()
    number = re.fullmatch(r"(\d{1,3}(?:[,. ]\d{3})+|\d+)(?:[.,]00?)?", text)
    return re.sub(r"\D", "", number[1]) if number else text


def _values(layout: Layout, columns: Columns, mark: str) -> dict[str, np.ndarray]:
    roles, settings = layout.roles, layout.settings
    percent = settings.returns == "percent"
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
    fields |= {key: cells.ratios(columns[i], mark) for key, i in layout.adjustments.items()}
    for name, i in (roles | layout.adjustments).items() if settings.reader_version > 1 else ():
        if name in fields and name != "volume" and columns[i].is_float32:
            cells.restore_decimals(fields[name])
    if layout.marks_midpoints and settings.reader_version > 2:
        for name in fields.keys() & PRICES:
            fields[name] = np.where(fields[name] == 0, np.nan, np.abs(fields[name]))
        fields.setdefault(RETURN, np.full(len(fields["close"]), np.nan))
    return fields
