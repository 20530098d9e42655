"""What one bar gained on the backtest, split by its cause (after Perold, 1988)."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from rllib_masked_trading.market.orders import Fill


class Move(NamedTuple):
    """One name over one bar."""

    gain: float  # of one share that was held before it
    close: float
    unit: float  # the account's money for one share and one unit of price


class Side(NamedTuple):
    """The live portfolio over that bar, or the backtest's."""

    held: Mapping[str, float]  # before it
    fills: dict[str, list[Fill]]

    @property
    def fees(self) -> float:
        return sum(fill.fee for own in self.fills.values() for fill in own)

    def profit(self, symbol: str, move: Move) -> float:
        """Before fees."""
        traded = sum(f.quantity * (move.close - f.price) for f in self.fills.get(symbol, ()))
        return (self.held.get(symbol, 0.0) * move.gain + traded) * move.unit


def split_gap(
    live: Side,
    backtest: Side,
    on_paper: Mapping[str, list[Fill]],
    moves: Mapping[str, Move],
    apart: Collection[str],
) -> tuple[float, float, float]:
    """The parts of prices, of fees and of different decisions; the rest is that of missed fills.

    `on_paper` has what a backtest would have made of the live orders, and `apart` the names that
    the two wanted at different levels.
    """
    prices = {s: _slippage(live.fills.get(s, []), on_paper.get(s, [])) for s in moves}
    prices = {symbol: amount * moves[symbol].unit for symbol, amount in prices.items()}
    decisions = sum(
        live.profit(symbol, move) - backtest.profit(symbol, move) - prices[symbol]
        for symbol, move in moves.items()
        if symbol in apart
    )
    return sum(prices.values()), backtest.fees - live.fees, decisions


def _slippage(fills: list[Fill], on_paper: list[Fill]) -> float:
    def kind(fill: Fill) -> tuple:
        return fill.quantity > 0, fill.stop

    usual = {kind(fill): fill.price for fill in reversed(on_paper) if fill.quantity}
    return sum(f.quantity * (usual.get(kind(f), f.price) - f.price) for f in fills)
