"""Tables that have their symbols side by side."""

import re
from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.data.reading.columns import headings, vendors
from rllib_masked_trading.data.reading.columns.headings import plain, role_in_any_language, role_of
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

Groups = dict[str, dict[int, str]]  # for each symbol, the heading that each of its columns has

FEW = 12  # columns, up to which a table may well be of one symbol
_TICKER = re.compile(r"[A-Z0-9^][A-Z0-9.=/-]{0,14}")
_LOWER_TICKER = re.compile(r"(?i)[a-z]{1,5}([.-][a-z]{1,2})?")
_FIELD = r"(?P<field>(?i:adj[ _.]?close|adjusted|px_last|(?:px_)?(?:open|high|low|close|volume)))"
_FLATTENED = (  # how pandas and R join two levels: `('Close', 'A')`, `Close_A`, `A.Close`
    r"\('(?P<field>.*)', '(?P<ticker>.*)'\)",
    r"\('(?P<ticker>.*)', '(?P<field>.*)'\)",
    rf"{_FIELD}[_. ](?P<ticker>.+)",
    rf"(?P<ticker>.+?)[_. ]{_FIELD}",
)
WHICH = "Set data.wide to true if each column is a symbol, or else name one in data.roles.close"


def by_symbol(
    file: str, names: dict[int, str], tickers: list[str] | None, settings: DataSettings
) -> Groups:
    """Each symbol's columns, if they are side by side; else all under ''."""
    header = list(names.values())
    if tickers:
        return _grouped(list(zip(header, tickers, strict=False)))
    if settings.wide is False or settings.roles.get("close") in header:
        return {"": names}
    if pairs := _unflattened(header):
        return _grouped(pairs)
    times = _times(names, settings)
    own = (*settings.needed_columns, *settings.flags)
    shared = {i: names[i] for name in own if (i := headings.find_column(names, name)) is not None}
    rest = {i: name for i, name in names.items() if name and i not in times and i not in shared}
    dated = bool(times) and bool(names[times[0]])
    if not rest or not (settings.wide or _are_symbols(file, [*rest.values()], dated, settings)):
        return {"": names}
    # A heading that comes again is the time of the columns to its right.
    blocks = [i for i in times if headings.key(names[i]) == headings.key(names[times[0]])]
    groups = {}
    for i, name in rest.items():
        mine = [max(t for t in blocks if t < i or t == blocks[0])] if len(blocks) > 1 else times
        groups[name] = {t: names[t] for t in mine} | shared | {i: "close"}
    return groups


def _grouped(pairs: Sequence[tuple[str, str]]) -> Groups:
    priced = {ticker for field, ticker in pairs if role_of(field)}
    pairs = [(field, ticker if ticker in priced else "") for field, ticker in pairs]
    shared = {i: field for i, (field, ticker) in enumerate(pairs) if not ticker}
    groups: Groups = {}
    for i, (field, ticker) in enumerate(pairs):
        if ticker:
            groups.setdefault(ticker, dict(shared))[i] = field
    return groups or {"": shared}


def _unflattened(header: list[str]) -> list[tuple[str, str]]:
    if any(role_of(name) in ("close", "adj_close") for name in header):
        return []
    for form in _FLATTENED:
        matches = [re.fullmatch(form, name) for name in header]
        if any(m and m["ticker"] and role_of(m["field"]) == "close" for m in matches):
            return [
                (m["field"], m["ticker"]) if m else (name, "")
                for m, name in zip(matches, header, strict=True)
            ]
    return []


def _times(names: dict[int, str], settings: DataSettings) -> list[int]:
    """T, DT and DAY are tickers, unless they come first. So are DATA and TIME, unless they repeat
    the first time's heading or complete it."""
    chosen = (settings.roles.get("timestamp"), settings.roles.get("time"))
    found = [
        i
        for i, name in names.items()
        if name in chosen
        or (
            role_in_any_language(headings.key(name)) in ("timestamp", "time")
            and (i == 0 or len(name.encode()) > 3)
        )
    ]
    for i in found[1:] if settings.reader_version > 2 else ():
        name, first = names[i], names[found[0]]
        is_its_part = name == first or (i - 1 in found and (first.isupper() or name == "TIME"))
        if re.fullmatch("[A-Z]{4}", name) and not is_its_part and name not in chosen:
            found.remove(i)
    unnamed = [i for i, name in names.items() if plain(name) in headings.UNNAMED]
    return [*found, *(i for i in unnamed if i == 0 and names[i])] if found else unnamed[:1]


def _are_symbols(file: str, names: list[str], dated: bool, settings: DataSettings) -> bool:
    """LOW, OPEN, C and V are tickers too. CLOSE, HIGH and VOLUME are not."""
    keys = [plain(name) for name in names]
    of_one = {*vendors.HOLDING_RETURNS, "permno", "symbol", "ticker"}.intersection(keys)
    if settings.returns:
        return not of_one
    in_a_row = any(sorted(keys[i : i + 4]) == [*"chlo"] for i in range(len(keys)))
    if in_a_row or (len(keys) == 1 and keys[0] in vendors.SOME_VALUE):
        return False
    fields = [key for key in keys if role_in_any_language(key) or key in of_one]
    words = {key for key in fields if len(key.encode()) > 1} - {"target"}
    if settings.reader_version < 3 and "c" in keys and words:
        return False
    many = len(keys) > max(FEW, 4 * len(words)) and all(map(_LOWER_TICKER.fullmatch, names))
    if many or all(map(_TICKER.fullmatch, names)):
        priced = any(role_of(word) in ("close", "adj_close") for word in words)
        no_ticker = any(len(word.encode()) > 4 or word in ("high", "last") for word in words)
        return not (no_ticker or (priced and 2 * len(words) > len(keys)))
    if "c" in keys and words <= {"low", "open"} and len(fields) < len(keys):
        name = names[keys.index("c")]
        raise UserError(f"{file}: {name!r} may be a ticker or the close. {WHICH}")
    # Any other names will do, if nothing among them sounds like a part of one bar.
    parts = {word for name in names for word in headings.words(name)}
    of_a_bar = "c" in keys or parts & {"close", "closing"} or parts >= {"high", "low"}
    if (
        of_a_bar
        or len(words) > 1
        or words - {"low", "open", "high"}
        or {*keys} & {*vendors.NOT_PRICES}
    ):
        return False
    return len(keys) > 1 or not dated


def check_symbols(file: str, closes: dict[str, np.ndarray], settings: DataSettings) -> None:
    """Refuse four columns that are one symbol's prices under headings that are not known: two stay
    just above and below the others, which cross."""
    names = list(closes)
    if settings.wide or settings.returns or settings.reader_version < 3 or len(names) > FEW:
        return
    for four in zip(names, names[1:], names[2:], names[3:], strict=False):
        if len({len(closes[name]) for name in four}) == 1:
            low, one, other, high = sorted((closes[name] for name in four), key=np.mean)
            within = (low <= np.minimum(one, other)) & (np.maximum(one, other) <= high)
            cross = (one < other).any() and (one > other).any()
            if cross and within.all() and np.median(high - 1.1 * low) < 0:
                raise UserError(
                    f"{file}: {headings.listing(four)} look like one symbol's open, high, low and "
                    f"close. {WHICH}"
                )
