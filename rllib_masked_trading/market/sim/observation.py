"""What the policy sees: a window of features, then its account. Scalar, like the ledger."""

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.kernel.exits import STOP_LOSS, stop_price
from rllib_masked_trading.market.kernel.ledger import equity_at, unrealized_return
from rllib_masked_trading.market.kernel.records import Account, Bar, Terms

ACCOUNT_FEATURES = 3
LIMIT_FEATURES = 11  # with `rules.observe_limits`; docs/rules.md lists them


@inlined
def account_features(terms: Terms) -> int:
    return ACCOUNT_FEATURES + (LIMIT_FEATURES if terms.observe_limits > 0 else 0)


@inlined
def observe(
    account: Account, bar: Bar, features: np.ndarray, row: int, terms: Terms, out: np.ndarray
) -> None:
    """Write the window of `features` (`[bars, width]`) that ends at `row`, oldest first, and the
    account's state."""
    size = max(out.shape[0] - account_features(terms), 0)
    # A window is one run of memory. Known not to be negative, its copy is vectorised.
    flat, start = features.flat, max((row + 1) * features.shape[1] - size, 0)
    for i in range(size):
        out[i] = flat[start + i]
    gain = unrealized_return(account, bar.close) / (10 * terms.volatility)
    out[size] = account.level / terms.leverage
    out[size + 1] = gain / (1 + abs(gain))
    out[size + 2] = account.bars_in_position / (account.bars_in_position + 16)
    if terms.observe_limits > 0:
        _observe_limits(account, bar, terms, out, size + ACCOUNT_FEATURES)


@inlined
def _observe_limits(account: Account, bar: Bar, terms: Terms, out: np.ndarray, at: int) -> None:
    """Each is 0 when its rule is off or far, and 1 when it binds."""
    equity = equity_at(account, bar.close)
    for i in range(LIMIT_FEATURES):
        out[at + i] = 0
    out[at] = _share(account.cooldown, terms.cooldown_bars)
    out[at + 1] = _used(equity, account.peak_equity, account.max_drawdown, terms.max_drawdown)
    if bar.ends_today:
        out[at + 2] = _used(
            equity, account.day_start_equity, account.day_loss, terms.daily_loss_limit
        )
        out[at + 3] = _share(account.trades_today, terms.max_trades_per_day)
        out[at + 4] = terms.t_plus_one * _share(account.bought_today, account.quantity)
    if account.quantity == 0:
        return
    out[at + 5] = _share(terms.min_hold_bars - account.bars_held, terms.min_hold_bars)
    out[at + 6] = _share(account.bars_in_position, terms.max_hold_bars)
    stop, kind = stop_price(account, terms)
    if account.exit_due:
        out[at + 7] = 1
    elif kind:
        start = account.entry_price if kind == STOP_LOSS else account.best_price
        out[at + 7] = _share((start - bar.close) / (start - stop), 1.0) if start != stop else 1.0
    out[at + 8] = _share(unrealized_return(account, bar.close), terms.take_profit)
    leverage = abs(account.quantity) * bar.close / max(equity, 1e-100)
    out[at + 9] = _share(leverage, terms.max_real_leverage)
    out[at + 10] = _share(leverage * terms.maintenance_margin, 1.0)


@inlined
def _share(part: float, whole: float) -> float:
    return min(max(part / whole, 0.0), 1.0) if whole > 0 else 0.0


@inlined
def _used(equity: float, start: float, worst: float, limit: float) -> float:
    """How much of a limit on losses the present loss takes. Once reached, it stays so."""
    return 1.0 if worst >= limit else _share(_share(start - equity, start), limit)
