"""Terms that vary by symbol or by bar, from the settings and the bars' columns."""

import difflib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rllib_masked_trading.data.bars import Bars, iso_time, within_symbol
from rllib_masked_trading.data.corporate_actions import find_actions
from rllib_masked_trading.data.features import rolling
from rllib_masked_trading.data.futures import find_rolls, roll_gaps
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.ledger import ROUNDING
from rllib_masked_trading.market.settings import AccountSettings
from rllib_masked_trading.market.sizing import level_weights

THINNESS = "volatility / √volume"  # a column, where it was worked out from more bars than are kept
PER_SHARE = ("spread", "fee_per_share", "max_volume_share")
WHOLE = 1e-12  # a count this near to a whole one, as a share of it, only differs by rounding
NO_VOLUME = 1e30  # the thinness at which any order has the largest impact


def terms_vary(account: AccountSettings, terms: np.ndarray, adjusted: bool) -> bool:
    """By symbol or by bar. `adjusted` bars have other prices than those that were traded."""
    per_share = account.impact or (adjusted and any(terms[n].any() for n in PER_SHARE))
    by_bar = account.columns or per_share or account.traded_prices or account.target_volatility
    return bool(account.by_symbol or by_bar or account.future or account.is_foreign)


def make_rates(
    bars: Bars,
    account: AccountSettings,
    terms: np.ndarray,
    times: float = 1,
    symbols: Sequence[str | None] | None = None,
) -> np.ndarray:
    """RATES for each bar, or none if `terms[0]` holds for all. `times` is that of the terms, and
    `symbols` stands in for the bars' own."""
    rolled, bars = bars, bars.unrolled
    _check_lots(bars, account, terms)
    if not terms_vary(account, terms, adjusted=bool(bars.traded)):
        return records.no_rates()
    rates, columns = np.zeros(len(bars), records.RATES), bars.columns | bars.costs
    rates["terms"] = bars.by_row(own_terms(account, symbols or bars.symbols))
    for name in (*PER_SHARE, "impact", "short_rate"):
        rates[name] = terms[name][rates["terms"]]
    if account.borrow_column:
        rates["short_rate"] = times * columns[account.borrow_column]
    if account.funding_column:
        rates["funding"][:-1] = columns[account.funding_column][1:]
    rates["level_weight"] = level_weights(rolled, account, symbols) if account.is_sized else 1
    rates["split"], rates["adjustment"] = 1, rolled.close / bars.close
    rates["rate"], rates["next_rate"] = bars.fx_rate, _at_next_bar(bars.fx_rate, bars)
    if account.traded_prices:
        rates["adjustment"] = rolled.close / bars.prices_as_traded()["close"]
        rates["split"], rates["dividend"] = find_actions(bars)
    elif bars.traded:  # an adjusted share stands for this many that were traded
        shares = bars.close / bars.traded["close"]
        rates["max_volume_share"] /= shares
        for name in ("spread", "fee_per_share"):
            rates[name] *= _at_next_bar(shares, bars)
    if bars.futures:
        rates["dividend"] += roll_gaps(bars)
        rates["rolls"][:-1] = find_rolls(bars)[1:]
    for rows in map(bars.rows, range(len(bars.symbols))):
        shares, at_fill = _shares_per_unit(bars, rows, rates["split"], account.traded_prices)
        if account.spread_column:
            rates["spread"][rows] = times * columns[account.spread_column][rows] * shares / at_fill
        if THINNESS in columns:
            rates["impact"][rows] *= columns[THINNESS][rows]
        elif account.uses("impact"):
            own = thinness(rolled.close[rows], bars.volume[rows] / shares, account.impact_bars)
            rates["impact"][rows] *= own / np.sqrt(at_fill)
    return records.read_only(rates)


def _check_lots(bars: Bars, account: AccountSettings, terms: np.ndarray) -> None:
    """Lots of adjusted shares cost what no real lot did, and so tell of splits that are to come."""
    if not bars.traded or "traded_prices" in account.model_fields_set:
        return
    for row in np.flatnonzero(find_actions(bars)[0] != 1)[:1] if terms["lot_size"].any() else ():
        raise UserError(
            f"{bars.symbol_at(row)} split on {iso_time(bars.time[row + 1])[:10]}, so lot_size has "
            "two meanings. Set account.traded_prices to true for lots of the shares that were "
            "traded, or to false for lots of adjusted shares"
        )


def _shares_per_unit(
    bars: Bars, rows: slice, split: np.ndarray, traded_prices: bool
) -> tuple[np.ndarray | float, np.ndarray | float]:
    """For one symbol, in a unit that splits leave as it is: the shares that were traded at each
    bar, and those that the account counts at the next."""
    if traded_prices:
        after = np.cumprod(split[rows])
        return after / split[rows], after
    return bars.close[rows] / bars.traded["close"][rows] if bars.traded else 1.0, 1.0


