"""The settings that one symbol may have its own of."""

from typing import Annotated

from pydantic import Field

from rllib_masked_trading.market.settings.values import (
    BarsPerYear,
    Bps,
    Cash,
    Currency,
    Interest,
    Margin,
    Multiplier,
    Positions,
    Positive,
    Rate,
    Volatility,
)
from rllib_masked_trading.settings import Section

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
