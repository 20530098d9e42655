"""Which column holds what."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from rllib_masked_trading.data.reading.columns.vendors import (
    BAR_ENDS,
    HEADINGS,
    LANGUAGES,
    VENDORS,
    Vendor,
)
from rllib_masked_trading.errors import UserError

Headings = Mapping[str, tuple[str, ...]]  # by role, best first

VALUES = ("open", "high", "low", "close", "adj_close", "volume")
_ROLES = {heading: role for role in reversed(HEADINGS) for heading in HEADINGS[role]}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """`<CLOSE>`, `Close (USD)` and `4. close` are all `close`."""
    name = re.sub(r"^\d\. |(?<=\w)\s*[(\[][^()\[\]]*[)\]]$", "", name.strip())
    return re.sub(r"[\W_]", "", name.casefold())


def role_of(name: str) -> str | None:
    return _ROLES.get(plain(name))


def _unaccented(key: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKD", key))


_WORLD = {
    role: (
        *english,
        *(_unaccented(plain(h)) for row in LANGUAGES.values() for h in row.get(role, "").split()),
    )
    for role, english in HEADINGS.items()
}
_WORLD_ROLES = {heading: role for role in reversed(_WORLD) for heading in _WORLD[role]}


def role_in_any_language(name: str) -> str | None:
    return _WORLD_ROLES.get(_unaccented(plain(name)))


def unique(names: list[str]) -> list[str]:
    """A repeated name becomes `Plot.1`, `Plot.2`, as in pandas."""
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        result.append(f"{name}.{seen[name]}" if name and seen[name] else name)
        seen[name] += 1
    return result


def find_column(names: Mapping[int, str], wanted: str) -> int | None:
    """The column called `wanted`, or else the only one that differs just in case or spacing."""
    exact = [i for i, name in names.items() if name == wanted]
    near = [i for i, name in names.items() if _loose(name) == _loose(wanted)]
    return exact[0] if exact else near[0] if len(near) == 1 else None


def _loose(name: str) -> str:
    return re.sub(r"[\s_<>]", "", name.casefold())


def no_column(file: str, names: Mapping[int, str], wanted: str, setting: str) -> UserError:
    nearest = difflib.get_close_matches(wanted, names.values(), n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"it has {listing(names.values())}"
    return UserError(f"{file} has no column {wanted!r}, which {setting} names; {hint}")


def listing(names: Iterable[str], most: int = 12) -> str:
    items = [f"{name!r:.40}" for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def vendor_of(names: list[str]) -> Vendor | None:
    present, line = {plain(name) for name in names}, ",".join(names)
    for vendor in VENDORS:
        if (vendor.headings and present >= set(vendor.headings)) or (
            vendor.line and re.fullmatch(vendor.line, line)
        ):
            return vendor
    return None


def time_columns(names: Mapping[int, str], known: Headings = HEADINGS) -> list[int]:
    """Every column whose heading suggests the time, best first; failing that, an unnamed one."""
    found = _candidates(names, "timestamp", known)
    return found or [i for i, name in names.items() if plain(name) in ("", "index", "unnamed0")]


def headed(names: Mapping[int, str], headings: Iterable[str]) -> list[int]:
    """The columns that have one of `headings`, in the order of those."""
    keys = {i: _unaccented(_key(name)) for i, name in names.items()}
    return [i for heading in dict.fromkeys(headings) for i, key in keys.items() if key == heading]


def by_heading(names: Mapping[int, str], headings: Iterable[str]) -> dict[str, int]:
    """The first column of each of `headings` that there is."""
    return {_unaccented(_key(names[i])): i for i in reversed(headed(names, headings))}


def find_roles(
    file: str, names: Mapping[int, str], chosen: Mapping[str, str | None]
) -> dict[str, int]:
    """The position of each role that is present. `chosen` is `data.roles`.

    Other languages count only where English is not enough: beside `close`, a column `max` or
    `data` is the user's own.
    """
    roles = _roles_by(HEADINGS, file, names, chosen)
    if "timestamp" in roles and roles.keys() & {"close", "adj_close", "target"}:
        return roles
    return _roles_by(_WORLD | {"timestamp": _WORLD["timestamp"] + BAR_ENDS}, file, names, chosen)


def _roles_by(
    known: Headings, file: str, names: Mapping[int, str], chosen: Mapping[str, str | None]
) -> dict[str, int]:
    roles: dict[str, int] = {}
    for role, name in chosen.items():
        if name is not None:
            if (position := find_column(names, name)) is None:
                raise no_column(file, names, name, f"data.roles.{role}")
            roles[role] = position
    terse = not any(len(plain(names[i])) > 1 for i in _candidates(names, "close", known))
    if "symbol" not in chosen and {"T", "t"} <= set(names.values()):  # Polygon's ticker and time
        roles["symbol"] = next(i for i, name in names.items() if name == "T")
    for role in HEADINGS:
        if role in chosen or role in roles:
            continue
        free = {i: name for i, name in names.items() if i not in roles.values()}
        found = time_columns(free, known) if role == "timestamp" else _candidates(free, role, known)
        if role in VALUES and not terse:  # beside `close`, a column `v` is the user's own
            found = [i for i in found if len(plain(names[i]).encode()) > 1]
        if not found:
            continue
        twins = [names[i] for i in found if _key(names[i]) == _key(names[found[0]])]
        if len(twins) > 1 and role not in ("timestamp", "volume"):
            raise UserError(
                f"{file}: {listing(twins)} could each be the {role}; "
                f"choose one with data.roles.{role}"
            )
        roles[role] = found[0]
    return roles


def _key(name: str) -> str:
    return plain(re.sub(r"\.\d+$", "", name))


def _candidates(names: Mapping[int, str], role: str, known: Headings) -> list[int]:
    found = headed(names, known[role])
    if role == "volume":  # CryptoDataDownload: Volume BTC, Volume USD
        units = [i for i, name in names.items() if re.fullmatch(r"(?i)volume[ _][a-z]{3,5}", name)]
        found += sorted(units, key=lambda i: "usd" in _key(names[i]))
    return found


def by_ticker(header: list[str], tickers: list[str] | None) -> dict[str, dict[int, str]]:
    """Each symbol's columns, for a table that has symbols side by side; else all under ''."""
    pairs = list(zip(header, tickers, strict=False)) if tickers else _field_and_ticker(header)
    priced = {ticker for field, ticker in pairs if role_of(field)}
    pairs = [(field, ticker if ticker in priced else "") for field, ticker in pairs]
    shared = {i: field for i, (field, ticker) in enumerate(pairs) if not ticker}
    groups: dict[str, dict[int, str]] = {}
    for i, (field, ticker) in enumerate(pairs):
        if ticker:
            groups.setdefault(ticker, dict(shared))[i] = field
    return groups or {"": shared}


