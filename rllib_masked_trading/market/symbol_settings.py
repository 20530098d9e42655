"""The settings that one symbol may have its own of, and the values that each can take."""

from typing import Annotated

from pydantic import AfterValidator, Field

from rllib_masked_trading.settings import Section

MAX_LEVELS = 101
MAX_LEVERAGE = 100


def _check_positions(positions: tuple[float, ...]) -> tuple[float, ...]:
    if 0 not in positions:
        raise ValueError("0 must be among the levels, so that a position can be closed")
    if len(set(positions)) != len(positions) or not 2 <= len(positions) <= MAX_LEVELS:
        raise ValueError(f"give 2 to {MAX_LEVELS} different levels")
    if max(map(abs, positions)) > MAX_LEVERAGE:
        raise ValueError(f"a level is a multiple of equity, at most {MAX_LEVERAGE} in size")
    return positions


Positive = Annotated[float, Field(gt=0)]
Cash = Annotated[float, Field(ge=0, le=1e15)]
Bps = Annotated[float, Field(ge=0, le=1000)]
Rate = Annotated[float, Field(ge=0, le=100)]
Interest = Annotated[float, Field(ge=-0.1, le=1)]
Multiplier = Annotated[float, Field(ge=1e-9, le=1e9)]
Positions = Annotated[tuple[float, ...], AfterValidator(_check_positions)]
Volatility = Annotated[float, Field(gt=0, le=10)]
BarsPerYear = Annotated[float, Field(ge=1, le=1e12)]
Margin = Annotated[float, Field(ge=0, lt=1)]
Currency = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,16}$")]
# Stored only if set, so that a policy from before the key came keeps its fingerprint.
IF_SET = Field(exclude_if=lambda value: value is None)


class SymbolSettings(Section):
    """What one symbol has in place of the account's setting of that name, or of the rules' lot."""

    fee_bps: Bps | None = None
    fee_fixed: Cash | None = None
    fee_per_share: Cash | None = None
    fee_min: Cash | None = None
    fee_max: Positive | None = None
    fee_max_bps: Annotated[Bps, Field(gt=0)] | None = None
    buy_tax_bps: Bps | None = None
    sell_tax_bps: Bps | None = None
    slippage_bps: Bps | None = None
    spread: Cash | None = None
    impact: Rate | None = None
    borrow_rate: Rate | None = None
    interest_rate: Interest | None = None
    multiplier: Multiplier | None = None
    lot_size: Positive | None = None
    positions: Annotated[Positions | None, IF_SET] = None
    target_volatility: Annotated[Volatility | None, IF_SET] = None
    bars_per_year: Annotated[BarsPerYear | None, IF_SET] = None
    future: Annotated[bool | None, IF_SET] = None
    currency: Annotated[Currency | None, IF_SET] = None
    maintenance_margin: Annotated[Margin | None, IF_SET] = None
