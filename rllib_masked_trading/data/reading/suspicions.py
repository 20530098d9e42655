"""Warnings about bars that are well formed but probably not what the user thinks."""

import re

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import within_symbol
from rllib_masked_trading.data.reading.headings import listing
from rllib_masked_trading.data.reading.rows import Rows

SPLITS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
SUSPICIOUS = 0.35  # rank correlation with the next return; real predictors stay far below it
SAMPLE = 50_000  # rows, enough to measure that to within 0.01


def unadjusted_splits(rows: Rows, factor: np.ndarray) -> list[str]:
    """A jump between a close and the next open by about a ratio that shares are split in."""
    offsets = rows.offsets()
    ratio = rows["close"][:-1] / rows["open"][1:]
    notes = []
    for i in np.flatnonzero(((ratio > 1.44) | (ratio < 1 / 1.44)) & within_symbol(offsets))[:1000]:
        symbol = np.searchsorted(offsets, i, side="right") - 1
        if factor[offsets[symbol]] != factor[offsets[symbol + 1] - 1]:
            continue  # the vendor adjusted this symbol, so the jump is real
        size = max(ratio[i], 1 / ratio[i])
        split = SPLITS[np.abs(np.log(SPLITS / size)).argmin()]
        if abs(size / split - 1) < (0.04 if split < 2 else 0.12):
            terms = f"{split:g}-for-1" if ratio[i] > 1 else f"1-for-{split:g}"
            notes.append(
                f"{rows.where(i + 1)}: warning: {rows.symbols[rows['symbol'][i]]} jumps from "
                f"{rows['close'][i]:.6g} to {rows['open'][i + 1]:.6g}, which looks like an "
                f"unadjusted {terms} split. Use adjusted prices, or an Adj Close column with "
                "data.adjust: true, or start after it with data.start"
            )
    return notes


def look_ahead(rows: Rows, source: str) -> list[str]:
    """A column whose value, or whose change, foretells the next return. The change gives away a
    column that holds tomorrow's price."""
    if not rows.columns:
        return []
    same = within_symbol(rows.offsets())
    inner = np.flatnonzero(same[:-1] & same[1:]) + 1
    inner = inner[:: len(inner) // SAMPLE + 1]
    close = rows["close"]
    future, past = close[inner + 1] / close[inner], close[inner] / close[inner - 1]
    # Where returns follow from the last one, as in a smooth series, any honest indicator predicts.
    bar = max(SUSPICIOUS, abs(_correlation(past, future)) + 0.1)
    notes = []
    for name, values in rows.columns.items():
        with np.errstate(invalid="ignore"):
            views = (values[inner], values[inner] - values[inner - 1])
        strength = max(abs(_correlation(view, future)) for view in views)
        if strength > min(bar, 0.95):
            notes.append(
                f"{source}: warning: the column {name!r} predicts the next return suspiciously "
                f"well (rank correlation {strength:.2f}), a sign of look-ahead. Unless it is known "
                "at its bar's close, shift it or keep it out of data.columns"
            )
    return notes


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Spearman's; 0 unless it is five standard errors from 0."""
    known = np.isfinite(a)
    a, b = (pd.Series(values[known]).rank().to_numpy() for values in (a, b))
    if len(a) < 3 or np.ptp(a) == 0 or np.ptp(b) == 0:
        return 0.0
    correlation = float(np.corrcoef(a, b)[0, 1])
    return correlation if abs(correlation) * len(a) ** 0.5 > 5 else 0.0


def pieces_as_symbols(rows: Rows, source: str) -> list[str]:
    """Symbols that never overlap in time are more likely one symbol, a file for each period."""
    offsets = rows.offsets()
    starts, ends = np.sort(rows["time"][offsets[:-1]]), np.sort(rows["time"][offsets[1:] - 1])
    if len(set(rows.files)) < 2 or len(starts) < 2 or (starts[1:] < ends[:-1]).any():
        return []
    return [
        f"{source}: warning: its {len(starts)} symbols never overlap in time. If the files are "
        "pieces of one history, name its symbol with data.symbol"
    ]


def respelled_symbols(rows: Rows, source: str) -> list[str]:
    """They are not merged, because Polygon's BCpC and BCPC are different shares."""
    spellings: dict[str, list[str]] = {}
    for symbol in rows.symbols:
        spellings.setdefault(re.sub(r"\W", "", symbol.casefold()), []).append(symbol)
    alike = next((names for names in spellings.values() if len(names) > 1), None)
    if not alike:
        return []
    return [
        f"{source}: warning: {listing(alike)} differ only in case or punctuation, and count as "
        "different symbols. If they are one, spell them alike"
    ]
