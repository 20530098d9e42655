"""The user's own mask and reward functions, named by import path."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.market.rules import adds_exposure
from rllib_masked_trading.masking.checks import check_mask

Columns = dict[str, np.ndarray]
Hook = Callable[..., Any]


class _Fields(Columns):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"{name} is not among {', '.join(self)}")


def import_function(path: str, setting: str) -> Hook:
    module, name = path.split(":")
    try:
        function = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{setting}: cannot import {path} ({error}); put the module in the working directory "
            "or on PYTHONPATH. For training, it may also lie beside the experiment file"
        ) from None
    if not callable(function):
        raise UserError(f"{setting}: the module {module} has no function {name}")
    return function


def hook_arguments(
    accounts: np.ndarray, tape: np.ndarray, columns: Mapping[str, np.ndarray], rows: np.ndarray
) -> tuple[Columns, Columns]:
    """The `account` and `bar` that a hook receives: copies, with one entry for each account."""
    bars = tape[rows]
    bar = {name: bars[name] for name in ("open", "high", "low", "close", "volume")}
    bar |= {name: values[rows] for name, values in columns.items()}
    bar["timestamp"] = bars["time"].astype("M8[us]")
    account = {name: accounts[name].copy() for name in accounts.dtype.names or ()}
    account["equity"] = account["cash"] + account["quantity"] * bar["close"]
    return _Fields(account), _Fields(bar)


def vetoes(function: Hook, account: Columns, bar: Columns, positions: np.ndarray) -> np.ndarray:
    """`[N, A]`: what the user's mask function blocks. Like any risk rule, it spares exits."""
    blockable = adds_exposure(account["level"], positions)
    allowed = np.asarray(function(account, bar, positions.copy()))
    if allowed.shape != blockable.shape:
        raise MaskError(
            f"rules.mask_function returned shape {allowed.shape}; it must return one row for "
            f"each account and one column for each position: {blockable.shape}"
        )
    return blockable & ~check_mask(allowed, len(positions), live=False)


def reshaped(function: Hook, reward: np.ndarray, account: Columns, bar: Columns) -> np.ndarray:
    result = np.asarray(function(reward.copy(), account, bar), dtype=np.float64)
    if result.shape != reward.shape or not np.isfinite(result).all():
        raise UserError(
            f"reward.function must return one finite reward for each of {len(reward)} accounts; "
            f"it returned {result!r:.200}"
        )
    return result
