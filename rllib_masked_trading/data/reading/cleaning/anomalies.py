"""Bars that are well formed but probably not what the user thinks."""

import re

import numpy as np

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.features.entries import read_features
from rllib_masked_trading.data.leaks import OTHERS, TARGETS, LeakTest
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.data.settings import DataSettings

SEVERAL = 3  # symbols
JOINS = 0.1  # how near a piece's first open is to the last close of the piece before


def look_ahead(bars: Bars, settings: DataSettings) -> list[str]:
    """Said now, before any training. The verdict makes the same test."""
    source, labels = settings.source_name, [f.label for f in read_features(settings.features)]
    notes = [
        f"{source}: warning: data.trusted_columns names {name!r}, which is not among data.columns"
        for name in bars.trusted
        if name not in (*bars.columns, TARGETS, OTHERS, *settings.context, *labels)
    ]
    if doubted := [name for name in bars.columns if name not in bars.trusted]:
        test = LeakTest(bars)
        notes += [
            f"{source}: warning: the column {name!r} {leak}, a sign of look-ahead. Shift it, or "
            "keep it out of data.columns. If each value is known at its bar's close, list it in "
            "data.trusted_columns"
            for name in doubted
            if (leak := test.find(bars.columns[name]))
        ]
    return notes


def survivors(rows: Rows, source: str) -> list[str]:
    """Several symbols, of which none ends more than one of its own bars before the last."""
    firsts, lasts = rows.ends()
    ends = rows["time"][lasts]
    steps = (ends - rows["time"][firsts]) / np.maximum(lasts - firsts, 1)
    if len(ends) < SEVERAL or (ends + steps < ends.max()).any():
        return []
    return [
        f"{source}: warning: all {len(ends):,} symbols last to the final bar. If they were chosen "
        "from those that trade today, the failures are missing, and survivorship bias flatters "
        "any long position"
    ]


def pieces_as_symbols(rows: Rows, settings: DataSettings) -> str | None:
    """Files that each go on where another ends are more likely one symbol. As several, each would
    get a share of the cash and leave it idle for the rest of the time."""
    (firsts, lasts), time, file = rows.ends(), rows["time"], rows["file"]
    order = np.argsort(time[firsts])
    firsts, lasts = firsts[order[1:]], lasts[order[:-1]]
    follows = (time[firsts] > time[lasts]) & (file[firsts] != file[lasts])
    joins = np.abs(np.log(rows["open"][firsts] / rows["close"][lasts])) < JOINS
    is_chain = len(firsts) and all(follows & joins)
    if settings.symbols or settings.reader_version == 1 or not is_chain:
        return None
    return (
        f"{settings.source_name}: each of its {len(order)} files starts where another ends. If "
        "they are pieces of one history, name its symbol with data.symbol; if not, list "
        f"{listing(rows.symbols)} in data.symbols"
    )


def respelled_symbols(rows: Rows, source: str) -> list[str]:
    """They are not merged, because Polygon's BCpC and BCPC are different shares."""
    spellings: dict[str, list[str]] = {}
    for symbol in rows.symbols:
        spellings.setdefault(re.sub(r"\W", "", symbol.casefold()), []).append(symbol)
    alike = [names for names in spellings.values() if len(names) > 1]
    return [
        f"{source}: warning: {listing(names)} differ only in case or punctuation, and count as "
        "different symbols. If they are one, spell them alike"
        for names in alike[:1]
    ]
