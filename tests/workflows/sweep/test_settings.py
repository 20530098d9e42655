from pathlib import Path

import pytest
import yaml

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.workflows.sweep.command import tune
from rllib_masked_trading.workflows.sweep.outcomes import Outcome
from rllib_masked_trading.workflows.sweep.searcher import make_scheduler, propose
from rllib_masked_trading.workflows.sweep.settings import Sweep

LR = {"algorithm.lr": {"loguniform": [1e-5, 1e-2]}}


@pytest.fixture
def write(tmp_path):
    def write(**keys):
        (tmp_path / "base.yaml").write_text("data: {source: bars.csv}")
        path = tmp_path / "sweep.yaml"
        path.write_text(yaml.safe_dump({"experiment": "base.yaml", "space": LR, **keys}))
        return path

    return write


def test_overrides_reach_the_sweep_its_space_and_its_experiment(write, tmp_path):
    overrides = {"trials": 4, "run.steps": 99, "space.algorithm.tau": {"uniform": [0.1, 0.2]}}
    sweep = Sweep.load(write(metric="sortino", set={"run.steps": 5, "run.envs": 3}), overrides)
    assert (sweep.settings.trials, list(sweep.settings.space)) == (4, [*LR, "algorithm.tau"])
    run = sweep.experiment.run
    assert (run.steps, run.envs, run.metric) == (99, 3, "sortino")
    assert sweep.experiment.data.source == str(tmp_path / "bars.csv")


def test_a_saved_sweep_gives_the_same_trials(write, tmp_path):
    space = {"algorithm.name": {"choice": ["ppo", "a2c"]}}
    sweep = Sweep.load(write(space=space, scheduler=None, metric="sortino"), {"run.steps": 9})
    sweep.save(tmp_path / "saved")
    again = Sweep.load(tmp_path / "saved" / "sweep.yaml")
    assert [e.model_dump() for e in again.extremes()] == [e.model_dump() for e in sweep.extremes()]
    assert len({e.algorithm.rollout_length for e in again.extremes()}) == 2  # each its own default
    assert make_scheduler(again, []) is None


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"trails": 3}, "did you mean 'trials'"),
        ({"space": {}}, "at least 1 item"),
        ({"space": {"algorithm.rl": {"uniform": [0.1, 1]}}}, "unknown key 'rl'"),
        ({"space": {"algorithm.lr": [1, 2]}}, "write it like"),
        ({"space": {"algorithm.lr": {"unifrom": [1, 2]}}}, "did you mean 'uniform'"),
        ({"space": {"algorithm.lr": {"uniform": [1, 2], "choice": [1]}}}, "exactly one"),
        ({"space": {"algorithm.lr": {"uniform": [2, 1]}}}, "low below high"),
        ({"space": {"algorithm.lr": {"loguniform": [0, 1]}}}, "low above 0"),
        ({"space": {"algorithm.gamma": {"uniform": [0.9, 1.5]}}}, "gamma cannot be 1.5"),
        ({"space": {"algorithm.epochs": {"uniform": [1, 8]}}}, "valid integer"),
        ({"space": {"algorithm.activation": {"choice": ["relu", "gelu"]}}}, "cannot be 'gelu'"),
        ({"space": {"data.split.test": {"uniform": [0.1, 0.2]}}}, "same bars"),
        ({"set": {"algorithm.lr": 0.1}}, "both set and searched"),
        ({"scheduler": "pbt", "search": "optuna"}, "write search: random"),
        ({"scheduler": "pbt", "space": {"data.window": {"choice": [1, 2]}}}, "can change in"),
        ({"experiment": "missing.yaml"}, "no experiment file"),
    ],
)
def test_a_bad_sweep_is_refused_with_its_cause(write, keys, words):
    with pytest.raises(UserError, match=words):
        Sweep.load(write(**keys))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"set": {"data.split.validation": 0}}, "data.split.validation a fraction"),
        ({"space": {"data.columns": {"choice": [[], ["rsi"]]}}}, "rsi"),
        ({"space": {"rules.trading_hours": {"choice": [["09:00", "16:00"]]}}}, "intraday"),
        ({"space": {"reward.function": {"choice": ["nowhere:f"]}}}, "cannot import"),
    ],
)
def test_what_the_bars_rule_out_is_refused_before_ray(write, tmp_path, monkeypatch, keys, words):
    monkeypatch.setattr("rllib_masked_trading.workflows.sweep.command.ray_session", None)
    with pytest.raises(UserError, match=words):
        tune(write(experiment="sp500", **keys), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_value_that_needs_another_key_of_the_space_is_allowed(write):
    space = {"algorithm.v_min": {"uniform": [-1, 15]}, "algorithm.v_max": {"uniform": [14, 30]}}
    assert max(e.algorithm.v_min for e in Sweep.load(write(space=space)).extremes()) == 15


def test_random_points_cover_each_kind_of_range(write):
    space = LR | {
        "algorithm.epochs": {"randint": [2, 5]},
        "algorithm.hidden": {"choice": [[8], [8, 8]]},
    }
    sweep = Sweep.load(write(space=space))
    drawn = [sweep.experiment_at(sweep.random_point(n)).algorithm for n in range(300)]
    assert {a.epochs for a in drawn} == {2, 3, 4}
    assert {a.hidden for a in drawn} == {(8,), (8, 8)}
    assert sum(a.lr < 1e-4 for a in drawn) == pytest.approx(100, abs=25)


def test_optuna_goes_where_the_scores_were_good(write):
    space = {"algorithm.gamma": {"uniform": [0, 1]}, "algorithm.double": {"choice": [True, False]}}

    def later_miss(search):
        sweep, finished = Sweep.load(write(space=space, trials=40, search=search)), []
        for number in range(40):
            point = propose(sweep, number, finished)
            finished.append(Outcome(number, point, scores=[-abs(point["algorithm.gamma"] - 0.8)]))
        return -sum(outcome.score for outcome in finished[10:])

    assert later_miss("optuna") < 0.6 * later_miss("random")


def test_a_resumed_asha_remembers_the_finished_trials(write):
    class Trial:
        trial_id = "new"

    def decision(finished):
        asha = make_scheduler(Sweep.load(write()), finished)
        asha.on_trial_add(None, Trial)
        return asha.on_trial_result(None, Trial, {"stage": 2, "score": 1.0})

    assert decision([]) == "CONTINUE"
    assert decision([Outcome(0, {}, scores=[5.0] * 10)]) == "STOP"


def test_the_ready_dqn_sweep_fixes_the_architecture():
    sweep = Sweep.load(Path(__file__).parents[3] / "tuning" / "dqn.yaml")
    assert all(d.uniform or d.loguniform for d in sweep.settings.space.values())
    for a in (experiment.algorithm for experiment in sweep.extremes()):
        assert a.double and a.dueling and a.noisy and a.atoms > 1 and a.replay == "proportional"
