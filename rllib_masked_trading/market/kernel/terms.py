"""The kernel's terms and levels, from an account's settings."""

import math
from typing import Any

import numpy as np

from rllib_masked_trading.market.kernel.records import LEVEL, SPARE, TERMS, TOUCH, WORD, Terms
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings

FEES_IN_RESERVE = 4  # of `fee_min`: to get in, to get out in two steps, and for a fall in between
_INFINITE_WHEN_OFF = (
    *("max_hold_bars", "max_leverage", "max_real_leverage", "max_step"),
    *("max_trades_per_day", "daily_loss_limit", "max_drawdown"),
)
_NO_LIMITS = {
    *("min_hold_bars", "stop_loss", "take_profit", "trailing_stop", "max_hold_bars"),
    *("min_confidence", "observe_limits", "flat_during", "flat_spare_bars"),
    *("limit_tolerance", "timezone"),
}


def make_terms(
    account: AccountSettings,
    rules: RuleSettings,
    volatility: float,
    drawdown_penalty: float = 0,
    symbols: int = 1,
    times: float = 1,
) -> np.ndarray:
    """TERMS: those of any symbol, and then of each in `account.by_symbol`.

    `symbols` share the cash, and costs are `times` what the settings say.
    """
    limits = rules.model_dump(exclude=_NO_LIMITS, exclude_defaults=True)
    values = dict(account) | {
        name: value or (np.inf if name in _INFINITE_WHEN_OFF else 0) for name, value in rules
    }
    values |= {
        "cash": account.cash / symbols,
        "leverage": account.leverage,
        "volatility": volatility,
        "drawdown_penalty": drawdown_penalty,
        "risk_aversion": 0,
        "has_limits": bool(limits),
        "level_weight": 1,
        "limit_tolerance": np.inf if rules.limit_tolerance is None else rules.limit_tolerance,
    }
    if not rules.max_real_leverage:
        values["max_real_leverage"] = values["max_leverage"] * (1 + values["limit_tolerance"])
    for name in ("daily_loss_limit", "max_drawdown"):
        values[name] -= TOUCH
    rows, levels = [], account.levels
    for own in (None, *account.by_symbol.values()):
        costs = account.with_costs(own)
        row: dict[str, Any] = values | _costs(costs, times)
        row["lot_size"] = (own and own.lot_size) or values["lot_size"]
        offered = (own and own.positions) or account.positions
        barred = sum(1 << bit for bit, level in enumerate(levels) if level not in offered)
        row["barred_high"], row["barred_low"] = divmod(barred, 1 << WORD)
        row["has_limits"] |= row["lot_size"] > 0 or costs.maintenance_margin > 0
        row["borrow_rate"] = times * account.loan_rate(row["interest_rate"])
        for name in ("lot_size", "max_volume_share"):
            row[name] *= row["multiplier"]
        row["own_multiplier"], row["own_lot"] = row["multiplier"], row["lot_size"]
        rows.append(tuple(row[name] for name in Terms.__annotations__))
    return np.array(rows, TERMS)


def _costs(account: AccountSettings, times: float) -> dict[str, float]:
    flat = {
        "fee": account.fee_bps / 1e4,
        "fee_fixed": account.fee_fixed,
        "slippage": account.slippage_bps / 1e4,
        "short_rate": account.short_rate,
        "least_equity": max(account.fee_fixed, FEES_IN_RESERVE * account.fee_min),
    }
    tiers = {
        "fee_per_share": account.fee_per_share / account.multiplier,
        "fee_min": account.fee_min,
        "fee_max": account.fee_max or 0,
        "fee_max_share": (account.fee_max_bps or 0) / 1e4,
        "buy_tax": account.buy_tax_bps / 1e4,
        "sell_tax": account.sell_tax_bps / 1e4,
        "spread": account.spread,
        "impact": account.impact / math.sqrt(account.multiplier),
    }
    costs = {name: times * value for name, value in (flat | tiers).items()}
    carried = account.traded_prices or account.future or account.is_foreign
    return costs | {
        "accrues": bool(account.interest_rate or account.funding_column or carried),
        "fee_max": costs["fee_max"] or np.inf,
        "tiered": any(tiers.values()) or bool(account.spread_column),
        "multiplier": account.multiplier,
        "future": account.future,
        "maintenance_margin": account.maintenance_margin,
        **dict.fromkeys(("funding", "dividend", "rolls"), 0),
        **dict.fromkeys(("split", "rate", "next_rate"), 1),
        "interest_rate": account.interest_rate,
    }


def make_levels(account: AccountSettings, rules: RuleSettings, spare: int = 0) -> np.ndarray:
    """LEVEL for each action, and then `spare` more, for a backtest to write any number in."""
    allowed, levels = rules.allowed_positions, enumerate(account.levels)
    rows = [(value, allowed is None or value in allowed, bit) for bit, value in levels]
    return np.array(rows + [(0, allowed is None, SPARE)] * spare, LEVEL)
