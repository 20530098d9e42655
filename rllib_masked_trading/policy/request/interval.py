"""Which bar interval a request's bars have, of those that the policy was trained on."""

from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.data.bars import DAY, duration
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.policy.saved.spacing import Spacing

SHOWN = 5  # intervals in a message


class Intervals:
    """Tells a request's interval. It has to be certain only if the rules `need_clock`."""

    def __init__(self, spacings: Sequence[Spacing], need_clock: bool) -> None:
        self._spacings, self._need_clock = spacings, need_clock
        self._of_symbol = {name: spacing for spacing in spacings for name in spacing.symbols}

    def of(self, time: np.ndarray, symbol: str | None, stated: int | None) -> int:
        """The `stated` interval, else that of the policy's own `symbol`, else the one that fits."""
        own = self._of_symbol.get(symbol or "")
        if stated:
            nearest = min(self._spacings, key=lambda s: abs(np.log(s.interval / stated)))
            if not (nearest.fits(time) and nearest.fits(time, stated)):
                raise InputError(
                    "interval_seconds",
                    f"{duration(stated)} fits neither these bars nor the policy's, which were "
                    f"{self._known} apart",
                )
            return stated
        if own and own.fits(time):
            return own.interval
        fitting = [spacing for spacing in self._spacings if spacing.fits(time)]
        if not fitting:
            raise InputError(
                "bars.timestamp",
                f"these bars are {duration(_typical_step(time))} apart, but the policy's bar "
                f"interval is {self._known}",
            )
        if len(fitting) > 1 and self._need_clock:
            raise InputError(
                "interval_seconds",
                f"is needed: the policy knows bars {self._known} apart, these could be either, "
                "and its rules depend on when a bar ends. Or name one of its own symbols",
            )
        # Format 1 gave daily and intraday symbols one interval, under which no daily rule binds.
        # Finer bars fit only such a spacing, which has seen short steps.
        interval, (short, _) = fitting[0].interval, fitting[0].odd_runs
        mixed = interval >= DAY and short and len(time) > 1
        return step if mixed and (step := _typical_step(time)) <= DAY // 4 else interval

    @property
    def _known(self) -> str:
        return " or ".join(duration(spacing.interval) for spacing in self._spacings[:SHOWN])


def _typical_step(time: np.ndarray) -> int:
    return sorted((time[1:] - time[:-1]).tolist())[(len(time) - 2) // 2]
