"""Which rules block a level: the one source of every mask. Scalar Python, like the ledger."""

from typing import NamedTuple

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.compiled.hints import rarely
from rllib_masked_trading.market.kernel import exits
from rllib_masked_trading.market.kernel.ledger import (
    ROUNDING,
    can_fill,
    equity_at,
    is_exit,
    sells_todays_purchase,
    sized_quantity,
    trading_cost,
)
from rllib_masked_trading.market.kernel.records import TOUCH, WORD, Account, Bar, Level, Terms
from rllib_masked_trading.market.settings.values import MAX_LEVERAGE

# The rules that want a name flat after a bar's close. They come first, as in `Bar.leave`.
LEAVING = ("in_universe", "flat_during", "must_exit")
BOOK_LIMITS = (
    *("max_names", "max_gross", "max_net", "max_position", "max_group", "max_turnover"),
    *("min_cash", "max_volatility"),
)
# Bit i of a `blocked_by` result stands for RULES[i]. The last two are applied outside the kernel.
RULES = (
    *LEAVING,
    *("min_hold_bars", "t_plus_one", "trading_hours", "can_buy", "can_sell", "can_short"),
    *("long_only", "allowed_positions", "max_leverage", "max_step", "affordability", "lot_size"),
    *("min_order_value", "max_volume_share", "cooldown_bars", "max_trades_per_day"),
    *("daily_loss_limit", "max_drawdown", "max_real_leverage", "maintenance_margin", "exit_due"),
    *("positions", "target_volatility"),
    *("no_bar", *BOOK_LIMITS, "mask_function", "client"),
)
(
    UNIVERSE, FLAT_DURING, MUST_EXIT,
    MIN_HOLD, T_PLUS_ONE, HOURS, CAN_BUY, CAN_SELL, CAN_SHORT,
    LONG_ONLY, ALLOWED, LEVERAGE, STEP, AFFORDABILITY, LOT,
    MIN_ORDER, VOLUME, COOLDOWN, TRADES,
    DAILY_LOSS, DRAWDOWN, REAL_LEVERAGE, MARGIN, EXIT_DUE,
    POSITIONS, UNSIZED,
    NO_BAR, NAMES, GROSS, NET, POSITION, GROUP, TURNOVER,
    CASH, VOLATILITY, MASK_FUNCTION, CLIENT,
) = (1 << bit for bit in range(len(RULES)))  # fmt: skip
LEVEL_RULES = LONG_ONLY | ALLOWED | LEVERAGE | REAL_LEVERAGE | MARGIN | STEP | POSITIONS | UNSIZED
WANT_FLAT = UNIVERSE | FLAT_DURING | MUST_EXIT
# The other bits of `Bar.leave` are `flat_during`'s too. The bar began too late for any position.
# T+1 would hold a purchase into the window: one ordered at its close, or one filled in it.
BEGAN_LATE, NO_BUY_AFTER, NO_BUY_DURING = (1 << len(LEAVING) + bit for bit in range(3))
# Why an order did not fill: a forced exit came first, or the rule of the bit before its place here.
CAUSES = ("", *RULES, "can_trade", "reduce_only")
CAN_TRADE, REDUCE_ONLY, CUT = (1 << len(RULES) + bit for bit in range(3))


def rule_names(bits: int) -> list[str]:
    return [name for bit, name in enumerate(RULES) if bits >> bit & 1]


class Standing(NamedTuple):
    """The rules, as bits, that bind an account at a close whichever level it asks for."""

    on_staying: int  # in its position, or any part of it
    on_orders: int
    on_entries: int  # orders that are no exit
    any_size: bool  # no other rule can bind but a level's own, so no order need be sized


@inlined
def standing_of(account: Account, bar: Bar, terms: Terms) -> Standing:
    leave = int(bar.leave) & WANT_FLAT
    leave |= FLAT_DURING * (account.exit_due == exits.FLAT_DURING)
    leave |= MUST_EXIT * (account.exit_due == exits.MUST_EXIT)
    # Where the exchange forbids leaving, the hold stays legal.
    leaving = leave != 0 and account.quantity != 0
    leaving = leaving and not exchange_rules(account, bar, 0.0, terms)
    locked = (account.level != 0) & (account.bars_held < terms.min_hold_bars)
    equity, any_size = equity_at(account, bar.close), False
    entries = leave | EXIT_DUE * (account.exit_due != 0)
    entries |= AFFORDABILITY * (equity <= terms.least_equity)
    if terms.has_limits > 0:
        entries |= COOLDOWN * (account.cooldown > 0)
        entries |= daily_rules(account, account.day_loss, terms) * bar.ends_today
        entries |= DRAWDOWN * (account.max_drawdown >= terms.max_drawdown)
    elif not (entries or bar.leave):
        # Only the cost of closing the present position could leave nothing for the next.
        any_size = equity > 2 * trading_cost(-account.quantity, bar.close, terms)
        any_size &= bar.can_order & bar.can_buy & bar.can_sell & bar.can_short
    return Standing(leave * leaving, MIN_HOLD * locked, entries, any_size)


