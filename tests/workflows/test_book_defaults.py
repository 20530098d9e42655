"""The defaults of a book that follow from its bars."""

import pytest

from rllib_masked_trading import Experiment
from rllib_masked_trading.workflows.storage.checkpoints import resumed_experiment
from rllib_masked_trading.workflows.sweep.walk_forward import checked_folds
from rllib_masked_trading.workflows.tasks.market import MarketTask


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
