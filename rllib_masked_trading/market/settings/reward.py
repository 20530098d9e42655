"""The `reward` section of an experiment."""

from typing import ClassVar

from pydantic import Field

from rllib_masked_trading.market.settings.values import ImportPath, Positive
from rllib_masked_trading.settings import Flat, Section


class RewardSettings(Section):
    ADDED: ClassVar[Flat] = {"guide": False, "risk_aversion": 0}

    guide: bool = True
    """If the features predict returns, learn from [each action's expected value](learning.md),
    given that forecast and the costs. Setting `drawdown_penalty`, `function` or `clamp` turns it
    off."""
    risk_aversion: float = Field(0, ge=0, le=1e6)
    """Subtract half this × the [predicted variance](size.md#risk-aversion) of the account's or the
    book's return from each reward."""
    drawdown_penalty: float = Field(0, ge=0)
    """Each step adds this rate × min(0, the open position's unrealized return)."""
    function: ImportPath | None = None
    """Your own `module:function` that reshapes the reward."""
    scale: Positive | None = None
    """The factor by which the learner's reward is multiplied. Default: 1 / (training volatility ×
    leverage), or a scale that the guide sets."""
    clamp: bool = False
    """Clamp scaled rewards between bounds that adapt to the wins and losses seen."""
    clamp_alpha: float = Field(0.4, gt=0, le=1)
    """The weight of the newest value in the clamp's moving averages. Values under 0.4 count as
    0.4."""
    clamp_moving_win_bound: bool = False
    """Let the win bound follow the average win, and scale the loss bound with it."""

    @property
    def may_guide(self) -> bool:
        """A guide knows nothing of a reshaped reward, and would outweigh it."""
        return self.guide and not (self.drawdown_penalty or self.function or self.clamp)
