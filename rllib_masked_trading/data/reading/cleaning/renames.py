"""A ticker that is renamed is one history, and no delisting."""

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.columns.headings import ALIAS, ID
from rllib_masked_trading.data.reading.columns.vendors import PREVIOUS_CLOSES
from rllib_masked_trading.data.settings import DataSettings

BETWEEN = 5 * DAY  # from the old ticker's last bar to the new one's first, at most
JOINS_ALONE, JOINS = 0.1, 0.03  # how near their prices are: with no other symbol, and among others
LISTED = 20  # pairs in one message


def join(rows: Rows, settings: DataSettings) -> None:
    """Give each history its last name, by permanent ids and then by `data.renames`."""
    former, old = rows.symbols, rows["symbol"]
    names = [_last_name(name, settings) for name in former]
    rows.symbols = sorted(set(names))
    codes = np.searchsorted(rows.symbols, names).astype(np.int32)
    rows.fields["symbol"] = codes[_by_ids(rows, old) if ID in rows.fields else old]
    renamed = {name: to for name, to in _aliases(former, old, rows).items() if name != to}
    if renamed:
        pairs = ", ".join(f"{name} is {to}" for name, to in list(renamed.items())[:LISTED])
        rows.notes.append(f"{rows.files[0]}: renamed tickers keep one history: {pairs}")
    rows.aliases = _aliases(rows.texts[ALIAS], rows[ALIAS], rows) if ALIAS in rows.fields else {}
    rows.aliases |= renamed


def _last_name(name: str, settings: DataSettings) -> str:
    for _ in settings.renames:
        name = settings.renames.get(name) or name
    return name


def _pairs(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The different pairs of two arrays of codes, and which of them each row has."""
    pairs, which = np.unique(one.astype(np.int64) << 32 | other, return_inverse=True)
    return pairs >> 32, pairs & 0xFFFFFFFF, which


def _by_ids(rows: Rows, symbol: np.ndarray) -> np.ndarray:
    """Each row's ticker becomes the last of its id. Not if that id has two at once, as an ISIN has
    on two exchanges; nor if the ids only number the rows."""
    ids, tickers, which = _pairs(rows[ID], symbol)
    if 2 * len(ids) > len(rows) and len(ids) > 2 * len(rows.symbols):
        del rows.fields[ID]
        return symbol
    last = np.full(len(ids), rows["time"].min())
    np.maximum.at(last, which, rows["time"])
    for each in np.unique(ids[1:][(np.diff(ids) == 0) & (ids[1:] > 0)]).tolist():
        own = np.flatnonzero(ids == each)
        times = rows["time"][rows[ID] == each]
        if len(np.unique(times)) == len(times):
            tickers[own] = tickers[own[last[own].argmax()]]
    return tickers[which]


def _aliases(names: list[str], codes: np.ndarray, rows: Rows) -> dict[str, str]:
    """Those of `names` that stand for one symbol."""
    named, symbols, _ = _pairs(codes, rows["symbol"])
    alone = np.bincount(named)[named] == 1
    return {names[i]: rows.symbols[j] for i, j in zip(named[alone], symbols[alone], strict=True)}


def unsettled(rows: Rows, settings: DataSettings) -> str | None:
    """Ask about a symbol that ends as another begins at its price. Where that may well be chance,
    as among many symbols with no previous close, it is a warning. `rows` are sorted."""
    if settings.reader_version < 3 or rows.fields.keys() & {ID, ALIAS}:
        return None
    (firsts, lasts), time, close = rows.ends(), rows["time"], rows["close"]
    previous = next((rows[key] for key in PREVIOUS_CLOSES if key in rows.fields), None)
    waits = np.maximum(1.5 * (time[lasts] - time[firsts]) / np.maximum(lasts - firsts, 1), BETWEEN)
    sure: dict[str, str] = {}
    unsure: dict[str, str] = {}
    for i in np.flatnonzero(time[lasts] < time[firsts].max()).tolist():
        last, old = lasts[i], rows.symbol_at(lasts[i])
        after = time[firsts] - time[last]
        alone = np.count_nonzero((after <= 0) & (time[lasts] >= time[last])) == 1
        for first in firsts[(after > 0) & (after <= waits[i]) & (old not in settings.renames)]:
            new, gap = rows.symbol_at(first), abs(rows["open"][first] / close[last] - 1)
            said = np.nan if previous is None else abs(previous[first] / close[last] - 1)
            own_file = alone and rows["file"][first] == rows["file"][last]
            if said < 1e-6 or (own_file and gap < JOINS_ALONE and new.lower() != old.lower()):
                sure[old] = new
            elif gap < JOINS and np.isnan(said):
                unsure[old] = new
    if unsure:
        rows.notes.append(f"{settings.source_name}: warning: {_question(unsure)}")
    return f"{settings.source_name}: {_question(sure)}" if sure else None


def _question(pairs: dict[str, str]) -> str:
    listed = ", ".join(f"{old!r}: {new!r}" for old, new in list(pairs.items())[:LISTED])
    old, new = next(iter(pairs.items()))
    more = f", and {len(pairs) - 1:,} more do likewise" * (len(pairs) > 1)
    return (
        f"{old!r} ends as {new!r} begins at its price{more}, which would count as a delisting. Set "
        f"data.renames to {{{listed}}} if that is a new ticker, or to {{{old!r}: null}} if not"
    )
