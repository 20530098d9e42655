"""Workers that sample and learn, and what happens when they fail."""

import os
import signal
import socket
import time
from collections.abc import ValuesView
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import ray

from rllib_masked_trading import (
    MaskedA2CConfig,
    MaskedDQNConfig,
    MaskedPPOConfig,
    Policy,
    UserError,
    train,
)
from rllib_masked_trading.plugin.rllib import worker_group
from rllib_masked_trading.plugin.rllib.learner import ArrayLearner
from rllib_masked_trading.workflows.storage.checkpoints import list_checkpoints, read_checkpoint
from tests.learning.logged_env import LoggedEnv
from tests.networks.custom import Fancy
from tests.plugin.arrays import built, small
from tests.processes import psutil, read_each, wait_for

pytestmark = pytest.mark.usefixtures("ray_cluster")

ROLLOUT = 8 * 16  # of one worker


def on_workers(algorithm, function):
    return [*algorithm.learner_group.remote.foreach(function).values()]


def shared_state(algorithm):
    return algorithm.learner_group.local.trainer.shared_state()


def assert_in_step(algorithm):
    """Every worker and the driver hold the same weights, optimizer and clamp, to the bit."""
    for state in on_workers(algorithm, lambda worker: worker.learner.trainer.shared_state()):
        np.testing.assert_equal(state, shared_state(algorithm))


def test_three_workers_make_the_updates_of_one_learner_that_is_given_their_rows():
    """Runner i has the random streams of worker i, so it samples the same rows."""
    config = small(MaskedPPOConfig, LoggedEnv).training(
        bfloat16=False,  # a mean over a third of the rows would round otherwise
        minibatch_size=3 * ROLLOUT,
        iteration_steps=9 * ROLLOUT,
        reward_scale=3,
        reward_clamp={"clamp": True, "clamp_moving_win_bound": True},
    )
    with built(config.copy().env_runners(num_env_runners=3)) as one:
        start = one.network.weights.detach().clone()
        expected, weights = one.train(), one.get_weights()["default_policy"]
    with built(config.training(workers=3)) as three:
        result = three.train()
        assert_in_step(three)
        assert (
            on_workers(
                three,
                lambda worker: {
                    link._socket.family for link in worker.learner.peers.links.values()
                },
            )
            == [{socket.AF_UNIX}] * 3
        )
        assert (three.network.weights - start).abs().max() > 5e-3
        for name, array in three.get_weights()["default_policy"].items():
            np.testing.assert_allclose(array, weights[name], 0, 1e-4)

        three.set_weights({"default_policy": {k: 0 * v for k, v in weights.items()}})
        assert three.train()["learners"]["default_policy"]["weight_norm"] < 1
    assert result["num_env_steps_sampled_lifetime"] == 9 * ROLLOUT
    for name in ("num_episodes", "episode_return_mean", "episode_len_mean"):
        assert result["env_runners"][name] == pytest.approx(expected["env_runners"][name])
    for name in ("clamp_win_bound", "clamp_margin", "value_loss", "entropy"):
        ours, theirs = (each["learners"]["default_policy"][name] for each in (result, expected))
        assert ours == pytest.approx(theirs, rel=1e-3)


class Doomed(ArrayLearner):
    """A file named "RANK-SIGNAL" in its folder has it signal itself in the middle of an update."""

    @property
    def notes(self):
        return Path(self.config.learner_config_dict["notes"])

    def build(self):
        wait_for(lambda: not (self.notes / "no newcomer").exists())
        super().build()

    def learn(self, *args):
        for note in self.notes.glob(f"{self.rank}-*"):
            self.fail_soon(note)
        return super().learn(*args)

    def fail_soon(self, note):
        reduce, left = self.peers.reduce, iter(range(2))

        def failing(*args, **kwargs):
            if next(left, None) is None:
                note.unlink()
                os.kill(os.getpid(), signal.Signals[note.name.partition("-")[2]])
            reduce(*args, **kwargs)

        self.peers.reduce = failing


@contextmanager
def losing(notes, note, cause):
    """The one that takes the lost one's place cannot join before the block ends."""
    for name in (note, "no newcomer"):
        (notes / name).touch()
    with pytest.warns(UserWarning, match=cause):
        yield
    (notes / "no newcomer").unlink()


@contextmanager
def quick_to_miss_the_frozen(algorithm):
    """Each look waits for the pings of all others, so that a busy machine silences none of them."""
    workers = [*map(psutil.Process, on_workers(algorithm, lambda _: os.getpid()))]
    ready = worker_group._ready

    def frozen():
        return read_each(workers, psutil.Process.status).count(psutil.STATUS_STOPPED)

    def look(calls, seconds):
        if isinstance(calls, ValuesView):  # the pings
            wait_for(lambda: len(ready(calls, 0)) + frozen() >= len(calls), 60)
        return ready(calls, seconds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker_group, "_ready", look)
        patch.setattr(worker_group, "SILENT_LOOKS", 3)
        yield