@inlined
def blocked_by(
    account: Account, bar: Bar, level: Level, ordered: bool, terms: Terms, standing: Standing
) -> int:
    """The rules, as bits, that block `level` at this bar's close. 0 means legal. The present level
    is a hold, unless it is `ordered` to resize its position."""
    target, bits = level.value, standing.on_orders | not_on_offer(level, terms)
    if standing.any_size:
        return bits * ordered
    if not ordered:
        return standing.on_staying
    if target == 0 and standing.on_staying:
        return 0
    quantity = sized_quantity(account, bar.close, target, terms)
    traded = quantity - account.quantity
    bits |= exchange_rules(account, bar, quantity, terms)
    if is_exit(account, target, quantity):
        # Exits stay open. One to a larger level needs that level, and has a smaller one instead.
        if terms.has_limits > 0 and abs(target) > abs(account.level):
            bits |= level_rules(account.level, level, terms)
        return bits | standing.on_staying

    bits |= standing.on_entries | AFFORDABILITY * (quantity == 0 and terms.level_weight > 0)
    if rarely(bar.leave & NO_BUY_AFTER != 0 or not bar.can_short):
        bits |= FLAT_DURING * (bar.leave & NO_BUY_AFTER != 0 and quantity > 0)
        bits |= CAN_SHORT * (quantity < 0 and traded < 0 and not bar.can_short)
    if terms.has_limits == 0:
        return bits
    bits |= level_rules(account.level, level, terms)
    bits |= size_rules(traded, bar.close, bar.volume, terms)
    return bits | LOT * (terms.lot_size > 0 and (traded == 0 or quantity == 0))


@inlined
def too_late(bar: Bar, quantity: float) -> bool:
    """Whether a rule that wants the name flat forbids growing to `quantity` during this bar."""
    return bar.leave & (UNIVERSE | MUST_EXIT | BEGAN_LATE | NO_BUY_DURING * (quantity > 0)) != 0


@inlined
def fill_rules(account: Account, bar: Bar, quantity: float, terms: Terms) -> int:
    """What the exchange forbids during this bar: `can_fill`, with its cause."""
    if can_fill(account, bar, quantity, terms):
        return 0
    if not bar.can_trade:
        return CAN_TRADE
    return CAN_BUY if quantity > account.quantity else T_PLUS_ONE if bar.can_sell else CAN_SELL


@inlined
def note_leaving(account: Account, leave: int) -> None:
    """Make the exit due that these bits of `Bar.leave` call for, unless another is."""
    if leave & (FLAT_DURING | MUST_EXIT | BEGAN_LATE) and account.quantity and not account.exit_due:
        account.exit_due = exits.MUST_EXIT if leave & MUST_EXIT else exits.FLAT_DURING


@inlined
def adds_exposure(account: Account, bar: Bar, target: float, terms: Terms) -> bool:
    """Whether choosing `target` at this close is neither a hold nor an exit."""
    quantity = sized_quantity(account, bar.close, target, terms)
    return target != account.level and not is_exit(account, target, quantity)


@inlined
def exchange_rules(account: Account, bar: Bar, quantity: float, terms: Terms) -> int:
    """What the exchange is expected to forbid of an order that follows this close."""
    bits = HOURS * (not bar.can_order)
    if terms.t_plus_one > 0 and bar.ends_today:
        bits |= T_PLUS_ONE * sells_todays_purchase(account, quantity)
    if rarely(not (bar.can_buy & bar.can_sell)):
        bits |= CAN_BUY * (quantity > account.quantity and not bar.can_buy)
        bits |= CAN_SELL * (quantity < account.quantity and not bar.can_sell)
    return bits


@inlined
def size_rules(traded: float, price: float, volume: float, terms: Terms) -> int:
    bits = MIN_ORDER * (abs(traded) * price * (1 + ROUNDING) < terms.min_order_value)
    if terms.max_volume_share > 0:
        bits |= VOLUME * (abs(traded) > terms.max_volume_share * volume * (1 + TOUCH))
    return bits


@inlined
def daily_rules(account: Account, day_loss: float, terms: Terms) -> int:
    bits = TRADES * (account.trades_today >= terms.max_trades_per_day)
    return bits | DAILY_LOSS * (day_loss >= terms.daily_loss_limit)


@inlined
def not_on_offer(level: Level, terms: Terms) -> int:
    """It is only other symbols' level, or there is too little volatility to size it by."""
    weight = abs(level.value) * terms.level_weight
    is_sized = terms.level_weight != 0 and weight <= MAX_LEVERAGE
    if is_sized and not rarely(terms.barred_low | terms.barred_high != 0):
        return 0
    word, bit = terms.barred_low, int(level.bit)
    if bit >= WORD:
        word, bit = terms.barred_high, bit - WORD
    unsized = level.value != 0 and not is_sized
    return POSITIONS * (word >> bit & 1) | UNSIZED * unsized


@inlined
def level_rules(held: float, level: Level, terms: Terms) -> int:
    size = abs(level.value) * terms.level_weight
    bits = LONG_ONLY * (terms.long_only > 0 and level.value < 0)
    bits |= ALLOWED * (not level.cleared)
    bits |= LEVERAGE * (size > terms.max_leverage)
    bits |= REAL_LEVERAGE * (terms.max_real_leverage < size <= terms.max_leverage)
    bits |= MARGIN * (size * terms.maintenance_margin >= 1)
    return bits | STEP * (abs(level.value - held) > terms.max_step + ROUNDING)
