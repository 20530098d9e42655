"""The tables of docs/rules.md: which promises a fill would break, and which exits a bar brings.

`slack` is the benefit of the doubt at each limit: ERROR to convict a fill, and -ERROR to excuse
an order that did not fill.
"""

import pkgutil
from typing import NamedTuple

import numpy as np

from tests.audit.books import ERROR, adds, near, sign


class Exit(NamedTuple):
    reason: str
    quote: float
    sure: bool
    """False within the allowed error of its limit, where it may happen or not."""


def exchange(books, bar, after, slack=ERROR):
    """What forbids any fill that leaves `after` shares."""
    selling = after < books.shares
    if not (bar.can_sell if selling else bar.can_buy):
        yield "can_sell" if selling else "can_buy"
    if bar.suspended:
        yield "suspended"
    if not bar.in_hours:
        yield "trading_hours"
    locked = books.bought_today if books.rules.t_plus_one else 0
    if selling and locked and after < locked * (1 - slack):
        yield "t_plus_one"


def order(books, last, bar, level, after, is_exit, slack=ERROR):
    """What else forbids an order for `level` that leaves `after` shares."""
    if books.now < books.ordered + books.rules.min_hold_bars:
        yield "min_hold_bars"
    if level and not 0 < abs(level) * books.tariff.last.weight <= 100:
        yield "target_volatility"
    adding = adds(books.shares, after)
    if adding and is_exit:
        yield "exit_adds"
    if adding:
        yield from _risk(books, last, bar, level, after, slack)
    if adding or (is_exit and abs(level) > abs(books.level)):
        yield from _levels(books, level)


def _risk(books, last, bar, level, after, slack):
    rules, traded, loose = books.rules, abs(after - books.shares), 1 + slack
    if after < 0 and not bar.can_short:
        yield "can_short"
    if books.closing_equity * loose <= max(books.tariff.fee_fixed, 4 * books.tariff.fee_min):
        yield "affordability"
    if last.must_exit or bar.must_exit:
        yield "must_exit"
    too_late_to_buy = after > 0 and (last.ends_late_to_buy or bar.begins_late_to_buy)
    if last.ends_late or bar.begins_late or too_late_to_buy:
        yield "flat_during"
    if rules.min_order_value and traded * bar.open * loose < rules.min_order_value:
        yield "min_order_value"
    volume = last.volume * bar.split * books.tariff.multiplier
    if rules.max_volume_share and traded > rules.max_volume_share * volume * loose:
        yield "max_volume_share"
    if books.now <= books.stopped + rules.cooldown_bars:
        yield "cooldown_bars"
    if rules.max_trades_per_day and books.fills_today >= rules.max_trades_per_day:
        yield "max_trades_per_day"
    day_loss = 1 - books.trough / books.day_start
    if rules.daily_loss_limit and day_loss >= rules.daily_loss_limit * loose:
        yield "daily_loss_limit"
    if rules.max_drawdown and books.drawdown >= rules.max_drawdown * loose:
        yield "max_drawdown"
    if books.surely_due if slack > 0 else books.due:
        yield "exit_due"
    if rules.mask_function and not _user_allows(books, last, level):
        yield "mask_function"


def _user_allows(books, last, level):
    account = {"level": books.level, "quantity": books.shares, "equity": books.closing_equity}
    bar = {**last._asdict(), "timestamp": np.datetime64(last.time, "ns")}
    arrays = ({name: np.array([value]) for name, value in one.items()} for one in (account, bar))
    return pkgutil.resolve_name(books.rules.mask_function)(*arrays, np.array([level]))[0, 0]


def _levels(books, level):
    rules, weight = books.rules, abs(level) * books.tariff.last.weight
    if rules.long_only and level < 0:
        yield "long_only"
    if rules.allowed_positions is not None and level not in rules.allowed_positions:
        yield "allowed_positions"
    if rules.max_leverage and weight > rules.max_leverage:
        yield "max_leverage"
    if rules.max_real_leverage and weight > rules.max_real_leverage:
        yield "max_real_leverage"
    if weight * books.account.maintenance_margin >= 1:
        yield "maintenance_margin"
    if rules.max_step and abs(level - books.level) > rules.max_step * (1 + ERROR):
        yield "max_step"


