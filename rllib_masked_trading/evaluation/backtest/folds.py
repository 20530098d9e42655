"""The periods of a walk-forward."""

from itertools import pairwise

import numpy as np

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.periods import Span, decision_rows
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.settings import WalkForwardSettings

Fold = dict[str, Span]  # train, validation and test


def make_folds(
    bars: Bars, settings: WalkForwardSettings, gap: int, lookback: int, *, latest: bool = False
) -> list[Fold]:
    """Test periods that follow one another to the last bar, each after its own earlier bars.

    With `latest`, one more fold learns up to the last bar, and has nothing left to test on.
    """
    times = np.unique(bars.time)
    first, end = int(times[0]), int(times[-1]) + 1
    learning = round((1 - settings.test) * (end - first))
    tested = end - first - learning
    cuts = [first + learning + tested * k // settings.folds for k in range(settings.folds + 1)]

    def before(cut: int) -> int:
        spaced = gap and cut < end
        return int(times[max(int(np.searchsorted(times, cut)) - gap, 0)]) if spaced else cut

    folds = []
    for number, (test, stop) in enumerate(pairwise(cuts + [end] * latest), 1):
        start = first if settings.mode == "expanding" else test - learning
        validation = test - round(settings.validation * (test - start))
        fold = {
            "train": (start, before(validation)),
            "validation": (validation, before(test)),
            "test": (test, stop),
        }
        for name, span in fold.items():
            is_needed = name != "test" or number <= settings.folds
            if is_needed and decision_rows(bars, span, lookback).max() < 0:
                raise UserError(
                    f"too few bars to walk forward: the {name} period of fold {number} has none "
                    f"to trade, after a gap of {gap} and the {lookback - 1} that features look "
                    "back on. Use more data, or change walk_forward.folds, .test or .gap"
                )
        folds.append(fold)
    return folds
