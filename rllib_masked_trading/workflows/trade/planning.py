"""From a decision to the orders that a broker takes, and the caps that they meet by default."""

import numpy as np

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.clock import wall_clock
from rllib_masked_trading.market.orders import Order
from rllib_masked_trading.market.settings import AccountSettings
from rllib_masked_trading.workflows.trade.deciders import Json
from rllib_masked_trading.workflows.trade.journal import Head
from rllib_masked_trading.workflows.trade.portfolio import Decided
from rllib_masked_trading.workflows.trade.router import SAME, Router

ORDER_CAP = 1.5  # times the largest position that the policy can ask for
TURNOVER_CAP = 10  # times the equity, or times the most that it can hold if that is more
SIZED_REACH = 10  # that position over equity, where volatility sets it and no rule limits it


def caps(about: Json, head: Head) -> tuple[int, tuple[float, float]]:
    """When the day of the head's bar began; and the caps of one order, and of that day's."""
    account, gross = AccountSettings.parse(about["account"]), about.get("book", {}).get("max_gross")
    reach = account.leverage
    if account.is_sized:
        reach = about["rules"]["max_leverage"] or gross or SIZED_REACH
    hour = int(wall_clock(np.array([head.bar]), about["rules"]["timezone"])[0] % DAY)
    order, turnover = ORDER_CAP * reach, TURNOVER_CAP * max(1, reach, gross or 0)
    return head.bar - hour, (order * head.equity, turnover * head.equity)


def plan(router: Router, decided: Decided) -> None:
    """Record a bar's orders: the rolls, and then each batch with its exits first. For a broker, a
    flip is an exit and then an entry. Paper fills a bar's orders together, so there it is one."""
    head, on_paper = router.head, router.link.on_paper

    def record(order: Order, symbol: str, quantity: float, reduces: bool, batch: int) -> None:
        rest = {"value": abs(quantity) * head.names[symbol]["value"], "contract": order.contract}
        rest |= {"reduces": reduces, "batch": batch}
        router.record(symbol, quantity, order.target, order.reason, **rest)

    for symbol, order in decided.orders.items():
        head.names[symbol]["stops"][1] = order.stop_price
        for side in order.roll:
            record(side, symbol, side.signed, side is order.roll[0], 0)
    held = {symbol: own["quantity"] for symbol, own in head.names.items()}
    whole = [{symbol: order.signed for symbol, order in decided.orders.items()}]
    for number, batch in enumerate(whole if on_paper else decided.batches):
        legs = []
        for symbol, quantity in batch.items():
            before, after = held[symbol], held[symbol] + quantity
            held[symbol] = after = after if abs(after) > SAME * abs(quantity) else 0.0
            if before and before * after <= 0 and not (on_paper and after):
                legs += [(0, symbol, -before - router.excess.get(symbol, 0.0)), (2, symbol, after)]
            else:  # on paper, a flip comes between the exits and the entries
                rank = 2 if quantity * before >= 0 else int(before * after < 0)
                legs.append((rank, symbol, quantity))
        for rank, symbol, quantity in sorted(legs):
            if quantity := router.tradable(symbol, quantity):
                record(decided.orders[symbol], symbol, quantity, rank == 0, number)
