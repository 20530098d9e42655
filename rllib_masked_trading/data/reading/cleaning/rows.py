"""Rows of numbers that remember where they came from."""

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
from rllib_masked_trading.data.reading.formats.cells import and_more
from rllib_masked_trading.data.reading.formats.tables import Table
from rllib_masked_trading.data.reading.times import stamps
from rllib_masked_trading.errors import UserError

IN_POINTS = "in_points"  # a field: the adjusted close of a future, and NaN for a share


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

    def symbol_at(self, i: int) -> str:
        return self.symbols[self["symbol"][i]]

    def file_at(self, i: int) -> str:
        return self.files[self["file"][i]]

    def where(self, i: int) -> str:
        return f"{self.file_at(i)}, row {self['row'][i]}"

    def first(self, rows: np.ndarray) -> tuple[int, str]:
        """Of a mask: its first row, and where in the files its rows are."""
        i = int(rows.argmax())
        return i, self.where(i) + and_more(rows)

    def note(self, rows: np.ndarray, text: str) -> None:
        """Record what was done to the `rows` (a mask), if there are any."""
        if rows.any():
            self.notes.append(f"{self.first(rows)[1]}: {text}")

    def drop(self, rows: np.ndarray, why: str) -> None:
        if rows.any():
            self.note(rows, f"dropped, {why}")
            self.take(~rows)

    def offsets(self) -> np.ndarray:
        """Where each run of one symbol starts, and the last one ends."""
        symbol, edges = self["symbol"], np.full(len(self) + 1, len(self) > 0)
        np.not_equal(symbol[1:], symbol[:-1], out=edges[1:-1])
        return np.flatnonzero(edges)

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Each symbol's first row, and its last."""
        offsets = self.offsets()
        return offsets[:-1], offsets[1:] - 1

    def by_symbol(self) -> Iterator[slice]:
        offsets = self.offsets().tolist()
        return map(slice, offsets[:-1], offsets[1:])

    def whole_symbols(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the symbols that have any of `rows`."""
        return np.isin(self["symbol"], np.unique(self["symbol"][rows]))

    def bars(self, trusted: Sequence[str] = ()) -> Bars:
        """Of sorted rows."""
        offsets, futures = self.offsets(), None
        if IN_POINTS in self.fields:
            is_future = ~np.isnan(self[IN_POINTS])
            futures = Futures(
                symbols=is_future[offsets[:-1]],
                adj_close=np.where(is_future, self[IN_POINTS], self["close"]),
                contract=(is_future * self.fields.get(CONTRACT, 0)).astype(np.int32),
                names=tuple(self.texts.get(CONTRACT, [""])),
            )
        arrays: dict[str, Any] = {n: self.fields.get(n) for n in ("time", *PRICES, "volume")}
        return Bars(
            symbols=tuple(map(self.symbol_at, offsets[:-1])),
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


def _joined(parts: list[dict[str, np.ndarray]], sizes: list[int]) -> dict[str, np.ndarray]:
    if len(parts) == 1:
        return parts[0]
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        blank = 1.0 if name in (*FLAGS, MEMBERSHIP) else np.nan
        each = zip(parts, sizes, strict=True)
        joined[name] = np.concatenate([p.pop(name, np.broadcast_to(blank, n)) for p, n in each])
    return joined
