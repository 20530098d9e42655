import numpy as np
import pytest

from rllib_masked_trading.data.bars import DAY
from rllib_masked_trading.data.synthetic.markets import START, synthetic_bars
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.folds import make_folds
from rllib_masked_trading.evaluation.settings import WalkForwardSettings

BARS = synthetic_bars("synthetic:planted?bars=101&interval=1d&symbols=2")


def days(gap=0, **keys):
    settings = WalkForwardSettings(**{"folds": 2, "test": 0.4, "validation": 0.25} | keys)
    return [
        [tuple(round((time - START) / DAY) for time in span) for span in fold.values()]
        for fold in make_folds(BARS, settings, gap, lookback=1)
    ]


def test_expanding_folds_learn_from_all_earlier_bars():
    assert days() == [[(0, 45), (45, 60), (60, 80)], [(0, 60), (60, 80), (80, 100)]]


def test_rolling_folds_keep_their_length():
    assert days(mode="rolling")[1] == [(20, 65), (65, 80), (80, 100)]


def test_the_latest_fold_is_chosen_on_the_last_bars_and_tests_on_none():
    settings = WalkForwardSettings(folds=2, test=0.4, validation=0.25, mode="rolling")
    *folds, latest = make_folds(BARS, settings, gap=3, lookback=1, latest=True)
    assert folds == make_folds(BARS, settings, gap=3, lookback=1)
    times = BARS.time[BARS.rows(0)]
    bars = [np.searchsorted(times, span).tolist() for span in latest.values()]
    assert bars == [[40, 83], [86, 101], [101, 101]]


def test_the_gap_leaves_bars_out_before_validation_and_test():
    (fold,) = make_folds(BARS, WalkForwardSettings(folds=1), gap=3, lookback=1)
    times = BARS.time[BARS.rows(0)]
    for earlier, later in (("train", "validation"), ("validation", "test")):
        assert ((times >= fold[earlier][1]) & (times < fold[later][0])).sum() == 3


@pytest.mark.parametrize("keys", [{"gap": 20}, {"folds": 40}])
def test_a_fold_without_bars_is_refused(keys):
    with pytest.raises(UserError, match="too few bars to walk forward"):
        days(**keys)
