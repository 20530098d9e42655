"""What a broker reports, entered in the ledger: fills, splits, cash flows and its own position."""

import math
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market import rates
from rllib_masked_trading.market.kernel import carry, exits, ledger, records
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills, Terms
from rllib_masked_trading.market.orders import OWED, Fill, Order
from rllib_masked_trading.market.partial_fills import near_enough, nearest_level
from rllib_masked_trading.market.settings import RuleSettings
from rllib_masked_trading.policy.request.inputs import HUGE, brief

NUMBER = (Real, Decimal)  # brokers' libraries give either


class CorporateAction(NamedTuple):
    """The keywords of `update`. None is for what the user did not give."""

    split: float | None = None
    dividend: float | None = None
    cash_in_lieu: float | None = None

    def applied_to(self, terms: Terms, close: float) -> Terms:
        """In place of any that the adjusted close implies."""
        for name, value in self._asdict().items():
            check_number(name, value)
        if self.split is not None and self.split <= 0:
            raise UserError(f"split is the new shares for one old, so not {self.split}")
        if self.dividend is not None and not 0 <= float(self.dividend) < close:
            raise UserError(
                f"dividend is for one share: from 0 to under the last close, {close:g}; not "
                f"{self.dividend}"
            )
        if self.split is not None or self.dividend is not None:
            terms = terms.copy()  # type: ignore[attr-defined]
            terms.split, terms.dividend, terms.accrues = self.split or 1, self.dividend or 0, 1
        if self.cash_in_lieu is not None and terms.split == 1:
            raise UserError("cash_in_lieu is paid at a split; give `split` too")
        return terms


class Difference(NamedTuple):
    """The broker's figures less the account's. A book's `quantity` is by name, if not 0."""

    quantity: Any
    cash: float


def no_fills() -> Fills:
    return np.zeros(1, records.FILLS)[0]


def check_number(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, NUMBER) and abs(float(value)) <= HUGE):
        raise UserError(f"{name} must be a finite number, not {brief(value)}")


def book_open(
    account: Account,
    last: Bar,
    bar: Bar,
    terms: Terms,
    funds: tuple[float, float],
    names: int,
    cash_in_lieu: float | None,
) -> None:
    """All that happens before a bar's orders. With `cash_in_lieu` a split leaves only whole shares,
    and it replaces the estimate of the rest."""
    ledger.open_bar(account, last, bar)
    ledger.accrue(account, last, bar, funds, names, terms, no_fills())
    carry.revalue(account, last, terms, no_fills())
    if terms.rolls and not last.delisted:
        carry.pay_roll(account, last, terms, no_fills())
    if terms.split == 1 and not terms.dividend:
        return
    made = no_fills()
    if cash_in_lieu is not None:
        terms = terms.copy()  # type: ignore[attr-defined]
        terms.lot_size = terms.multiplier
    carry.restate(account, last, terms, made)
    if cash_in_lieu is not None:
        estimate = made.cash_in_lieu - made.exit_quantity * made.exit_price
        account.cash += float(cash_in_lieu) - estimate


def has_rolled(fills: Sequence[Fill], contracts: float) -> bool:
    """Whether the fills of a roll moved all of so many. Its cost is already booked."""
    closed, opened = (
        sum(fill.quantity for fill in fills if side * fill.quantity * contracts > 0)
        for side in (-1, 1)
    )
    if (closed or opened) and not np.allclose([-closed, opened], contracts, ledger.ROUNDING, 0):
        raise UserError(
            f"the roll of {abs(contracts):g} contracts closed {abs(closed):g} and opened "
            f"{abs(opened):g}; finish it at the broker, and give the fills of both its sides"
        )
    return bool(opened)


