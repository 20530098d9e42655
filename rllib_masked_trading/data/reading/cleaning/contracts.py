"""Which symbols are futures. Their prices stay as traded, and their adjusted close is in points."""

import numpy as np

from rllib_masked_trading.data.bars import ADJUSTED, CONTRACT
from rllib_masked_trading.data.reading.cleaning.rows import IN_POINTS, Rows
from rllib_masked_trading.data.reading.columns.headings import role_of
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

NEEDS = (
    "a future needs the columns close (the held contract's price), adj_close (back-adjusted by "
    "differences, and of any sign) and contract"
)
_ONLY_ADJUSTED = (
    "has only an adjusted close, which shows neither what a contract is worth nor when it rolls. "
    "Add the unadjusted price as a column close, and a column contract"
)


def set_apart(rows: Rows, settings: DataSettings, close_heading: str) -> None:
    """Move the futures' adjusted closes to the field IN_POINTS. `rows` are sorted."""
    declared = settings.futures or {}
    if not any(declared.values()) and (CONTRACT not in rows.fields or settings.reader_version < 3):
        return
    only_adjusted = role_of(close_heading) == ADJUSTED and "close" not in settings.roles
    close, is_future = rows["close"], np.zeros(len(rows), bool)
    adjusted = rows.fields.get(ADJUSTED, np.full(len(rows), np.nan))
    contract = rows.fields.get(CONTRACT, np.zeros(len(rows), np.int32))
    for own in rows.by_symbol():
        symbol = rows.symbol_at(own.start)
        about = f"{rows.file_at(own.start)}: {symbol}"
        by = _adjusted_by(close[own], adjusted[own], contract[own])
        shown = by == "differences" and contract[own].any()
        if not declared.get(symbol, declared.get("", shown)):
            if shown:
                raise UserError(
                    f"{about} is back-adjusted by differences, as a future is. Set account.future "
                    "to true, for all symbols or in account.by_symbol"
                )
            continue
        unadjusted, rolls = np.isnan(adjusted[own]).all(), np.diff(contract[own]).any()
        unnamed = by and not contract[own].any() and CONTRACT not in settings.roles
        for wrong, what in (
            (by == "ratios", "is adjusted by ratios, which misstates the points gained"),
            (only_adjusted, _ONLY_ADJUSTED),
            (unadjusted and rolls, "has rolls and no adjusted close. Add a column adj_close"),
            (unnamed, "has no contract, and so no rolls to pay for. Add a column contract"),
        ):
            if wrong:
                raise UserError(
                    f"{about} {what}. With account.future, {NEEDS}. Under other headings, name "
                    "them in data.roles"
                )
        is_future[own] = True
        if unadjusted:
            adjusted[own] = close[own]
    if is_future.any():
        rows.fields[IN_POINTS] = np.where(is_future, adjusted, np.nan)
        rows.fields[ADJUSTED] = np.where(is_future, np.nan, adjusted)
        rows.drop(is_future & ~np.isfinite(adjusted), "having no adjusted close")
        if np.isnan(rows[ADJUSTED]).all():
            del rows.fields[ADJUSTED]


def _adjusted_by(close: np.ndarray, adjusted: np.ndarray, contract: np.ndarray) -> str:
    """Which of the two stays the same while a contract is held. Neither, if it only copies."""
    held = (np.diff(contract) == 0) & (np.diff(close) != 0) & np.isfinite(np.diff(adjusted - close))
    apart = ~np.isclose(adjusted, close, rtol=1e-6, atol=0) & ~np.isnan(adjusted)
    if not apart.any():
        return ""
    with np.errstate(all="ignore"):
        by_ratios = np.abs(np.diff(adjusted / close) * close[1:])[held & apart[1:]]
    by_differences = np.abs(np.diff(adjusted - close))[held & apart[1:]]
    return "ratios" if np.mean(np.append(by_ratios < by_differences, 0)) > 0.6 else "differences"
