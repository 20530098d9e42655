"""Between the journal's orders and the `Fill`s that a kept book takes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.orders import ROLL, Fill, Order
from rllib_masked_trading.workflows.trade.carrying import Levels
from rllib_masked_trading.workflows.trade.feed import Feed
from rllib_masked_trading.workflows.trade.journal import OPEN, SKIPPED, Entry
from rllib_masked_trading.workflows.trade.portfolio import Fills
from rllib_masked_trading.workflows.trade.router import ACCEPTED, Router

# Exits that a backtest makes within a bar. If the broker did not, they follow its close.
THEN_DUE, TAKE_PROFIT = ("stop_loss", "trailing_stop", "max_hold_bars"), "take_profit"


def fills_of(
    entries: list[Entry], held: Mapping[str, float], router: Router, feed: Feed, time: int
) -> Fills:
    """Of the orders that ended in the bar of `time`, for positions that were `held` before it.

    An exit counts as whole if it leaves only dust: the broker's, and that of rounding.
    """
    fills: Fills = {}
    held, levels, accept = dict(held), Levels(feed.about), router.settings.accept_positions
    for entry in entries:
        symbol, quantity, price, contract = entry.symbol, entry.filled, entry.price, entry.contract
        if router.is_mispriced(entry, close := feed.closes(symbol, time)[-1]) and not accept:
            raise UserError(
                f"the order {entry.client_id} for {symbol} filled at {price:g}, and the close is "
                f"{close:g}. Have the price corrected, or if it is right, pass --accept-positions"
            )
        if entry.reason == ROLL:
            quantity, price = _rolled(entry, entries, accept), price or 1.0
        elif quantity and entry.reason != ACCEPTED:
            closes = entry.reduces and entry.target * held[symbol] <= 0
            if closes and not router.tradable(symbol, (held[symbol] + quantity) / 2):
                quantity = -held[symbol]
            held[symbol] += quantity
            if basis := feed.basis(symbol, contract, time - 1):  # it left before it had rolled
                price, contract = price + basis, feed.contract(symbol, time - 1)
        if quantity and entry.reason != ACCEPTED:
            order = Order.of(symbol, quantity, levels.nearest(symbol, entry.target), entry.reason)
            fill = replace(order, contract=contract).fill(price, entry.fee)
            fills.setdefault(symbol, []).append(fill)
    return fills


def _rolled(entry: Entry, entries: list[Entry], accept: bool) -> float:
    """A book holds each name in one contract, so a roll counts whole or not at all."""
    sides = [other for other in entries if (other.symbol, other.reason) == (entry.symbol, ROLL)]
    if not any(side.filled for side in sides):
        return 0.0
    if not (accept or all(math.isclose(side.filled, side.quantity) for side in sides)):
        done = " and ".join(f"{side.filled:g} of {side.contract}" for side in sides)
        raise UserError(
            f"the roll of {abs(entry.quantity):g} {entry.symbol} traded {done}. Finish it at the "
            "broker, and then pass --accept-positions"
        )
    return entry.quantity


def add_missed_exits(fills: Fills, on_paper: Fills, held: Mapping[str, float]) -> list[str]:
    """A stop or a time limit that only the backtest met falls due. Returns the names whose
    take-profit it met, since that cannot."""
    in_profit = []
    for symbol, (*_, last) in on_paper.items():
        own = fills.get(symbol, [])
        left = held.get(symbol, 0.0) + sum(fill.quantity for fill in own)
        if left * last.quantity < 0 and not any(fill.stop for fill in own):
            if last.reason in THEN_DUE:
                fills[symbol] = [*own, Fill(0, 0, 0.0, stop=last.stop)]
            elif last.reason == TAKE_PROFIT:
                in_profit.append(symbol)
    return in_profit


def answer_on_paper(router: Router, names: Collection[str], fills: Fills) -> None:
    """A backtest's fills end the orders of those `names`. Its own exits are recorded as orders."""
    left = {symbol: [fill for fill in own if fill.quantity] for symbol, own in fills.items()}
    for entry in router.entries:
        if entry.symbol in names and not entry.has_ended:
            reasons = (ROLL,) if entry.reason == ROLL else ("order", entry.reason)
            fill = next((f for f in left.get(entry.symbol, ()) if f.reason in reasons), None)
            if fill and entry.state == OPEN:
                left[entry.symbol].remove(fill)
                router.journal.change(entry, **_filled(fill))
            else:
                router.journal.change(entry, state="cancelled" if entry.state == OPEN else SKIPPED)
    for symbol, own in left.items():
        for fill in own:
            rest = _filled(fill) | {"contract": fill.contract}
            entry = router.record(symbol, fill.quantity, fill.target, fill.reason, **rest)
            if fill.roll:  # listed in the step in which any other roll is
                router.sent.append(entry)


def _filled(fill: Fill) -> dict[str, object]:
    return {"state": "filled", "filled": fill.quantity, "price": fill.price, "fee": fill.fee}
