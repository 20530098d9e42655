"""From one table to rows of numbers that remember where they came from."""

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from rllib_masked_trading.data.bars import (
    CONTRACT,
    FLAGS,
    MAX_SYMBOLS,
    MEMBERSHIP,
    PRICES,
    SECTOR,
    TRADED,
)
from rllib_masked_trading.data.reading import filters, split_factors
from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.columns.vendors import CONTRACTS, SUSPENDED
from rllib_masked_trading.data.reading.formats.cells import (
    Column,
    decimal_mark,
    numbers,
    restore_decimals,
)
from rllib_masked_trading.data.reading.formats.tables import Table, check_size
from rllib_masked_trading.data.reading.times import stamps
from rllib_masked_trading.data.settings import MAX_COLUMNS, DataSettings
from rllib_masked_trading.errors import UserError

IN_POINTS = "in_points"  # a field: the adjusted close of a future, and NaN for a share
_SUMMARY = r"(?i)^(grand |sub)?(totals?|sum|average|mean)\b"


@dataclass
class Rows:
    """Arrays of one length, changed in place so that a large source is never held twice."""

    # time, symbol (an index into `symbols`), file (into `files`), row, and the roles present
    fields: dict[str, np.ndarray]
    columns: dict[str, np.ndarray]  # the user's own
    symbols: list[str]
    files: list[str]
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)  # of `files`, to explain an error
    texts: dict[str, list[str]] = field(default_factory=dict)  # that the fields of words index
    clocks: list[stamps.Clock] = field(default_factory=list)  # of `files`

    def __len__(self) -> int:
        return len(self.fields["time"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.fields[name]

    def take(self, index: np.ndarray) -> None:
        for arrays in (self.fields, self.columns):
            for name in arrays:
                arrays[name] = arrays[name][index]

    def where(self, i: int) -> str:
        return f"{self.files[self['file'][i]]}, row {self['row'][i]}"

    def note(self, rows: np.ndarray, text: str) -> None:
        """Record what was done to the `rows` (a mask), if there are any."""
        if rows.any():
            self.notes.append(f"{self.where(int(rows.argmax()))}{and_more(rows)}: {text}")

    def drop(self, rows: np.ndarray, why: str) -> None:
        if rows.any():
            self.note(rows, f"dropped, {why}")
            self.take(~rows)

    def offsets(self) -> np.ndarray:
        """Where each run of one symbol starts, and the last one ends."""
        symbol, edges = self["symbol"], np.full(len(self) + 1, len(self) > 0)
        np.not_equal(symbol[1:], symbol[:-1], out=edges[1:-1])
        return np.flatnonzero(edges)

    def by_symbol(self) -> Iterator[slice]:
        offsets = self.offsets().tolist()
        return map(slice, offsets[:-1], offsets[1:])

    def whole_symbols(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the symbols that have any of `rows`."""
        return np.isin(self["symbol"], np.unique(self["symbol"][rows]))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Use up `parts`. Symbols are numbered in alphabetical order."""
        symbols = sorted({symbol for part in parts for symbol in part.symbols})
        if len(symbols) > MAX_SYMBOLS:
            raise UserError(
                f"{parts[0].files[0]}: over {MAX_SYMBOLS:,} symbols, the limit. Choose some with "
                "data.symbols, or set data.roles.symbol if the wrong column was taken"
            )
        numbering = {symbol: i for i, symbol in enumerate(symbols)}
        for i, part in enumerate(parts):
            codes = np.array([numbering[symbol] for symbol in part.symbols], np.int32)
            part.fields["symbol"] = codes[part["symbol"]]
            part.fields["file"] = np.full(len(part), i, np.int32)
        texts = {}
        for key in {key for part in parts for key in part.texts}:
            texts[key] = sorted({"", *(text for part in parts for text in part.texts.get(key, ()))})
            numbering = {text: i for i, text in enumerate(texts[key])}
            for part in parts:
                codes = np.array([numbering[text] for text in part.texts.get(key, [""])], np.int32)
                part.fields[key] = codes[part.fields.get(key, np.zeros(len(part), np.int32))]
        sizes = [len(part) for part in parts]
        return cls(
            _joined([part.fields for part in parts], sizes),
            _joined([part.columns for part in parts], sizes),
            symbols,
            [part.files[0] for part in parts],
            tables=[part.tables[0] for part in parts],
            texts=texts,
            clocks=[part.clocks[0] for part in parts],
        )


def and_more(rows: np.ndarray) -> str:
    return f" and {rows.sum() - 1:,} more" if rows.sum() > 1 else ""


def _joined(parts: list[dict[str, np.ndarray]], sizes: list[int]) -> dict[str, np.ndarray]:
    if len(parts) == 1:
        return parts[0]
    ones = (*FLAGS, MEMBERSHIP)
    return {
        name: np.concatenate(
            [
                part.pop(name) if name in part else np.full(size, 1.0 if name in ones else np.nan)
                for part, size in zip(parts, sizes, strict=True)
            ]
        )
        for name in dict.fromkeys(name for part in parts for name in part)
    }


@dataclass(frozen=True)
class Layout:
    """Which of a table's columns make up the bars of one ticker, or of a whole long table."""

    names: dict[int, str]
    roles: dict[str, int]
    required: dict[str, int]  # feature columns and flags
    optional: dict[str, int]  # the other columns, if they are asked for; kept if numeric
    where: dict[int, list[str]]  # the values that a row must have
    adjustments: dict[str, int]  # those that may show splits, by plain heading
    statuses: dict[str, int]  # those that mark a suspension, likewise

    @classmethod
    def find(
        cls, file: str, names: dict[int, str], settings: DataSettings, every_column: bool
    ) -> Self:
        chosen: dict[str, str | None] = {"target": None}
        chosen.update(settings.roles.items())
        roles = headings.find_roles(file, names, chosen)
        if "close" not in roles and "adj_close" in roles:
            roles["close"] = roles.pop("adj_close")
        for role in ("timestamp", "close"):
            if role not in roles:
                raise UserError(
                    f"{file}: no {role} column among {headings.listing(names.values())}. Name it "
                    f"with data.roles.{role}, or set data.skip_rows if this is not the header"
                )
        required = {}
        for name in (*settings.needed_columns, *settings.flags):
            position = headings.find_column(names, name)
            if (position := roles.get(name) if position is None else position) is not None:
                required[name] = position
            elif name in settings.needed_columns:
                raise headings.no_column(file, names, name, settings.needed_columns[name])
        if settings.book_columns and (position := headings.find_column(names, SECTOR)) is not None:
            roles[SECTOR] = position
        used = {*roles.values(), *required.values()}
        contracts = [i for i in headings.headed(names, CONTRACTS) if i not in used]
        if contracts and CONTRACT not in chosen:  # it stays a column too, if these are no futures
            roles[CONTRACT] = contracts[0]
        optional = {
            name: i
            for i, name in names.items()
            if every_column
            and i not in used
            and headings.plain(name) not in ("", "unnamed0", "unix")
        }
        where = filters.find(file, names, settings.where)
        optional = dict(list(optional.items())[:MAX_COLUMNS])
        free = {i: name for i, name in names.items() if i not in roles.values()}
        free = free if settings.reader_version > 1 else {}
        shown = (*split_factors.HEADINGS, headings.plain(TRADED)) if settings.adjust else ()
        adjustments = headings.by_heading(free, shown)
        statuses = headings.by_heading(free, SUSPENDED)
        return cls(names, roles, required, optional, where, adjustments, statuses)

    def describe(self) -> dict[str, str]:
        return {role: self.names[position] for role, position in self.roles.items()}


def table_rows(
    table: Table, symbol: str, settings: DataSettings, notes: list[str], *, every_column: bool
) -> tuple[list[Rows], dict[str, str]]:
    """The table's rows, in one part for each ticker that has its own columns, and the heading
    taken for each role. `symbol` names rows that the table does not."""
    groups = headings.by_ticker(table.header, table.tickers)
    if settings.roles.get("close") in table.header and not table.tickers:
        groups = {"": dict(enumerate(table.header))}
    layouts = {
        ticker: Layout.find(table.name, names, settings, every_column)
        for ticker, names in groups.items()
    }
    if table.guessed:
        notes.append(
            f"{table.name}: no header, so read as {table.guessed.name}: "
            f"{', '.join(table.header)}. data.header overrides this"
        )
    numeric: set[int] = set()
    labels: set[int] = set()
    for layout in layouts.values():
        for role, position in layout.roles.items():
            (numeric if role in headings.VALUES else labels).add(position)
        numeric.update(layout.required.values())
        labels.update(headings.time_columns(layout.names), layout.optional.values(), layout.where)
        labels.update({*layout.adjustments.values(), *layout.statuses.values()} - numeric)
    columns = table.read([*numeric, *labels], () if numeric & labels else numeric)
    check_size(table.name, len(columns[min(labels)].cells) * len(layouts))
    parts = [
        _rows(table, layout, columns, ticker or symbol, settings, notes)
        for ticker, layout in layouts.items()
    ]
    return [part for part in parts if part], next(iter(layouts.values())).describe()


def _rows(
    table: Table,
    layout: Layout,
    everything: Mapping[int, Column],
    symbol: str,
    settings: DataSettings,
    notes: list[str],
) -> Rows | None:
    roles = layout.roles
    prices = [everything[roles[role]] for role in PRICES if role in roles]
    labels = [everything[roles[role]] for role in ("timestamp", "symbol") if role in roles]
    labels += [everything[i] for i in headings.time_columns(layout.names)]  # `Total` may be there
    kept = rows_with_values(labels, prices, notes)
    for position, allowed in layout.where.items():
        kept &= filters.matching(everything[position], allowed, notes)
    if not kept.any():
        return None
    columns = {i: everything[i].only(kept) for i in layout.names if i in everything}
    values = {role: columns[roles[role]] for role in headings.VALUES if role in roles}
    required = {name: columns[i] for name, i in layout.required.items()}
    mark = settings.decimal or decimal_mark([*values.values(), *required.values()])
    fields = {role: numbers(column, mark) for role, column in values.items()}
    fields |= {key: split_factors.read(columns[i], mark) for key, i in layout.adjustments.items()}
    for name, i in (roles | layout.adjustments).items() if settings.reader_version > 1 else ():
        if name in fields and name != "volume" and columns[i].is_float32:
            restore_decimals(fields[name])
    own = {name: numbers(column, mark) for name, column in required.items()}
    time, clock = stamps.table_times(table, layout.names, roles, columns, settings, notes)
    for name, i in layout.optional.items():
        try:
            if i != roles["timestamp"] and not columns[i].missing().all():
                own[name] = numbers(columns[i], mark)
        except UserError:
            continue  # words, which nobody asked for
    for key, i in layout.statuses.items():
        _forbid_trading(own, columns[i], SUSPENDED[key], notes)
    fields["row"] = values["close"].rows
    symbols, fields["symbol"] = [symbol], np.zeros(len(fields["row"]), np.int32)
    if "symbol" in roles:
        symbols, fields["symbol"] = read_symbols(columns[roles["symbol"]])
    heading = layout.names[roles["timestamp"]]
    fields["time"], clock = stamps.as_starts(
        table, clock, heading, time, fields["symbol"], settings, notes
    )
    texts = {}
    for key in roles.keys() & {SECTOR, CONTRACT}:
        found, fields[key] = columns[roles[key]].distinct()
        texts[key] = [unicodedata.normalize("NFKC", t).strip().removesuffix(".0") for t in found]
    return Rows(fields, own, symbols, [table.name], tables=[table], texts=texts, clocks=[clock])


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


def rows_with_values(labels: list[Column], values: list[Column], notes: list[str]) -> np.ndarray:
    """A mask without blank lines, holidays, footers, totals and repeats of the header."""
    empty = np.logical_and.reduce([column.missing() for column in values])
    repeated = values[-1].matches(rf"^\Q{values[-1].name}\E$")
    time = labels[0]
    summary = time.matches(_SUMMARY) & ~empty if time.may_have_words else np.zeros_like(empty)
    for label in labels[1:]:  # SUM is a ticker too
        if (untimed := time.missing() & ~empty).any():
            summary |= untimed & label.matches(_SUMMARY)
    for rows, why in (
        (empty, "being empty"),
        (repeated, "being a repeat of the header"),
        (summary, "being a total"),
    ):
        if rows.any():
            notes.append(
                f"{time.file}, row {time.rows[rows.argmax()]}{and_more(rows)}: dropped, {why}"
            )
    return ~(empty | repeated | summary)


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
