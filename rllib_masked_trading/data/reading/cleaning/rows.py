"""Rows of numbers that remember where they came from."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from rllib_masked_trading.data.bars import (
    CONTRACT,
    FLAGS,
    MAX_SYMBOLS,
    MEMBERSHIP,
    PRICES,
    SECTOR,
    Bars,
    Futures,
)
from rllib_masked_trading.data.reading.formats.cells import Column
from rllib_masked_trading.data.reading.formats.tables import Table
from rllib_masked_trading.data.reading.times import stamps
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
    otherwise: str = ""  # the symbol, if the heading of a table's one column is no ticker
    aliases: dict[str, str] = field(default_factory=dict)  # other names of symbols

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

    def bars(self, trusted: Sequence[str] = ()) -> Bars:
        """Of sorted rows that have every price."""
        offsets, futures = self.offsets(), None
        if IN_POINTS in self.fields:
            is_future = ~np.isnan(self[IN_POINTS])
            futures = Futures(
                symbols=is_future[offsets[:-1]],
                adj_close=np.where(is_future, self[IN_POINTS], self["close"]),
                contract=(is_future * self.fields.get(CONTRACT, 0)).astype(np.int32),
                names=tuple(self.texts.get(CONTRACT, [""])),
            )
        arrays: dict[str, Any] = {name: self[name] for name in ("time", *PRICES, "volume")}
        return Bars(
            symbols=tuple(self.symbols[code] for code in self["symbol"][offsets[:-1]]),
            offsets=offsets,
            **arrays,
            columns=self.columns,
            trusted=tuple(trusted),
            sectors=tuple(self.texts.get(SECTOR, [])[1:]),
            sector=self.fields.get(SECTOR),
            aliases=self.aliases,
            futures=futures,
        )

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
