"""What trials take of a cluster: their processes, and their memory."""

import pytest
import yaml

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.sweep.command import tune
from rllib_masked_trading.workflows.sweep.outcomes import TrialStore
from tests.evaluation.markets import SMALL

pytestmark = pytest.mark.ray

RATES = {"algorithm.lr": {"loguniform": [1e-4, 1e-2]}}


@pytest.fixture(scope="module", autouse=True)
def five_cpus():
    with ray_session(num_cpus=5, object_store_memory=500_000_000):
        yield


def swept(folder, overrides, **keys):
    keys = {"space": RATES, "search": "random", "scheduler": "none", "concurrency": 1} | keys
    (folder / "base.yaml").write_text(yaml.safe_dump(SMALL))
    (folder / "sweep.yaml").write_text(yaml.safe_dump({"experiment": "base.yaml", **keys}))
    return tune(folder / "sweep.yaml", {"run.validations": 1} | overrides, folder / "out")


@pytest.mark.parametrize("run", [{"run.runners": 1, "run.learners": 1}, {"run.workers": 2}])
def test_each_seed_finds_room_for_its_processes_in_a_trial_that_fills_the_cluster(run, tmp_path):
    trials = swept(tmp_path, run | {"run.steps": 1024}, trials=2, seeds=2).trials
    assert trials["status"].tolist() == ["completed"] * 2, trials["error"].tolist()
    assert [len(scores) for scores in trials["seed_scores"]] == [2, 2]


def test_a_mix_that_cannot_fit_is_refused_though_each_of_its_values_could(tmp_path):
    space = {"run.runners": {"choice": [0, 2]}, "run.learners": {"randint": [0, 2]}}
    with pytest.raises(UserError, match=r"one trial needs 7 × \(1 CPU\)"):
        swept(tmp_path, {}, space=space, seeds=2)


COUNTING = """
import gc, pathlib
from rllib_masked_trading.learning.dqn.replay_buffer import Replay
def count_buffers(reward, account, bar):
    if len(reward) == 32:  # in training
        with pathlib.Path(NOTES).open("a") as notes:
            print(sum(type(each) is Replay for each in gc.get_objects()), file=notes)
    return reward
"""


def test_a_trial_leaves_no_replay_buffer_behind(tmp_path, monkeypatch):
    """Neither in its actor, nor in Ray's store. `benchmarks.sweeps memory` weighs 100 trials."""
    notes, views, write = tmp_path / "notes", [], TrialStore.write
    (tmp_path / "counting.py").write_text(f"NOTES = {str(notes)!r}{COUNTING}")

    def watched(ledger, outcome):  # an array that lies in the store is read-only
        views.extend(not array.flags.writeable for array in outcome.policy.tensors.values())
        write(ledger, outcome)

    monkeypatch.setattr(TrialStore, "write", watched)
    dqn = {"algorithm.name": "dqn", "algorithm.rollout_length": 1, "run.steps": 32}
    swept(tmp_path, dqn | {"reward.function": "counting:count_buffers"}, trials=4)
    assert notes.read_text().split() == ["1"] * 4
    assert views and not any(views)
