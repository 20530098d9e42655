"""Which column holds what."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from rllib_masked_trading.data.reading.columns import vendors
from rllib_masked_trading.data.reading.columns.vendors import FIRST_HEADINGS, HEADINGS, Vendor
from rllib_masked_trading.errors import UserError

Headings = Mapping[str, tuple[str, ...]]  # by role, best first

VALUES = ("open", "high", "low", "close", "adj_close", "volume")
# Roles that few tables have: a permanent id beside the tickers, or a ticker beside CRSP's ids; ...
ID, ALIAS = "id", "alias"
# ... and a holder's return that needs no checking: over the bar, and from the last to a delisting.
RETURN, DELISTING = "return to a holder", "delisting return"
UNNAMED = ("", "index", "unnamed0")
_ROLES = {heading: role for role in reversed(HEADINGS) for heading in HEADINGS[role]}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """`<CLOSE>`, `Close (USD)` and `4. close` are all `close`."""
    name = re.sub(r"^\d\. |(?<=\w)\s*[(\[][^()\[\]]*[)\]]$", "", name.strip())
    return re.sub(r"[\W_]", "", name.casefold())


def role_of(name: str) -> str | None:
    return _ROLES.get(plain(name))


def words(name: str) -> list[str]:
    """`OpenPx_1` has `open`, `px` and `1`."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


@lru_cache(maxsize=4096)
def _unaccented(text: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKD", text))


def _in_every_language(known: Headings) -> dict[str, tuple[str, ...]]:
    world = dict(known)
    for language in vendors.LANGUAGES.values():
        for role, foreign in language.items():
            world[role] += tuple(_unaccented(plain(heading)) for heading in foreign.split())
    return world | {"timestamp": (*world["timestamp"], *vendors.PERIODS)}


_WORLD, _FIRST_WORLD = _in_every_language(HEADINGS), _in_every_language(FIRST_HEADINGS)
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


def named_column(file: str, names: Mapping[int, str], wanted: str, setting: str) -> int:
    if (position := find_column(names, wanted)) is None:
        raise no_column(file, names, wanted, setting)
    return position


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
    for vendor in vendors.VENDORS:
        headed = vendor.headings and present >= set(vendor.headings)
        if headed or (vendor.line and re.fullmatch(vendor.line, line)):
            return vendor
    return None


def without(names: Mapping[int, str], roles: Mapping[str, int]) -> dict[int, str]:
    return {i: name for i, name in names.items() if i not in roles.values()}


def time_columns(names: Mapping[int, str], known: Headings = HEADINGS) -> list[int]:
    """Every column whose heading suggests the time, best first; failing that, an unnamed one."""
    found = _candidates(names, "timestamp", known)
    return found or [i for i, name in names.items() if plain(name) in UNNAMED]


def headed(names: Mapping[int, str], headings: Iterable[str]) -> list[int]:
    """The columns that have one of `headings`, in the order of those."""
    keys = {i: _unaccented(key(name)) for i, name in names.items()}
    present = set(keys.values())
    wanted = [heading for heading in dict.fromkeys(headings) if heading in present]
    return [i for heading in wanted for i in keys if keys[i] == heading]


def by_heading(names: Mapping[int, str], headings: Iterable[str]) -> dict[str, int]:
    """The first column of each of `headings` that there is."""
    return {_unaccented(key(names[i])): i for i in reversed(headed(names, headings))}


def find_roles(
    file: str, names: Mapping[int, str], chosen: Mapping[str, str | None], version: int = 3
) -> dict[str, int]:
    """The position of each role that is present. `chosen` is `data.roles`.

    Other languages count only where English is not enough: beside `close`, a column `max` or
    `data` is the user's own.
    """
    english, world = (HEADINGS, _WORLD) if version > 2 else (FIRST_HEADINGS, _FIRST_WORLD)
    roles = _roles_by(english, file, names, chosen)
    lacking = {"open", "volume"} - roles.keys() - chosen.keys() if version > 2 else set()
    foreign = any(role_in_any_language(n) in lacking and not role_of(n) for n in names.values())
    if "timestamp" in roles and roles.keys() & {"close", "adj_close", "target"} and not foreign:
        return roles
    times = world["timestamp"] + vendors.BAR_ENDS
    return _roles_by({**world, "timestamp": times}, file, names, chosen)


def _roles_by(
    known: Headings, file: str, names: Mapping[int, str], chosen: Mapping[str, str | None]
) -> dict[str, int]:
    roles = {
        role: named_column(file, names, name, f"data.roles.{role}")
        for role, name in chosen.items()
        if name is not None
    }
    terse = not any(len(plain(names[i])) > 1 for i in _candidates(names, "close", known))
    if "symbol" not in chosen and {"T", "t"} <= set(names.values()):  # Polygon's ticker and time
        roles["symbol"] = next(i for i, name in names.items() if name == "T")
    for role in HEADINGS:
        if role in chosen or role in roles:
            continue
        free = without(names, roles)
        found = time_columns(free, known) if role == "timestamp" else _candidates(free, role, known)
        if role in VALUES and not terse:  # beside `close`, a column `v` is the user's own
            found = [i for i in found if len(plain(names[i]).encode()) > 1]
        if not found:
            continue
        twins = [names[i] for i in found if key(names[i]) == key(names[found[0]])]
        if len(twins) > 1 and role not in ("timestamp", "volume"):
            raise UserError(
                f"{file}: {listing(twins)} could each be the {role}; "
                f"choose one with data.roles.{role}"
            )
        roles[role] = found[0]
    return roles


def key(name: str) -> str:
    """`plain`, and without the number that `unique` gave it."""
    return plain(re.sub(r"\.\d+$", "", name))


def _candidates(names: Mapping[int, str], role: str, known: Headings) -> list[int]:
    found = headed(names, known[role])
    if role == "volume":  # CryptoDataDownload: Volume BTC, Volume USD
        units = [i for i, name in names.items() if re.fullmatch(r"(?i)volume[ _][a-z]{3,5}", name)]
        found += sorted(units, key=lambda i: "usd" in key(names[i]))
    return found