def _at_next_bar(values: np.ndarray, bars: Bars) -> np.ndarray:
    return np.append(np.where(within_symbol(bars.offsets), values[1:], values[:-1]), values[-1])


def own_terms(account: AccountSettings, symbols: Sequence[str | None]) -> np.ndarray:
    """Each one's place in what `make_terms` gives."""
    places: dict[str | None, int] = {symbol: 1 + i for i, symbol in enumerate(account.by_symbol)}
    return np.array([places.get(symbol, 0) for symbol in symbols], np.int64)


def thinness(close: np.ndarray, volume: np.ndarray, bars: int) -> np.ndarray:
    """Root mean square return over the root of mean volume: of one symbol's last `bars`, or of
    those that it has. To the last bit, it does not depend on earlier ones."""

    def mean(values: np.ndarray) -> np.ndarray:
        total = rolling.total(np.append(np.zeros(bars), values), bars)[bars:]
        return total / np.arange(1, len(values) + 1).clip(max=bars)

    variance = np.append(0.0, mean((close[1:] / close[:-1] - 1) ** 2))
    return np.sqrt(rolling.ratio(variance, mean(volume), NO_VOLUME**2))


def term(name: str, terms: np.ndarray, rates: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """That field of `costs.terms_at`, for each of `rows`. Of those that `set_rate` converts, only
    the sizes are converted here."""
    if not len(rates):
        return terms[name][np.zeros_like(rows)]
    if name in records.Rates.__annotations__:
        return rates[name][rows]
    values = terms[name][rates["terms"][rows]]
    return values * rates["rate"][rows] if name in ("multiplier", "lot_size") else values


def contracts(units: Any, multiplier: np.ndarray | float) -> Any:
    """A quantity as users count it. A whole number comes out whole."""
    if np.all(multiplier == 1):
        return units
    return np.where(multiplier == 1, units, whole_if_near(units / multiplier, 1.0, WHOLE))[()]


def as_shown(
    accounts: np.ndarray, multiplier: np.ndarray | float, futures: np.ndarray | float
) -> np.ndarray:
    """ACCOUNT records as users see them, given the value of the `futures` in each one's book."""
    if np.all(multiplier == 1) and not np.any(futures):
        return accounts
    accounts = accounts.copy()
    accounts["cash"] += futures
    for name in ("quantity", "bought_today"):
        accounts[name] = contracts(accounts[name], multiplier)
    return accounts


def futures_held(
    accounts: np.ndarray, tape: np.ndarray, terms: np.ndarray, rates: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """The value of each account's position at its row's close, or 0 if that is no future."""
    if not terms["future"].any():
        return np.zeros(rows.shape)
    return accounts["quantity"] * tape["close"][rows] * term("future", terms, rates, rows)


def take_in_units(
    accounts: np.ndarray, terms: np.ndarray, rates: np.ndarray, rows: np.ndarray
) -> None:
    """The reverse of `contracts`, in place, for accounts at those rows."""
    if set(terms["multiplier"].tolist()) != {1} or (
        len(rates) and (rates["rate"][rows] != 1).any()
    ):
        multiplier, lot = (term(name, terms, rates, rows) for name in ("multiplier", "lot_size"))
        for name in ("quantity", "bought_today"):
            accounts[name] = whole_if_near(accounts[name] * multiplier, lot * (multiplier != 1))


def whole_if_near(
    units: np.ndarray | float, lot: np.ndarray | float, near: float = ROUNDING
) -> np.ndarray:
    """So that whole lots are the kernel's to the last bit, and not an order of 1e-13."""
    whole = np.round(units / np.where(lot > 0, lot, 1)) * lot
    return np.where(np.abs(units - whole) <= near * np.abs(whole), whole, units)


def check_volume(bars: Bars, account: AccountSettings) -> None:
    for i, symbol in enumerate(bars.symbols if account.uses("impact") else ()):
        impact = account.of(symbol).impact
        if impact and not bars.volume[bars.rows(i)].any():
            raise UserError(
                f"account.impact needs volume, and the bars of {symbol} have none; to exempt it, "
                f"set account.by_symbol.{symbol}.impact to 0"
            )


def check_symbols(bars: Bars, account: AccountSettings, chosen: Sequence[str] | None) -> None:
    """Refuse costs that would apply to nothing, unless `data.symbols` has `chosen` only some."""
    for symbol in () if chosen else sorted(account.by_symbol.keys() - set(bars.symbols)):
        nearest = difflib.get_close_matches(symbol, bars.symbols, n=1, cutoff=0)[0]
        raise UserError(
            f"account.by_symbol names {symbol!r}, which these bars lack; did you mean {nearest!r}? "
            "Correct or remove that entry, or list the symbols to trade in data.symbols"
        )
