"""A column as the file has it, and the numbers in it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rllib_masked_trading.data.reading.columns.vendors import MISSING
from rllib_masked_trading.errors import UserError

Cells: TypeAlias = "pa.Array | pa.ChunkedArray"

SAMPLE = 2000  # cells that usually settle the decimal mark
_BLOCK = 2**14  # numbers that stay in the processor's cache
_POWERS = np.array([float(f"1e{power}") for power in (*range(60), *range(-40, 0))])  # by exponent
_MISSING = pa.array(MISSING)
_LONGEST_MISSING = max(len(text.encode()) for text in MISSING)
_MULTIPLES = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12, "%": 0.01}
_MULTIPLES |= {"万": 1e4, "萬": 1e4, "亿": 1e8, "億": 1e8}
# Currency signs and codes, spaces and apostrophes between thousands, a spreadsheet's ="...".
_DECORATION = r"""^[A-Z]{3}\s|\s[A-Z]{3}$|^[A-Z]{1,2}\$|[\p{Sc}\p{Z}\s'’"=]"""
# A number or a date, as a Chinese or Japanese keyboard types it. Words stay as they are.
_FULL_WIDTH = r"^[\PL年月日]*[\x{FF10}-\x{FF19}][\PL年月日万萬亿億]*$"
_TERMS = re.compile(r"(\d+\.?\d*) ?(?::|/|-?for-?) ?([1-9]\d*\.?\d*)")


@dataclass(frozen=True)
class Column:
    file: str
    name: str
    cells: Cells  # text is trimmed
    rows: np.ndarray  # the number of each cell's row in the file
    may_have_words: bool = True  # false if each cell is known to begin with a digit

    @classmethod
    def of(cls, file: str, name: str, cells: Cells, rows: np.ndarray) -> Self:
        if pa.types.is_dictionary(cells.type):
            cells = pc.cast(cells, cells.type.value_type)
        if pa.types.is_string_view(cells.type) or pa.types.is_null(cells.type):
            cells = pc.cast(cells, pa.string())
        column = cls(file, name, cells, rows)
        if pa.types.is_string(cells.type) and _is_bare_figures(cells):
            return replace(column, may_have_words=False)
        if not column.is_text:
            return column
        if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
            wide = pc.match_substring_regex(cells, _FULL_WIDTH)
            cells = pc.if_else(wide, pc.utf8_normalize(cells, "NFKC"), cells)
        return replace(column, cells=pc.utf8_trim_whitespace(cells))

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.cells.type) or pa.types.is_large_string(self.cells.type)

    @property
    def is_float32(self) -> bool:
        return pa.types.is_float32(self.cells.type)

    def only(self, kept: np.ndarray) -> Self:
        if kept.all():
            return self
        return replace(self, cells=self.cells.filter(kept), rows=self.rows[kept])

    @property
    def sample(self) -> Self:
        return replace(self, cells=self.cells[:SAMPLE])

    @cached_property
    def missing(self) -> np.ndarray:
        absent = pc.is_null(self.cells, nan_is_null=True)
        if self.is_text and (pc.min(pc.binary_length(self.cells)).as_py() or 0) <= _LONGEST_MISSING:
            absent = pc.or_(absent, pc.is_in(pc.ascii_lower(self.cells), _MISSING))
        if self.is_text and self.may_have_words:  # Bloomberg goes on to say why
            absent = pc.or_(absent, pc.starts_with(self.cells, "#N/A").fill_null(False))
        return as_numpy(absent)

    def matches(self, pattern: str) -> np.ndarray:
        if not self.is_text:
            return np.zeros(len(self.cells), bool)
        return as_numpy(pc.match_substring_regex(self.cells, pattern).fill_null(False))

    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The different cells as text, and which of them each row has."""
        try:
            return distinct(pc.cast(self.cells, pa.string()).fill_null(""))
        except pa.ArrowException:
            raise UserError(
                f"{self.file}: {self.name!r} holds {self.cells.type}, not text"
            ) from None

    def map(self, function: Callable[[str], object]) -> np.ndarray:
        """Of each cell's text. It is called once for each that is different."""
        texts, which = self.distinct()
        return np.array([function(text) for text in texts])[which]

    def where(self, rows: np.ndarray) -> str:
        return f"{self.file}, row {self.rows[rows.argmax()]}{and_more(rows)}"

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raise for the first `bad` cell, if there is one."""
        if bad.any():
            first = int(bad.argmax())
            value = str(self.cells[first]) if self.cells[first].is_valid else ""
            name = self.name or "the unnamed column"
            raise UserError(f"{self.file}, row {self.rows[first]}: {name} {value!r:.60} {problem}")


def and_more(rows: np.ndarray) -> str:
    return f" and {rows.sum() - 1:,} more" if rows.sum() > 1 else ""


def _chunks(cells: Cells) -> list[pa.Array]:
    return cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]


def _is_bare_figures(cells: Cells) -> bool:
    """Whether each cell begins with a digit and ends in no space. It reads just those two bytes."""
    for chunk in filter(len, _chunks(cells)):
        _, offsets, content = chunk.buffers()
        starts = np.frombuffer(offsets, np.int32)[chunk.offset :][: len(chunk) + 1]
        if chunk.null_count or (starts[1:] == starts[:-1]).any():
            return False
        text = np.frombuffer(content, np.int8)  # beyond ASCII is negative
        first, last = text[starts[:-1]], text[starts[1:] - 1]
        if first.min() < ord("0") or first.max() > ord("9") or last.min() <= ord(" "):
            return False
    return True


def as_numpy(array: Cells) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def distinct(cells: Cells) -> tuple[list[str], np.ndarray]:
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    if isinstance(encoded, pa.ChunkedArray):  # whose chunks share one dictionary
        encoded = encoded.combine_chunks()
    return encoded.dictionary.to_pylist(), as_numpy(encoded.indices)


def _number(mark: str) -> str:
    """The pattern of a number without sign or suffix. Groups of two digits are India's."""
    point, group = (r"\.", ",") if mark == "." else (",", r"\.")
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}})"
    return rf"(?:{whole}(?:{point}\d*)?|{point}\d+)(?:e[-+]?\d+)?"