def _field_and_ticker(header: list[str]) -> list[tuple[str, str]]:
    """Undo how pandas and R flatten two levels: `('Close', 'A')`, `Close_A`, `A.Close`."""
    flat = [(name, "") for name in header]
    # Nothing but tickers is a table of closes. C, T and V are tickers too, unless among O, H, L, C.
    rest = [name for name in header if name == "T" or (name and role_of(name) != "timestamp")]
    fields = any(role_of(name) and len(name) > 1 for name in rest) or set("OHLC") <= set(rest)
    fields = fields or {"timestamp", "close"} <= set(map(role_in_any_language, rest))
    if not fields and all(re.fullmatch(r"[A-Z0-9^][A-Z0-9.=/-]{0,14}", name) for name in rest):
        return [("close", name) if name in rest else (name, "") for name in header]
    if any(role_of(name) in ("close", "adj_close") for name in header):
        return flat
    field = r"(?P<field>(?i:adj[ _.]?close|open|high|low|close|volume))"
    for forms in (
        [r"\('(?P<field>.*)', '(?P<ticker>.*)'\)", r"\('(?P<ticker>.*)', '(?P<field>.*)'\)"],
        [rf"{field}[_. ](?P<ticker>.+)", rf"(?P<ticker>.+?)[_. ]{field}"],
    ):
        for form in forms:
            matches = [re.fullmatch(form, name) for name in header]
            if any(m and m["ticker"] and role_of(m["field"]) == "close" for m in matches):
                return [
                    (m["field"], m["ticker"]) if m else (name, "")
                    for m, name in zip(matches, header, strict=True)
                ]
    return flat
