"""The columns that say what trading costs."""

import numpy as np

from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

_WANTED = {
    "spread_column": "the ask minus the bid, in price units: from 0 to the close",
    "borrow_column": "an annual rate (0.03 is 3%), from 0 to 100",
    "funding_column": (
        "a fraction of the position's value (0.0001 is a basis point), from -0.5 to 0.5"
    ),
}


def set_apart(rows: Rows, settings: DataSettings) -> dict[str, np.ndarray]:
    """The cost columns, checked. Those that are no features too leave `rows`, so that a backtest
    at other costs is still one on the policy's own bars, and tests the same for look-ahead."""
    costs = {name: rows.columns[name] for name in settings.cost_columns.values()}
    for setting, name in settings.cost_columns.items():
        if (wrong := out_of_range(setting, costs[name], rows["close"])).any():
            i, where = rows.first(wrong)
            raise UserError(f"{where}: {name} {describe(setting, costs[name][i])}")
    for name in costs.keys() - set(settings.feature_columns):
        del rows.columns[name]
    return costs


def out_of_range(setting: str, values: np.ndarray, close: np.ndarray) -> np.ndarray:
    if setting == "funding_column":
        return np.abs(values) > 0.5
    return (values < 0) | (values > (close if setting == "spread_column" else 100))


def describe(setting: str, value: float) -> str:
    found = f"negative, {value:.10g}" if value < 0 else f"{value:.10g}"
    return f"is {found}, but account.{setting} must hold {_WANTED[setting]}"