def _parts(cells: Cells, mark: str) -> Cells:
    """Sign, digits and suffix; null where a cell is no number with this decimal mark."""
    text = pc.ascii_lower(pc.replace_substring_regex(cells, _DECORATION, ""))
    text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(.+)-$", r"-\1\2")  # accountants' minus
    text = pc.replace_substring_regex(text, r"^(?:true|yes)$", "1")
    text = pc.replace_substring_regex(text, r"^(?:false|no)$", "0")
    pattern = rf"^(?P<sign>[-−]?)\+?(?P<digits>{_number(mark)})(?P<suffix>[kmbt%万萬亿億]?)$"
    return pc.extract_regex(text, pattern)


def decimal_mark(columns: Iterable[Column]) -> str:
    """The mark that more cells of a table need. Where none needs either, a comma is ambiguous."""
    texts = [column for column in columns if column.is_text]
    if not any(
        pc.any(pc.match_substring(column.cells, ",")).as_py()
        or pc.any(pc.match_like(column.cells[:SAMPLE], "%.%.%")).as_py()
        for column in texts
    ):
        return "."
    for length in (SAMPLE, None):
        votes = 0
        for column in texts:
            cells = column.cells[:length]
            cells = cells.filter(pc.match_substring_regex(cells, "[.,]"))
            votes += _parts(cells, ",").null_count - _parts(cells, ".").null_count
        if votes:
            return "." if votes > 0 else ","
    for column in texts:
        column.refuse(
            column.matches(r"\d,\d{3}\b"),
            "could have a decimal comma or a thousands comma; set data.decimal to comma or point",
        )
    return "."


def numbers(column: Column, mark: str) -> np.ndarray:
    """float64, NaN where a cell is empty."""
    missing = column.missing
    cells = pc.if_else(missing, None, column.cells) if missing.any() else column.cells
    if mark == "." or not column.is_text:
        try:
            chunks = _chunks(pc.cast(cells, pa.float64(), safe=False))
            return np.concatenate([np.zeros(0), *map(as_numpy, chunks)])  # which may be written to
        except pa.ArrowException:
            if not column.is_text:
                column.refuse(~missing, "is not a number")
                return np.full(len(cells), np.nan)
    # Refuse a column of words before spending time on all of it.
    for length in (SAMPLE, None):
        parts = _parts(cells[:length], mark)
        column.refuse(
            as_numpy(pc.is_null(parts)) & ~missing[:length],
            f"is not a number with {mark!r} as its decimal mark; fix the cell, or set "
            "data.decimal or data.roles",
        )
        if len(cells) <= SAMPLE:
            break
    digits = pc.replace_substring(pc.struct_field(parts, "digits"), "," if mark == "." else ".", "")
    values = as_numpy(pc.cast(pc.replace_substring(digits, ",", "."), pa.float64()))
    suffixes, which = distinct(pc.struct_field(parts, "suffix").fill_null(""))
    negative = as_numpy(pc.not_equal(pc.struct_field(parts, "sign").fill_null(""), ""))
    multiples = np.array([_MULTIPLES[suffix] for suffix in suffixes])
    return np.where(negative, -values, values) * multiples[which]


def returns(column: Column, mark: str, *, percent: bool = False) -> np.ndarray:
    """As fractions. French marks a missing one with -99.99 or -999, and CRSP with a letter or with
    one of -44 to -99."""
    if (letters := column.matches("^[A-Z]$")).any():
        column = replace(column, cells=pc.if_else(letters, None, column.cells))
    values = numbers(column, mark)
    codes = (-99.99, -999, *(() if percent else range(-99, -43, 11)))
    values[np.isin(values.round(4), codes)] = np.nan
    if percent:
        values /= np.where(column.matches("%"), 1, 100)
    column.refuse(
        (values < -1) | np.isinf(values),
        "is a loss of more than 100%"
        + "; if these are percent, say so in data.returns" * (not percent),
    )
    return values


def restore_decimals(values: np.ndarray) -> None:
    """In place, for numbers that were float32: the shortest decimal that each stands for, so that
    11.39999962 is 11.4 again. Rounding to 6 digits finds any shorter one too, and 9 always do."""
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        left = np.flatnonzero(np.isfinite(block) & (block != 0))
        for digits in range(6, 10):
            wide = block[left]
            scale = _POWERS[digits - 1 - np.floor(np.log10(np.abs(wide))).astype(int)]
            short = np.rint(wide * scale) / scale
            with np.errstate(over="ignore"):
                fits = short.astype(np.float32) == wide
            block[left] = np.where(fits, short, wide)
            left = left[~fits]


def ratios(column: Column, mark: str) -> np.ndarray:
    """Numbers, or the terms of splits, such as 2:1. Other words are NaN."""
    try:
        return numbers(column, mark)
    except UserError:
        texts, which = column.distinct()
        terms = map(_TERMS.fullmatch, texts)
        return np.array([float(t[1]) / float(t[2]) if t else np.nan for t in terms])[which]
