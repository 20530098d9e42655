"""Which of a table's columns make up the bars of one ticker, or of a whole long table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from rllib_masked_trading.data.bars import ADJUSTED, CONTRACT, SECTOR, TRADED
from rllib_masked_trading.data.reading.columns import headings, vendors
from rllib_masked_trading.data.reading.columns.headings import ALIAS, DELISTING, ID, RETURN, plain
from rllib_masked_trading.data.settings import MAX_COLUMNS, DataSettings
from rllib_masked_trading.errors import UserError

# The columns that may show splits, the most telling first.
ADJUSTING = (RETURN, *vendors.PREVIOUS_CLOSES, *vendors.FACTORS, *vendors.RETURNS)


@dataclass(frozen=True)
class Layout:
    file: str
    settings: DataSettings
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
        roles = _roles(file, names, settings)
        required = {}
        for name in (*settings.needed_columns, *settings.flags):
            position = headings.find_column(names, name)
            if (position := roles.get(name) if position is None else position) is not None:
                required[name] = position
            elif name in settings.needed_columns:
                raise headings.no_column(file, names, name, settings.needed_columns[name])
        if settings.book_columns and (position := headings.find_column(names, SECTOR)) is not None:
            roles[SECTOR] = position
        # These stay columns too, since they may turn out to mean something else.
        used = {i for role, i in roles.items() if role not in (CONTRACT, ID, RETURN)}
        used.update(required.values())
        optional = {
            name: i
            for i, name in names.items()
            if every_column and i not in used and plain(name) not in ("", "unnamed0", "unix")
        }
        where = {
            headings.named_column(file, names, name, "data.where"): allowed
            for name, allowed in settings.where.items()
        }
        optional = dict(list(optional.items())[:MAX_COLUMNS])
        free = headings.without(names, roles) if settings.reader_version > 1 else {}
        shown = [*ADJUSTING, *vendors.DIVIDENDS, plain(TRADED)]
        if settings.reader_version < 3:
            shown = [key for key in shown if key not in vendors.LATER_COLUMNS]
        if headings.role_of(names[roles["close"]]) == ADJUSTED:
            shown = [key for key in shown if key not in vendors.DIVIDENDS]
        adjustments = headings.by_heading(free, shown * (settings.adjust and not settings.returns))
        statuses = headings.by_heading(free, vendors.SUSPENDED)
        return cls(file, settings, names, roles, required, optional, where, adjustments, statuses)

    @property
    def numeric(self) -> list[int]:
        values = [self.roles[role] for role in headings.VALUES if role in self.roles]
        return [*values, *self.required.values()]

    @property
    def unused(self) -> dict[int, str]:
        taken = (self.roles, self.required, self.adjustments, self.statuses)
        used = {i for each in taken for i in each.values()} | self.where.keys()
        used |= {*headings.time_columns(self.names), *headings.headed(self.names, vendors.BAR_ENDS)}
        return {i: name for i, name in self.names.items() if i not in used}

    @property
    def marks_midpoints(self) -> bool:
        """CRSP puts a minus before a price that is a quote, on a day with no trade."""
        return plain(self.names[self.roles["close"]]) in vendors.CRSP_PRICES

    def describe(self) -> dict[str, str]:
        return {role: self.names[position] for role, position in self.roles.items()}


def _roles(file: str, names: dict[int, str], settings: DataSettings) -> dict[str, int]:
    chosen: dict[str, str | None] = {"target": None}
    chosen.update(settings.roles.items())
    roles = headings.find_roles(file, names, chosen, settings.reader_version)
    free = headings.without(names, roles)
    if settings.returns:  # any prices beside them are not those that they compound to
        named = [] if "close" in chosen else headings.headed(free, vendors.HOLDING_RETURNS)
        close = [*named, *(roles[role] for role in ("close", ADJUSTED) if role in roles)]
        roles = {role: i for role, i in roles.items() if role not in headings.VALUES}
        roles |= {"close": close[0]} if close else {}
    if "close" not in roles and ADJUSTED in roles:
        roles["close"] = roles.pop(ADJUSTED)
        if settings.reader_version > 2 and not roles.keys() & {"open", "high", "low"}:
            bare = {i: re.sub(r"^adj(usted)?|adj$", "", plain(name)) for i, name in free.items()}
            for role in {"open", "high", "low", "volume"} - roles.keys() - chosen.keys():
                roles |= dict(zip([role], headings.headed(bare, [role]), strict=False))
    elif "close" not in roles and len(values := headings.headed(free, vendors.SOME_VALUE)) == 1:
        roles |= {"close": values[0]} if len(list(filter(None, free.values()))) == 1 else {}
    for role in ("timestamp", "close"):
        if role not in roles:
            other = "data.returns if it holds returns, data.wide if each is a symbol, "
            raise UserError(
                f"{file}: no {role} column among {headings.listing(names.values())}. Name it with "
                f"data.roles.{role}, or set {other * (role == 'close')}data.skip_rows if this is "
                "not the header"
            )
    if settings.reader_version > 2:
        _add_rare_roles(roles, names, chosen)
    return roles


def _add_rare_roles(
    roles: dict[str, int], names: dict[int, str], chosen: Mapping[str, str | None]
) -> None:
    free = headings.without(names, roles)
    permno = headings.headed(free, ["permno"])
    crsp = bool(permno) or plain(names[roles["close"]]) in vendors.CRSP_PRICES
    for role, known in {
        CONTRACT: vendors.CONTRACTS,
        ID: vendors.IDS,
        RETURN: vendors.CRSP_RETURNS * crsp,
        DELISTING: vendors.DELISTING_RETURNS,
    }.items():
        if role not in chosen and (found := headings.headed(free, known)):
            roles[role] = found[0]
    # CRSP's tickers are reused, and often blank.
    if "symbol" not in chosen and roles.get(ID) in permno:
        roles[ALIAS], roles["symbol"] = roles.get("symbol", roles[ID]), roles.pop(ID)
