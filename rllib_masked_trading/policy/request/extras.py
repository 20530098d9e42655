"""What a caller's bars have beside their prices: a future's points and contract, and a rate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import ADJUSTED, CONTRACT, FX_RATE
from rllib_masked_trading.market.settings import AccountSettings
from rllib_masked_trading.policy.request.inputs import InputError

NUMBERS = (ADJUSTED, FX_RATE)
MAX_NAME = 200  # characters of a contract's


@dataclass(frozen=True)
class Extras:
    """Each mapping is by symbol, with "" for any other."""

    futures: Mapping[str, bool]
    needed: Mapping[str, tuple[str, ...]]

    @classmethod
    def of(cls, account: AccountSettings, had: Mapping[str, Sequence[str]]) -> Self | None:
        """None for shares in the account's own money. `had` is the training's `futures_columns`."""
        if not (account.uses("future") or account.fx):
            return None
        usual = sorted({name for own in had.values() for name in own})
        each = {symbol: account.of(symbol) for symbol in ("", *account.by_symbol, *had)}
        needed = {
            symbol: (*tuple(had.get(symbol, usual)) * own.future, *[FX_RATE] * own.is_foreign)
            for symbol, own in each.items()
        }
        return cls({symbol: own.future for symbol, own in each.items()}, needed)

    @property
    def always_needed(self) -> list[str]:
        return [
            name for name in self.needed[""] if all(name in own for own in self.needed.values())
        ]

    @property
    def ever_needed(self) -> list[str]:
        return sorted({name for own in self.needed.values() for name in own})

    def is_future(self, symbol: str | None) -> bool:
        return self.futures.get(symbol or "", self.futures[""])

    def complete(
        self, symbol: str | None, values: np.ndarray, close: np.ndarray, skipped: int
    ) -> None:
        """Check `values [NUMBERS, bars]`, and fill in place those that this symbol does without."""
        needed = self._needed(symbol)
        adjusted, rate = values
        if not self.is_future(symbol) or (ADJUSTED not in needed and np.isnan(adjusted).all()):
            adjusted[:] = close
        elif np.isnan(adjusted).any():
            field = f"bars[{np.isnan(adjusted).argmax() + skipped}].{ADJUSTED}"
            raise InputError(field, "is missing; a future's profit is the change in it")
        if FX_RATE not in needed:
            rate[:] = 1
        elif not (rate > 0).all():
            raise InputError(
                f"bars[{(rate > 0).argmin() + skipped}].{FX_RATE}",
                "must be a positive number: the account's money for one unit of this symbol's "
                "currency, as it was known at that close",
            )

    def contracts(self, symbol: str | None, cells: Sequence[Any], last: int) -> tuple[str, str]:
        """Of the `last` bar and the one before, or "" for none."""
        if not self.is_future(symbol):
            return "", ""
        earlier, latest = ("", *map(_name, cells[-2:]))[-2:]
        if len(latest) > MAX_NAME or (not latest and CONTRACT in self._needed(symbol)):
            problem = f"must name the contract that is held, in at most {MAX_NAME} characters"
            raise InputError(f"bars[{last}].{CONTRACT}", problem)
        return latest, earlier[:MAX_NAME]

    def _needed(self, symbol: str | None) -> tuple[str, ...]:
        return self.needed.get(symbol or "", self.needed[""])


def _name(cell: Any) -> str:
    """A table with blanks holds the contract 202412 as a float."""
    if cell is None or pd.isna(cell) is True:
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
