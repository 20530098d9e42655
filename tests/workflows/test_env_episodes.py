"""An env gets its config as it asks for it, and is judged on whole episodes."""

from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from rllib_masked_trading import UserError
from rllib_masked_trading.envs.settings import EnvSettings
from rllib_masked_trading.evaluation import episodes
from rllib_masked_trading.evaluation.repeatability import Repeatability
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.workflows.sweep.outcomes import Outcome, ranked
from rllib_masked_trading.workflows.sweep.trial import Job, Trial, _Stages
from rllib_masked_trading.workflows.tasks import env as env_task
from rllib_masked_trading.workflows.tasks.env_arguments import call_with_config
from rllib_masked_trading.workflows.train.loop import Loop

MASK = {"action_mask": np.ones(2, np.int8)}


class Wait(gym.Env):
    """Each step pays `wage`. Action 1 ends an episode if it `can_leave`, and so does its `length`,
    which pays 1 for each step on which the action was 0."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, length=None, can_leave=False, wage=0):
        self.length, self.can_leave, self.wage = length, can_leave, wage

    def reset(self, *, seed=None, options=None):
        self.steps = self.waited = 0
        return 0, MASK

    def step(self, action):
        self.steps, self.waited = self.steps + 1, self.waited + (action == 0)
        due = self.steps == self.length
        return 0, self.wage + due * self.waited, due or (self.can_leave and action), False, MASK


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(episodes, "ENDLESS", 5000)
    monkeypatch.setattr(env_task, "SCALING_EPISODES", 2)
    monkeypatch.setattr(env_task, "find_source", lambda name: Wait)
    monkeypatch.setattr(episodes, "policy_player", lambda *_: lambda plays: lambda *shown: 0)


def task_of(config, **settings):
    values = {"name": "Wait", "config": config, "episodes": 3, **settings}
    return env_task.EnvTask.load(Experiment(env=values))


@pytest.mark.parametrize("can_leave", [False, True], ids=["all are long", "only good ones are"])
def test_a_reward_after_the_first_thousand_steps_counts(can_leave):
    task = task_of({"length": 1500, "can_leave": can_leave})
    assert task.validate("waits")[1].tolist() == [1500] * 3
    assert [each.cut_short for each in task.play("waits", [0])] == [False]


def test_an_endless_env_is_refused_before_training_unless_it_is_given_an_end():
    with pytest.raises(UserError, match=r"random play had not ended.*env\.max_steps"):
        task_of({"wage": 1})
    assert task_of({"wage": 1}, max_steps=7).validate("waits")[1].tolist() == [7] * 3


def test_a_policy_that_gains_for_ever_has_no_score():
    with pytest.raises(UserError, match=r"the policy had not ended.*env\.max_steps"):
        task_of({"wage": 1, "can_leave": True}).validate("waits")


@pytest.mark.parametrize("wage", [0, -1])
def test_a_policy_that_is_stuck_is_cut_short_and_does_not_stop_the_run(wage):
    task = replace(task_of({"wage": wage, "can_leave": True}), repeats=Repeatability(by_seed=True))
    played = task.play("waits", range(3))
    assert [(each.rewards.sum(), each.cut_short) for each in played] == [(1000 * wage, True)] * 3


class Schedule(Wait):
    """Action 1 ends it, with a makespan of 100. Until then the makespan is the steps so far."""

    def step(self, action):
        *shown, done, _, info = super().step(action)
        info = info | {"makespan": 100 if done else self.steps}
        return *shown, done, self.steps == self.wage, info


@pytest.mark.parametrize("limit", [{"max_steps": 2}, {}], ids=["ours", "the env's own"])
def test_an_unfinished_schedule_does_not_win_by_its_makespan(monkeypatch, limit):
    def task(**config):
        config["wage"] = 0 if limit else 2
        values = {"name": "Schedule", "config": config, "episodes": 8, **limit}
        return env_task.EnvTask.load(Experiment(env=values, run={"metric": "min:makespan"}))

    monkeypatch.setattr(env_task, "find_source", lambda name: Schedule)
    monkeypatch.setattr(env_task, "SCALING_EPISODES", 10)
    ending = task(can_leave=True)
    assert ending.validate("waits")[0] < -100
    assert {each.numbers["makespan"] for each in ending.play(None, range(8), 16)} == {100}
    summary = ending.judge("waits", 0)[1]
    assert "makespan" not in summary["info"] and "Better" not in summary["verdict"]
    assert task().validate("waits")[0] == -2  # it never terminates


class Lock(Wait):
    """It opens after 30 actions of 1, which random play never takes. Its `time` is then `wage`."""

    def step(self, action):
        *_, info = super().step(action)
        done = self.steps - self.waited == 30
        return 0, 0, done, False, info | {"time": self.wage if done else self.steps}


@pytest.mark.parametrize(("metric", "time"), [("min:time", 1e9), ("max:time", -5)])
def test_a_policy_that_finishes_wins_though_random_play_never_does(monkeypatch, metric, time):
    monkeypatch.setattr(env_task, "find_source", lambda name: Lock)
    monkeypatch.setattr(episodes, "policy_player", lambda p, _: lambda plays: lambda *_: p.action)
    values = {"name": "Lock", "config": {"wage": time}, "episodes": 3, "max_steps": 30}
    task = env_task.EnvTask.load(Experiment(env=values, run={"metric": metric}))
    waits, opens = (SimpleNamespace(action=a, manifest=None, tensors=None) for a in (0, 1))

    def trial(number, *policies):
        queue, run = iter(policies), {"steps": len(policies), "validations": len(policies)}

        def iterate(until):
            training.steps = until
            return {"time_this_iter_s": 0}

        experiment = SimpleNamespace(run=task.experiment.run.model_copy(update=run))
        training = SimpleNamespace(task=task, experiment=experiment, steps=0, iterate=iterate)
        training.policy = queue.__next__
        loop, own, outcome = Loop(training), Trial(Job(experiment), task), Outcome(number, {})
        own._loops, own._stages = {0: loop}, {0: _Stages()}
        latest = [own.advance(outcome) for _ in policies]
        return loop.policy(), outcome, latest

    best, finished, latest = trial(1, waits, opens, waits)
    assert best is opens and latest[0] == latest[2] < latest[1]
    assert abs(finished.score) == abs(time)
    assert ranked([trial(0, waits)[1], finished])[0] is finished
    assert task.judge(opens, 0)[1]["verdict"] == "Better than random legal play."


def test_a_stored_run_of_an_endless_env_keeps_its_cut():
    stored = EnvSettings.completed({"name": "Wait", "config": {"wage": 1}, "max_steps": None})
    assert len(env_task.EnvTask.load(Experiment(env=stored)).play(None, [0])[0].rewards) == 1000


def taking(signature):
    exec(f"def make({signature}): return locals()", scope := {})
    return scope["make"]


SIZE = {"size": 4}


@pytest.mark.parametrize(
    ("signature", "config", "got"),
    [
        ("use_context=False, size=3", SIZE, {"use_context": False, "size": 4}),
        ("use_context=None, size=3", {}, {"use_context": None, "size": 3}),
        ("use_context=True", {}, {"use_context": True}),
        ("use_context=None, **rest", SIZE, {"use_context": None, "rest": SIZE}),
        ("num_options: int = None, **rest", SIZE, {"num_options": None, "rest": SIZE}),
        ("reward_config=None, size=3", SIZE, {"reward_config": None, "size": 4}),
        ("context=None", {}, {"context": None}),
        ("config=None, size=3", SIZE, {"config": None, "size": 4}),
        ("config='easy', size=3", SIZE, {"config": "easy", "size": 4}),
        ("config", {"config": 1}, {"config": 1}),
        ("**rest", SIZE, {"rest": SIZE}),
        ("config=None", {}, {"config": {}}),
        ("config=None, **rest", SIZE, {"config": SIZE, "rest": {}}),
        ("env_config, size=3", SIZE, {"env_config": SIZE, "size": 4}),
        ("*, cfg", SIZE, {"cfg": SIZE}),
        ("c", SIZE, {"c": SIZE}),
        ("params=None, render_mode=None", SIZE, {"params": SIZE, "render_mode": None}),
        ("setup: dict[str, int] | None = None", SIZE, {"setup": SIZE}),
    ],
)
def test_the_config_reaches_the_parameters_that_it_is_meant_for(signature, config, got):
    assert call_with_config(taking(signature), config) == got


@pytest.mark.parametrize(
    ("signature", "config"),
    [
        ("reward_config=None, **rest", SIZE),
        ("reward_config=None, size=3", {"size": 4, "misspelt": 1}),
        ("sise=None", SIZE),
    ],
)
def test_a_config_that_could_be_meant_either_way_is_refused_with_how_to_write_it(signature, config):
    first = signature.partition("=")[0]
    with pytest.raises(UserError, match=f"env.config: {{{first}: "):
        call_with_config(taking(signature), config)
    assert call_with_config(taking(signature), {first: config})[first] == config
