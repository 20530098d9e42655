"""The records that the kernel works on, and their making from bars and settings.

Records, unlike arrays, pass between compiled functions at no cost, on the CPU and in CUDA.
"""

from typing import Any

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import Bars, duration
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings, minute_of_day

Record = Any  # one element of a record array, in Python or in compiled code

MINUTE = 60_000_000
DAY = 1440 * MINUTE
YEAR = 365 * DAY


def _record(**fields: str) -> np.dtype:
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)))


# Everything that a decision depends on. docs/rules.md explains each field.
ACCOUNT = _record(
    cash="f8",
    quantity="f8",
    level="f8",
    entry_price="f8",
    bars_held="i8",
    bars_in_position="i8",
    best_price="f8",
    cooldown="i8",
    trades_today="i8",
    bought_today="f8",
    day_start_equity="f8",
    day_loss="f8",
    peak_equity="f8",
    max_drawdown="f8",
)

# One cache line. `order_day` and `can_order` describe the moment the bar ends, by the calendar
# alone: a mask may not know when the next bar really comes.
BAR = _record(
    time="i8",
    open="f8",
    high="f8",
    low="f8",
    close="f8",
    volume="f8",
    day="i4",
    order_day="i4",
    in_hours="?",
    can_order="?",
    can_buy="?",
    can_sell="?",
    can_short="?",
)

# Costs and rules. A rule that is off has the value that never binds: 0, or infinity for a cap.
_FLOORS = (
    *("min_hold_bars", "stop_loss", "take_profit", "trailing_stop", "lot_size"),
    *("min_order_value", "max_volume_share", "cooldown_bars", "long_only", "t_plus_one"),
)
_CAPS = (
    *("max_hold_bars", "max_leverage", "max_step"),
    *("max_trades_per_day", "daily_loss_limit", "max_drawdown"),
)
_COSTS = ("cash", "fee", "fee_fixed", "slippage", "borrow_rate", "leverage", "volatility")
_OTHERS = ("drawdown_penalty", "has_limits")
TERMS = _record(**dict.fromkeys((*_COSTS, *_FLOORS, *_CAPS, *_OTHERS), "f8"))

LEVEL = _record(value="f8", cleared="?")

# What one bar did to an account. Quantities are signed; `exit` indexes `ledger.EXITS`.
FILLS = _record(
    order_quantity="f8",
    order_price="f8",
    order_fee="f8",
    unfilled="?",
    exit="i1",
    exit_quantity="f8",
    exit_price="f8",
    exit_fee="f8",
    borrow_cost="f8",
)

# The present row, the episode's last, its span's last, and the generator of the next start.
EPISODE = _record(row="i8", last="i8", end="i8", random="i8")

# Rows of one symbol that an episode may use; `before` counts the starts in earlier spans.
SPAN = _record(first="i8", last="i8", before="i8")


def make_terms(
    account: AccountSettings, rules: RuleSettings, volatility: float, drawdown_penalty: float = 0
) -> np.ndarray:
    """One TERMS record, in an array so that it can go to a device."""
    costs = (
        *(account.cash, account.fee_bps / 1e4, account.fee_fixed, account.slippage_bps / 1e4),
        *(account.borrow_rate, account.leverage, volatility),
    )
    floors = (getattr(rules, name) or 0 for name in _FLOORS)
    caps = (getattr(rules, name) or np.inf for name in _CAPS)
    # With no rule set but these, the mask can skip its checks of limits on new exposure.
    common = {"min_hold_bars", "stop_loss", "take_profit", "trailing_stop", "max_hold_bars"}
    has_limits = bool(rules.model_dump(exclude=common, exclude_defaults=True))
    return np.array([(*costs, *floors, *caps, drawdown_penalty, has_limits)], TERMS)


def make_levels(account: AccountSettings, rules: RuleSettings) -> np.ndarray:
    cleared = account.positions if rules.allowed_positions is None else rules.allowed_positions
    return np.array([(value, value in cleared) for value in account.positions], LEVEL)


def make_tape(bars: Bars, rules: RuleSettings, interval: int) -> np.ndarray:
    """A BAR record for each bar. Timestamps are taken to mark where bars begin."""
    tape = np.zeros(len(bars), BAR)
    for name in ("time", "open", "high", "low", "close", "volume"):
        tape[name] = getattr(bars, name)
    for name in ("can_buy", "can_sell", "can_short"):
        tape[name] = bars.columns[name] != 0 if name in bars.columns else True
    begins = _wall_clock(bars.time, rules.timezone)
    ends = begins + interval
    tape["day"], tape["order_day"] = begins // DAY, ends // DAY
    tape["in_hours"], tape["can_order"] = _within(begins, rules), _within(ends, rules)
    return tape


def check_tape(tape: np.ndarray, rules: RuleSettings, interval: int) -> None:
    """Refuse a rule that would forbid every order on these bars."""
    if rules.trading_hours and (interval >= DAY or not tape["can_order"].any()):
        raise UserError(
            f"rules.trading_hours needs intraday bars inside those hours in {rules.timezone}; "
            f"these bars are {duration(interval)} apart. Check rules.timezone"
        )
    if rules.max_volume_share and not tape["volume"].any():
        raise UserError("rules.max_volume_share needs volume, and these bars have none")


def _wall_clock(time: np.ndarray, timezone: str) -> np.ndarray:
    if timezone == "UTC":
        return time
    instants = pd.DatetimeIndex(time.view("M8[us]"), tz="UTC")
    return instants.tz_convert(timezone).tz_localize(None).asi8


def _within(clock: np.ndarray, rules: RuleSettings) -> np.ndarray | bool:
    if not rules.trading_hours:
        return True
    opens, closes = (minute_of_day(text) * MINUTE for text in rules.trading_hours)
    return (clock - opens) % DAY < ((closes - opens) % DAY or DAY)
