"""The defaults of a book that follow from its bars."""

import pytest

from rllib_masked_trading import Experiment, load_features
from rllib_masked_trading.workflows.storage.resuming import resumed_experiment
from rllib_masked_trading.workflows.sweep.walk_forward import checked_folds
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.train.warm_start import Parent, experiment_of
from tests.policies import random_policy


def book(names, **sections):
    data = {"source": f"synthetic:panel?symbols={names}&bars=400"}
    return Experiment(**{"data": data, "book": {}} | sections)


@pytest.mark.parametrize(("names", "steps"), [(1, 10**6), (20, 100_000), (250, 10_000)])
def test_a_books_steps_suit_its_size(names, steps):
    experiment = book(names)
    for task in (
        MarketTask.load(experiment),
        MarketTask.load_for_sweep(experiment, [experiment]),
        checked_folds(experiment)[0],
    ):
        run = task.experiment.run
        assert (run.steps, run.checkpoint_every) == (steps, steps // 4)


def test_steps_that_were_given_or_stored_stay_and_so_do_those_of_accounts():
    resumed = resumed_experiment({"experiment": book(20).model_dump(mode="json")}, book(20))
    for experiment in (book(20, run={"steps": 10**6}), resumed, book(20, book=None)):
        assert MarketTask.load(experiment).experiment.run.steps == 10**6


DAILY = "synthetic:panel?symbols=3&interval=1d&bars=2000"
NEUTRAL = {"data": {"source": DAILY}, "book": {"max_net": 1}}


@pytest.mark.parametrize(
    ("changes", "lookback"),
    [
        ({}, 260),
        ({"book.max_net": None}, 28),
        ({"data.source": DAILY.replace("1d", "1h")}, 28),
        ({"data.source": DAILY.replace("2000", "1999")}, 28),
        ({"data.features": ["volatility"]}, 28),
    ],
)
def test_a_neutral_book_ranks_momentum_if_it_has_years_of_daily_bars(changes, lookback):
    experiment = Experiment.load(NEUTRAL, changes)
    for task in (
        MarketTask.load(experiment),
        MarketTask.load_for_sweep(experiment, [experiment]),
        checked_folds(experiment)[0],
    ):
        assert task.dataset.spec.lookback == lookback
    assert ("momentum_252_rank" in load_features(experiment)) == (lookback == 260)


@pytest.mark.parametrize("ranks", [False, True])
def test_a_warm_start_keeps_the_default_features_of_its_parent(ranks):
    then = MarketTask.load(Experiment(**NEUTRAL)).experiment if ranks else Experiment(**NEUTRAL)
    data = {"source": DAILY, "features": then.data.features}
    parent = Parent.load(random_policy(NEUTRAL | {"data": data})[0])
    task = MarketTask.load(experiment_of(NEUTRAL, None, parent))
    assert task.dataset.spec.features == then.data.features
