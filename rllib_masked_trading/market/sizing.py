"""The weight of a level: its position's value over equity, which may follow the volatility."""

from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.features import rolling
from rllib_masked_trading.data.periods import Span
from rllib_masked_trading.data.years import bars_per_year
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.risk import past_returns
from rllib_masked_trading.market.settings import AccountSettings, MarketSettings
from rllib_masked_trading.market.settings.symbol import SymbolSettings

SAME_CALENDAR = 0.1  # symbols whose bars a year are within this share of the usual number use it


def level_weights(
    bars: Bars, account: AccountSettings, symbols: Sequence[str | None] | None = None
) -> np.ndarray:
    """`[bars]`: the weight of level 1 in an order at that close, or 0 where there is no volatility
    to size it by. `symbols` stands in for the bars' own.

        target_volatility / √(bars_per_year × variance)
    """
    target = bars.by_row([_target_per_bar(account, symbol) for symbol in symbols or bars.symbols])
    returns = past_returns(bars, account.volatility_bars)
    volatility = np.sqrt(returns["variance"]) * (returns["count"] == account.volatility_bars)
    return np.where(target > 0, rolling.ratio(target, volatility), 1.0)


def _target_per_bar(account: AccountSettings, symbol: str | None) -> float:
    own = account.by_symbol.get(symbol or "")
    if not (target := (own and own.target_volatility) or account.target_volatility):
        return 0.0
    if not (yearly := (own and own.bars_per_year) or account.bars_per_year):
        raise UserError("account.target_volatility needs account.bars_per_year here")
    return target / yearly**0.5


def with_bars_per_year(settings: MarketSettings, bars: Bars, training: Span) -> AccountSettings:
    """The account, with that counted if it is needed and unset. A symbol on another calendar than
    most gets its own, and one with too few `training` bars is counted on all that it has."""
    account, counts = settings.account, {}
    if account.bars_per_year or not settings.reads_volatility:
        return account
    for i, symbol in enumerate(bars.symbols):
        time = bars.time[bars.rows(i)]
        trained = time[slice(*np.searchsorted(time, training))]
        if len(time) > account.volatility_bars:
            enough = len(trained) > account.volatility_bars
            calendar = bars.calendars[i] if bars.calendars else None
            counts[symbol] = max(float(bars_per_year(trained if enough else time, calendar)), 1.0)
    if not counts:
        raise UserError(
            f"account.volatility_bars is {account.volatility_bars}, and no symbol has that many "
            "returns; lower it, or use more bars"
        )
    usual, by_symbol = sorted(counts.values())[len(counts) // 2], dict(account.by_symbol)
    for symbol, count in counts.items():
        if abs(count / usual - 1) > SAME_CALENDAR:
            own = by_symbol.get(symbol, SymbolSettings())
            by_symbol[symbol] = own.model_copy(update={"bars_per_year": own.bars_per_year or count})
    return account.model_copy(update={"bars_per_year": usual, "by_symbol": by_symbol})


def typical_weight(weights: np.ndarray) -> float:
    """That of the mean variance, among those that are known."""
    known = weights[weights > 0]
    return float(np.mean(known**-2.0) ** -0.5) if len(known) else 1.0