def book_order(
    account: Account,
    parts: Sequence[Fill],
    close: float,
    on_paper: float,
    terms: Terms,
    owed: Order | None,
    tolerance: float,
) -> Order | None:
    """Enter the fills of one order, and return what is then owed, for `still_owed` to size.

    It is complete at the size that it had at the last `close`, or at that of a backtest, which is
    `on_paper` or else NaN, or between the two.
    """
    target, traded, before = parts[0].target, sum(p.quantity for p in parts), account.quantity
    quantity = _in_units(before + traded * terms.multiplier, terms)
    if abs(quantity) < ledger.ROUNDING * abs(traded) * terms.multiplier:  # 0.3 - 0.1 - 0.2 is flat
        quantity = 0.0
    sizes = [ledger.exact_quantity(account, close, target, 0.0, terms), on_paper]
    bounds = [b for q in sizes if not math.isnan(q) for b in near_enough(q, terms, tolerance)]
    short = float(max(before, quantity) < min(bounds)) - float(min(before, quantity) > max(bounds))
    rejected = short and not traded
    # An exit or a flip that is filled only in part leaves the old level, to be ordered again.
    level = target if quantity * target > 0 and not rejected else account.level
    backwards = target * before <= 0 < quantity * before and abs(quantity) > abs(before)
    if backwards or (quantity and quantity * level <= 0):
        raise UserError(
            f"fills for level {target:g} would leave a quantity of {quantity:g}; a purchase "
            "has a positive quantity and a sale a negative one"
        )
    fee, due = sum(part.fee for part in parts), account.exit_due
    held_level, reduced = target == account.level, abs(quantity) < abs(before)
    rest = held_level and owed and owed.target == target
    cut = held_level and reduced and not rest  # back to a limit
    if traded:
        bars_held = account.bars_held
        keeps_count = quantity * before > 0 and (rest or cut or level != target or due)
        price = sum(part.quantity / traded * part.price for part in parts)
        ledger.book_fill(account, quantity, price, fee, level)
        account.bars_held = bars_held if keeps_count else account.bars_held
    else:
        account.level, account.cash = level if quantity else 0.0, account.cash - fee
    if kind := exits.STOP_LOSS if parts[0].stop else due if not quantity else exits.NO_EXIT:
        exits.start_cooldown(account, kind, terms)
    if quantity and not account.exit_due:
        account.exit_due = _unfinished_exit(account, parts[0], terms)
    if rejected:
        return owed
    return Order.of(None, short, target, OWED) if short and not cut else None


def _unfinished_exit(account: Account, fill: Fill, terms: Terms) -> int:
    """A forced exit is no choice of the policy's, so what is left of one is due."""
    if fill.stop:
        return exits.stop_price(account, terms)[1] or exits.STOP_LOSS
    timed_out = not fill.target and account.bars_in_position + 1 >= terms.max_hold_bars
    return exits.MAX_HOLD if timed_out else exits.NO_EXIT


def book_difference(
    account: Account,
    contracts: float,
    close: float,
    positions: Sequence[float],
    rules: RuleSettings,
    terms: Terms,
    owed: Order | None,
    tolerance: float,
) -> Order | None:
    """Take the broker's quantity, as if the difference had been traded at `close` for nothing."""
    before, quantity = account.quantity, _in_units(contracts * terms.multiplier, terms)
    if math.isclose(quantity, before, rel_tol=ledger.ROUNDING):
        return owed
    if quantity * before <= 0:
        weight = quantity * close / max(ledger.equity_at(account, close), 1 / HUGE)
        level = nearest_level(positions, rules, weight, terms.level_weight)
        ledger.book_fill(account, quantity, close, 0.0, level)
        account.bars_held, account.bars_in_position = 1, int(quantity != 0)
        return Order.of(None, 0.0, level, OWED)  # whatever that level lacks, on either side
    dust = abs(quantity - before) <= tolerance * abs(before)
    bars_held, trades = account.bars_held, account.trades_today + (not dust)
    ledger.book_fill(account, quantity, close, 0.0, account.level)
    account.bars_held, account.trades_today = bars_held, trades
    return owed if owed or dust else Order.of(None, before - quantity, account.level, OWED)


def book_transfer(accounts: Sequence[Account], equity: float, amount: float, sign: int) -> None:
    """A deposit, or with `sign` -1 a withdrawal. The marks move in proportion, as a fund's do when
    it issues units, so the drawdown and the day's loss stay the same shares."""
    check_number("amount", math.nan if amount is None else amount)
    if (amount := float(amount)) < 0:
        raise UserError(f"amount must not be negative, as {amount} is; use deposit or withdraw")
    if equity <= 0:
        raise UserError("it is ruined, and never trades again; start a new one with `cash`")
    if equity + sign * amount <= 0:
        raise UserError(f"a withdrawal of {amount:g} would leave nothing of the equity, {equity:g}")
    for account in accounts:
        account.cash += sign * amount
        account.peak_equity *= 1 + sign * amount / equity
        account.day_start_equity *= 1 + sign * amount / equity


def _in_units(quantity: float, terms: Terms) -> float:
    if terms.multiplier == 1:
        return quantity
    return float(rates.whole_if_near(quantity, terms.lot_size))
