"""The user's own mask and reward functions, named by import path."""

import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.records import ACCOUNT_FIELDS, TERMS, read_only
from rllib_masked_trading.market.rates import as_shown, term
from rllib_masked_trading.market.rules.blocking import WANT_FLAT, adds_exposure
from rllib_masked_trading.masking.checks import check_mask

Columns = dict[str, np.ndarray]
Hook = Callable[..., ArrayLike]
BAN_OVERRIDDEN = (
    "rules.mask_function forbids a position that is already held, but a mask function cannot force "
    "an exit, so the position may stay. To close it, use rules.flat_during or a must_exit column: "
    "see docs/rules.md#being-flat"
)


class _Fields(Columns):
    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"{name} is not among {', '.join(self)}")


class Closes(NamedTuple):
    """Accounts, each at the close of its row of the tape."""

    accounts: np.ndarray  # ACCOUNT [N]
    rows: np.ndarray  # [N]
    tape: np.ndarray
    columns: Mapping[str, np.ndarray]  # the user's own, a value for each row of the tape
    terms: np.ndarray
    rates: np.ndarray
    futures: np.ndarray | float = 0.0  # their value, in each account's book

    def arguments(self) -> tuple[Columns, Columns]:
        """The `account` and `bar` that a hook receives: copies, with an entry for each account."""
        bars = self.tape[self.rows]
        bar = {name: bars[name] for name in ("open", "high", "low", "close", "volume")}
        bar |= {name: values[self.rows] for name, values in self.columns.items()}
        bar["timestamp"] = bars["time"].astype("M8[us]")
        kept = self.accounts
        shown = as_shown(kept, term("multiplier", self.terms, self.rates, self.rows), self.futures)
        account = {name: shown[name].copy() for name in ACCOUNT_FIELDS}
        account["equity"] = kept["cash"] + kept["others"] + kept["quantity"] * bar["close"]
        return _Fields(account), _Fields(bar)


@compiled
def _entries(
    accounts: np.ndarray,
    rows: np.ndarray,
    tape: np.ndarray,
    terms: np.ndarray,
    rates: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    result, spare = np.empty((len(accounts), len(levels)), np.bool_), np.empty(1, TERMS)
    for i in range(len(accounts)):
        own = terms_at(terms, rates, rows[i], spare, 0)
        for action in range(len(levels)):
            result[i, action] = adds_exposure(accounts[i], tape[rows[i]], levels[action].value, own)
    return result


def vetoes(function: Hook, closes: Closes, levels: np.ndarray) -> np.ndarray:
    """`[N, A]`: what the user's mask function blocks. Like any risk rule, it spares exits."""
    accounts, rows, tape, _, terms, rates, _ = closes
    banned = bans(function, closes, levels)
    if overridden_holds(banned, closes, levels).any():
        warnings.warn(BAN_OVERRIDDEN, stacklevel=1)
    return banned & _entries(accounts, rows, tape, terms, read_only(rates), levels)


def bans(function: Hook, closes: Closes, levels: np.ndarray) -> np.ndarray:
    """`[N, A]`: all that the function would block."""
    allowed = np.asarray(function(*closes.arguments(), levels["value"].copy()))
    if allowed.shape != (shape := (len(closes.rows), len(levels))):
        raise MaskError(
            f"rules.mask_function returned shape {allowed.shape}; it must return one row for "
            f"each account and one column for each position: {shape}"
        )
    return ~check_mask(allowed, len(levels), live=False)


def overridden_holds(banned: np.ndarray, closes: Closes, levels: np.ndarray) -> np.ndarray:
    """`[N]`: whether it forbids holding a position that no rule is about to close."""
    level = closes.accounts["level"]
    held = (banned & (levels["value"] == level[:, None])).any(1) & (level != 0)
    leaving = closes.tape["leave"][closes.rows] & WANT_FLAT
    return held & (leaving == 0) & (closes.accounts["exit_due"] == 0)


def reshaped(function: Hook, reward: np.ndarray, closes: Closes) -> np.ndarray:
    result = np.asarray(function(reward.copy(), *closes.arguments()), dtype=np.float64)
    if result.shape != reward.shape or not np.isfinite(result).all():
        raise UserError(
            f"reward.function must return one finite reward for each of {len(reward)} accounts; "
            f"it returned {result!r:.200}"
        )
    return result
