"""Which rules block a level: the one source of every mask. Scalar Python, like the ledger."""

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.ledger import (
    ROUNDING,
    equity_at,
    sells_todays_purchase,
    sized_quantity,
    toward_flat,
)
from rllib_masked_trading.market.records import Record

# Bit i of a `blocked_by` result stands for RULES[i]. The last two are applied outside the kernel.
RULES = (
    *("min_hold_bars", "t_plus_one", "trading_hours", "can_buy", "can_sell", "can_short"),
    *("long_only", "allowed_positions", "max_leverage", "max_step", "affordability", "lot_size"),
    *("min_order_value", "max_volume_share", "cooldown_bars", "max_trades_per_day"),
    *("daily_loss_limit", "max_drawdown", "mask_function", "client"),
)
(
    MIN_HOLD, T_PLUS_ONE, HOURS, CAN_BUY, CAN_SELL, CAN_SHORT,
    LONG_ONLY, ALLOWED, LEVERAGE, STEP, AFFORDABILITY, LOT,
    MIN_ORDER, VOLUME, COOLDOWN, TRADES,
    DAILY_LOSS, DRAWDOWN, MASK_FUNCTION, CLIENT,
) = (1 << bit for bit in range(len(RULES)))  # fmt: skip


def rule_names(bits: int) -> list[str]:
    return [name for bit, name in enumerate(RULES) if bits >> bit & 1]


@inlined
def blocked_by(account: Record, bar: Record, level: Record, terms: Record) -> int:
    """The rules, as bits, that block an order for `level` at this bar's close. 0 means legal."""
    target = level.value
    if target == account.level:
        return 0
    quantity = sized_quantity(account, bar.close, target, terms)
    traded = quantity - account.quantity
    same_day = bar.order_day == bar.day

    bits = MIN_HOLD * (account.level != 0 and account.bars_held < terms.min_hold_bars)
    if terms.t_plus_one > 0 and same_day:
        bits |= T_PLUS_ONE * sells_todays_purchase(account, quantity)
    bits |= HOURS * (not bar.can_order)
    bits |= CAN_BUY * (traded > 0 and not bar.can_buy)
    bits |= CAN_SELL * (traded < 0 and not bar.can_sell)
    if toward_flat(account.level, target):
        return bits  # exits stay open: nothing below may block one

    bits |= CAN_SHORT * (quantity < 0 and traded < 0 and not bar.can_short)
    bits |= AFFORDABILITY * (quantity == 0 or equity_at(account, bar.close) <= terms.fee_fixed)
    if terms.has_limits == 0:
        return bits
    bits |= LONG_ONLY * (terms.long_only > 0 and target < 0)
    bits |= ALLOWED * (not level.cleared)
    bits |= LEVERAGE * (abs(target) > terms.max_leverage)
    bits |= STEP * (abs(target - account.level) > terms.max_step + ROUNDING)
    bits |= LOT * (terms.lot_size > 0 and (traded == 0 or quantity == 0))
    bits |= MIN_ORDER * (abs(traded) * bar.close < terms.min_order_value)
    if terms.max_volume_share > 0:
        bits |= VOLUME * (abs(traded) > terms.max_volume_share * bar.volume)
    bits |= COOLDOWN * (account.cooldown > 0)
    if same_day:
        bits |= TRADES * (account.trades_today >= terms.max_trades_per_day)
        bits |= DAILY_LOSS * (account.day_loss >= terms.daily_loss_limit)
    return bits | DRAWDOWN * (account.max_drawdown >= terms.max_drawdown)


def adds_exposure(levels: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`[N, A]`: whether each position is neither a hold nor a move toward flat from each level."""
    level = levels[:, None]
    return (np.abs(positions) > np.abs(level)) | (positions * level < 0)