def test_the_rest_go_on_when_a_worker_dies_or_freezes_and_a_new_one_joins(tmp_path):
    config = small(MaskedDQNConfig).training(workers=3, iteration_steps=9 * ROLLOUT)
    config.learners(learner_class=Doomed, learner_config_dict={"notes": str(tmp_path)})

    def rollouts_of_the_last():
        return on_workers(algorithm, lambda w: w.runner.sampling_state()["collector"]["index"])[-1]

    with built(config) as algorithm:
        algorithm.train()
        # The first worker holds the meeting place and reports the weights.
        for note, cause in (("0-SIGKILL", "worker 1 was lost"), ("1-SIGSTOP", "2 .*silent")):
            sampled, steps = rollouts_of_the_last(), algorithm.steps
            with quick_to_miss_the_frozen(algorithm), losing(tmp_path, note, cause):
                assert algorithm.train()["env_runners"]["workers"] == 2
                assert algorithm.steps == steps + 5 * 2 * ROLLOUT
                assert rollouts_of_the_last() == sampled + 5 + 1  # one update was lost
                assert_in_step(algorithm)
            wait_for(lambda: algorithm.train()["env_runners"]["workers"] == 3 or time.sleep(0.5))
            assert_in_step(algorithm)

        before = shared_state(algorithm)["adam"]["steps"]
        assert before == algorithm.steps * 4 // 32  # the replay ratio held throughout
        for pid in on_workers(algorithm, lambda _: os.getpid()):
            os.kill(pid, signal.SIGKILL)
        with pytest.warns(UserWarning, match="was lost"):
            algorithm.train()
        assert shared_state(algorithm)["adam"]["steps"] == algorithm.steps * 4 // 32 > before


def test_learners_outlive_one_that_dies_and_never_join_steps_of_two_envs(tmp_path):
    """The last learner has env 2, then env 1 while one is missing, and then env 2 again."""
    config = small(MaskedDQNConfig, LoggedEnv).training(n_step=2)
    config.env_runners(num_envs_per_env_runner=3).learners(num_learners=3, learner_class=Doomed)
    config.learners(learner_config_dict={"notes": str(tmp_path)})

    def envs_at_both_ends(worker):
        replay = worker.learner.trainer.replay
        rows = replay.transitions(np.arange(len(replay)))[0]
        return rows.observation[:, 0], rows.next_observation[:, 0]

    with built(config) as algorithm:
        algorithm.train()
        with losing(tmp_path, "0-SIGKILL", "learner 1 was lost"):
            algorithm.train()
        wait_for(lambda: len(on_workers(algorithm, lambda _: 0)) == 3 or time.sleep(0.5))
        algorithm.train()
        assert_in_step(algorithm)
        assert shared_state(algorithm)["adam"]["steps"] == (algorithm.steps - 48) * 4 // 32
        first, last = on_workers(algorithm, envs_at_both_ends)[-1]
    assert set(first) == {1, 2} and np.array_equal(first, last)


class BuggyEnv(LoggedEnv):
    def __init__(self, context):
        super().__init__(context)
        self.is_buggy = context.worker_index == 2

    def step(self, action):
        return {}["no such key"] if self.is_buggy and len(self.log) > 40 else super().step(action)


def test_a_module_with_buffers_stays_in_step_until_a_bug_in_one_worker_stops_the_run():
    config = small(MaskedA2CConfig, BuggyEnv).training(workers=2, network=Fancy)
    with built(config) as algorithm:
        algorithm.train()
        assert_in_step(algorithm)
        with pytest.raises(RuntimeError, match=r"(?s)test_workers.py.*KeyError: 'no such key'"):
            for _ in range(3):
                algorithm.train()


EXPERIMENT = {
    "data": {"source": "synthetic:planted?bars=2000"},
    "algorithm": {"name": "dqn", "hidden": [8], "warmup_steps": 256, "batch_size": 64, "n_step": 2},
    "run": {"steps": 2048, "envs": 16, "workers": 2, "checkpoint_every": 1024, "validations": 2},
}


def test_a_run_resumes_exactly_and_with_another_number_of_workers(tmp_path):
    def state():
        return read_checkpoint(list_checkpoints(tmp_path)[-1])

    whole = train(EXPERIMENT, tmp_path), state()
    list_checkpoints(tmp_path)[-1].rename(tmp_path / "checkpoints/.last.partial")
    train(EXPERIMENT, tmp_path, resume=True)
    np.testing.assert_equal(state(), whole[1])
    assert Policy.load(tmp_path).fingerprint == whole[0].policy.fingerprint

    for steps, workers in ((2048 + 384, 3), (2560, 0)):
        train(
            EXPERIMENT,
            tmp_path,
            overrides={"run.steps": steps, "run.workers": workers},
            resume=True,
        )
        learners = state()["learners"].values()
        assert len(learners) == max(workers, 1)
        assert sum(own["replay"]["added"] for own in learners) == state()["steps"] == steps
        assert state()["learners"]["0"]["adam"]["steps"] == (steps - 128) * 4 // 64


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"runners": 1}, "set run.runners or run.workers to 0"),
        ({"workers": 0, "gpus_per_worker": 1}, "set run.workers to 1 or more"),
        ({"gpus_per_worker": 0.5}, r"2 × \(1 CPU, 0.5 GPU\)"),
        ({"workers": 6}, r"needs 7 × \(1 CPU\)"),
    ],
)
def test_workers_that_cannot_run_are_refused(run, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(EXPERIMENT | {"run": EXPERIMENT["run"] | run}, tmp_path)


def test_tune_reserves_room_for_workers():
    config = small(MaskedPPOConfig).training(workers=2, gpus_per_worker=0.5)
    bundles = config.algo_class.default_resource_request(config).bundles
    assert bundles[1:] == [{"CPU": 1, "GPU": 0.5}] * 2
    with pytest.raises(UserError, match="set num_learners to 0"):
        config.copy().learners(num_learners=1).validate()
    config.evaluation(evaluation_interval=1, evaluation_num_env_runners=1)
    assert len(config.algo_class.default_resource_request(config).bundles) == 4


def test_nothing_is_left_running():
    wait_for(lambda: ray.available_resources().get("CPU") == 6, 30)
