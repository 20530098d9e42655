"""The user's own mask and reward functions, named by import path."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.market.records import ACCOUNT_FIELDS
from rllib_masked_trading.market.rules import adds_exposure
from rllib_masked_trading.masking.checks import check_mask

Columns = dict[str, np.ndarray]
Hook = Callable[..., ArrayLike]


class _Fields(Columns):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"{name} is not among {', '.join(self)}")


class Closes(NamedTuple):
    """Accounts, each at the close of its row of the tape."""

    accounts: np.ndarray  # ACCOUNT [N]
    rows: np.ndarray  # [N]
    tape: np.ndarray
    columns: Mapping[str, np.ndarray]  # the user's own, a value for each row of the tape

    def arguments(self) -> tuple[Columns, Columns]:
        """The `account` and `bar` that a hook receives: copies, with an entry for each account."""
        bars = self.tape[self.rows]
        bar = {name: bars[name] for name in ("open", "high", "low", "close", "volume")}
        bar |= {name: values[self.rows] for name, values in self.columns.items()}
        bar["timestamp"] = bars["time"].astype("M8[us]")
        account = {name: self.accounts[name].copy() for name in ACCOUNT_FIELDS}
        account["equity"] = (
            account["cash"] + self.accounts["others"] + account["quantity"] * bar["close"]
        )
        return _Fields(account), _Fields(bar)


@compiled
def _entries(
    accounts: np.ndarray, rows: np.ndarray, tape: np.ndarray, levels: np.ndarray, terms: np.ndarray
) -> np.ndarray:
    result = np.empty((len(accounts), len(levels)), np.bool_)
    for i in range(len(accounts)):
        for action in range(len(levels)):
            target = levels[action].value
            result[i, action] = adds_exposure(accounts[i], tape[rows[i]], target, terms[0])
    return result


def vetoes(function: Hook, closes: Closes, levels: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """`[N, A]`: what the user's mask function blocks. Like any risk rule, it spares exits."""
    blockable = _entries(closes.accounts, closes.rows, closes.tape, levels, terms)
    allowed = np.asarray(function(*closes.arguments(), levels["value"].copy()))
    if allowed.shape != blockable.shape:
        raise MaskError(
            f"rules.mask_function returned shape {allowed.shape}; it must return one row for "
            f"each account and one column for each position: {blockable.shape}"
        )
    return blockable & ~check_mask(allowed, len(levels), live=False)


def reshaped(function: Hook, reward: np.ndarray, closes: Closes) -> np.ndarray:
    result = np.asarray(function(reward.copy(), *closes.arguments()), dtype=np.float64)
    if result.shape != reward.shape or not np.isfinite(result).all():
        raise UserError(
            f"reward.function must return one finite reward for each of {len(reward)} accounts; "
            f"it returned {result!r:.200}"
        )
    return result
