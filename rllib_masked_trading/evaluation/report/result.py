"""What every result of a backtest offers in Python: pandas Series, and a view in a notebook."""

from dataclasses import dataclass, field

import pandas as pd

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.tables import timestamps
from rllib_masked_trading.evaluation.report.record import Record


@dataclass(frozen=True)
class Result:
    _record: Record | None = field(default=None, kw_only=True, repr=False, compare=False)

    @property
    def equity(self) -> pd.Series:
        """Of the whole account at each bar's close, in cash, by the bar's time in UTC."""
        curve = record_of(self).curve
        return pd.Series(curve.equity, timestamps(curve.time).rename("timestamp"), name="equity")

    @property
    def returns(self) -> pd.Series:
        """The simple return of each bar after the first, net of costs, as QuantStats takes them."""
        return pd.Series(record_of(self).curve.returns, self.equity.index[1:], name="returns")

    def _repr_html_(self) -> str | None:
        from rllib_masked_trading.evaluation.report.notebook import render_notebook

        return self._record and render_notebook(self._record.summary, [self._record.curve])


def record_of(result: Result) -> Record:
    if result._record is None:
        raise UserError("this run has no backtest: it has an env, or no test period")
    return result._record