def must_pass(books, last):
    """Whether the target at the close of `last` is an exit that the mask has no cause to block."""
    level = last.target
    if level == books.level or (level and books.tariff.lot) or books.shares * level < 0:
        return False
    if books.exits(level, last) != {True} or (level and told_to_leave(books, last)):
        return False
    after = books.sizes(level, last.close, books.closing_cash)[0]
    causes = {
        *exchange(
            books, last._replace(in_hours=last.ends_in_hours, suspended=False), after, -ERROR
        ),
        *order(books, last, last, level, after, True, -ERROR),
    }
    return not (causes if last.ends_today else causes - {"t_plus_one"})


def told_to_leave(books, last):
    return last.must_exit or last.ends_late or books.due & {"flat_during", "must_exit"}


def margin_price(books, share):
    """Where equity is `share` of the position's value."""
    return -books.cash / (books.shares - share * abs(books.shares))


def reached(limit, price, direction):
    """Whether `price` has fallen (`direction` 1) or risen (-1) to `limit`: maybe, and surely."""
    beyond, error = direction * (limit - price), ERROR * price
    return beyond >= -error, beyond > error


def at_price(books, price, reason, share=0.0):
    """Ruin, or liquidation at a margin of `share`, judged at one price."""
    maybe, surely = reached(margin_price(books, share), price, sign(books.shares))
    return [Exit(reason, price, surely)] if maybe else []


def in_range(books, bar):
    """The exits that the bar's range reaches, in the order in which they count."""
    rules, side = books.rules, sign(books.shares)
    worst, best = (bar.low, bar.high) if side > 0 else (bar.high, bar.low)
    limits = [("ruin", margin_price(books, 0))]
    if books.account.maintenance_margin:
        limits.append(("liquidation", margin_price(books, books.account.maintenance_margin)))
    if rules.stop_loss:
        limits.append(("stop_loss", books.entry * (1 - side * rules.stop_loss)))
    if rules.trailing_stop:
        limits.append(("trailing_stop", books.best * (1 - side * rules.trailing_stop)))
    hit = [limit for limit in limits if side * (limit[1] - worst) >= -ERROR * worst]
    exits = _stops(books, bar, hit, worst) if hit else []
    if rules.take_profit:
        target = books.entry * (1 + side * rules.take_profit)
        maybe, surely = reached(target, best, -side)
        if maybe:
            exits.append(Exit("take_profit", target, surely))
            maybe, surely = reached(target, bar.open, -side)
            if maybe and bar.has_open:
                gapped = [reached(limit, bar.open, side) for _, limit in hit]
                if not any(stopped for _, stopped in gapped):
                    sure = surely and not any(touched for touched, _ in gapped)
                    exits.insert(0, Exit("take_profit", bar.open, sure))
    return exits


def _stops(books, bar, hit, worst):
    side = sign(books.shares)
    worst_is_known = bar.has_low if side > 0 else bar.has_high
    ruin = dict(hit).get("ruin")
    hit.sort(key=lambda limit: -side * limit[1])
    exits = []
    for (reason, limit), following in zip(hit, [*hit[1:], None], strict=True):
        sure = reached(limit, worst, side)[1] and not (following and near(limit, following[1]))
        # A limit that ties with a price of the bar may be taken to lie on either side of it.
        quotes = {}
        for nudged in (limit * (1 - ERROR), limit * (1 + ERROR)):
            if bar.has_open and side * (nudged - bar.open) >= 0:
                quotes["open"] = bar.open
            elif worst_is_known and side * (nudged - (bar.high if side > 0 else bar.low)) <= 0:
                quotes["limit"] = limit
            else:
                quotes["close"] = bar.close
        for number, (where, quote) in enumerate(quotes.items(), 1):
            lowest = worst if where == "close" else quote
            maybe_ruined = ruined = False
            if ruin is not None and reason != "ruin":
                maybe_ruined, ruined = reached(ruin, lowest, side)
            certain = sure and number == len(quotes) and not maybe_ruined
            # The stop is still listed, with no quote, since a halt would make it due.
            exits.append(Exit(reason, np.nan if ruined else quote, certain))
    return exits
