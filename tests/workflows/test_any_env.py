"""An experiment with `env` in the place of `data`."""

import io
import json
import sys
import zipfile

import httpx
import numpy as np
import onnxruntime
import pytest
import yaml
from typer.testing import CliRunner

from rllib_masked_trading import (
    Callback,
    Experiment,
    Policy,
    TradingEnv,
    UserError,
    backtest,
    train,
    tune,
    walk_forward,
)
from rllib_masked_trading.cli import app
from rllib_masked_trading.workflows.features import load_features
from rllib_masked_trading.workflows.serve.server import running_server
from rllib_masked_trading.workflows.submit import bundle
from rllib_masked_trading.workflows.tasks.env import EnvTask
from tests.serving import env_policy

ENVS = '''
import gymnasium as gym
import numpy as np

class Echo(gym.Env):
    """Say the number that is shown, twice. One wrong pair is allowed beside the right one."""

    def __init__(self, size=3, endless=False):
        self.size, self.endless = size, endless
        self.observation_space = gym.spaces.Discrete(size)
        self.action_space = gym.spaces.MultiDiscrete([size, size])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(self.size))
        self.mask = np.zeros((self.size, self.size), np.int8)
        self.mask[self.shown, self.shown] = self.mask[self.shown - 1, 0] = 1
        return self.shown, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[tuple(action)]
        reward = 50.0 * (tuple(action) == (self.shown, self.shown))
        return self.shown, reward, not self.endless, False, {"action_mask": self.mask}

def for_rllib(env_config):
    assert env_config.worker_index >= 0
    return Echo(env_config["size"])

def listed():
    return [Echo()]

gym.register("Echo-v0", entry_point=f"{__name__}:Echo", max_episode_steps=7)
'''
EXPERIMENT = {
    "env": {"name": "echoes:Echo", "config": {"size": 4}, "episodes": 40},
    "algorithm": {"hidden": [16], "lr": 0.03, "rollout_length": 16},
    "run": {"steps": 1024, "envs": 8, "validations": 2},
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "echoes.py").write_text(ENVS)
    (tmp_path / "echo.yaml").write_text(yaml.safe_dump(EXPERIMENT))
    yield tmp_path
    if "ray.cloudpickle" in sys.modules:
        sys.modules["ray.cloudpickle"].cloudpickle._PICKLE_BY_VALUE_MODULES.discard("echoes")
    sys.modules.pop("echoes", None)


def command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


class StopEarly(Callback):
    def on_validation(self, validation):
        assert validation.score == validation.returns.mean() and len(validation.returns) == 40
        return True


def test_train_resume_export_and_serve(project, ray_cluster):
    assert train("echo.yaml", "run", callbacks=[StopEarly()]).steps == 512
    with pytest.raises(UserError, match=r"env\.config was"):
        train("echo.yaml", "run", resume=True, overrides={"env.config.size": 5})
    printed = command(
        "train", "run/experiment.yaml", "--out=run", "--resume", "--set=run.runners=1"
    )
    assert "Better than random legal play" in printed and "no effect" not in printed
    lines = [json.loads(line) for line in (project / "run/result.json").read_text().splitlines()]
    assert [line["steps"] for line in lines if "validation_score" in line] == [512, 1024]
    summary = json.loads((project / "run/test/summary.json").read_text())
    assert summary["mean_return"] == 50
    assert summary["baselines"]["random"]["mean_return"] == pytest.approx(25, abs=12)
    assert "Random legal play" in (project / "run/test/report.html").read_text()
    assert Experiment.load("run/experiment.yaml").reward.scale == 1 / 50

    everything = np.ones((4, 4), bool)
    expected = [Policy.load("run").act_on_observation(n, everything).action for n in range(4)]
    command("export", "run")
    inputs = {"observations": np.eye(4, dtype="f4"), "action_mask": np.ones((4, 16), bool)}
    assert (onnxruntime.InferenceSession("policy.onnx").run(None, inputs)[0] == expected).all()
    with (
        running_server("run", port=0) as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
    ):
        body = {"observation": 2, "action_mask": [[0] * 4, [1, 0, 0, 0], [0, 0, 1, 0], [0] * 4]}
        assert client.post("/v1/observation", json=body).json()["action"] == [2, 2]
        refusal = client.post("/v1/observation", json=body | {"observation": 4})
        assert (refusal.status_code, refusal.json()["field"]) == (422, "observation")
        assert client.get("/v1/policy").json()["observation_space"]["sizes"] == [4]
        assert "CompositeChoice" in client.get("/openapi.json").text


def test_a_sweep_ranks_by_greedy_episodes_and_its_winner_is_a_run(project, ray_cluster):
    sweep = {"experiment": "echo.yaml", "trials": 2, "scheduler": "none", "concurrency": 1}
    sweep["space"] = {"algorithm.gamma": {"uniform": [0, 1]}}
    (project / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    result = tune("sweep.yaml", out="sweep")
    assert result.trials["score"].tolist() == [50, 50] and result.summary["mean_return"] == 50
    assert "algorithm.gamma" in result.report.read_text()
    assert "Best of 2 trials" in command("tune", "sweep.yaml", "--out=sweep", "--resume")
    longer = {"run.steps": 1152}
    assert (
        train("sweep/best/experiment.yaml", "sweep/best", resume=True, overrides=longer).steps
        == 1152
    )


@pytest.mark.parametrize("name", ["echoes:Echo", "echoes:for_rllib", "echoes:Echo-v0"])
def test_each_kind_of_name_gets_its_config_and_travels_with_a_job(project, name):
    arguments = ["train", "echo.yaml", f"--set=env.name={name}"]
    archive = bundle.job_archive(bundle.parse_command(arguments), project / "out")
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        assert sorted(files.namelist()) == ["arguments.json", "echoes.py", "experiment.yaml"]
        sent = Experiment.parse(yaml.safe_load(files.read("experiment.yaml")))
    task = EnvTask.load(sent)
    assert task.spaces.observation.sizes == (4,)
    assert task.max_steps == (7 if "v0" in name else None)


def test_an_endless_episode_is_cut_short(project):
    settings = Experiment.load("echo.yaml", {"env.config.endless": True, "env.max_steps": 3})
    task = EnvTask.load(settings)
    summary = task.test(
        env_policy(task.spaces.observation.build(), task.spaces.layout()), project
    ).summary
    assert (summary["mean_length"], summary["cut_short"]) == (3, 40)
    assert "env.max_steps" in summary["warnings"][0]


def test_defaults_are_for_general_envs_and_yield_to_the_users(tmp_path):
    taxi = Experiment(env="Taxi-v3")
    assert (taxi.algorithm.gamma, taxi.algorithm.input_decay, taxi.run.envs) == (0.99, 0, 32)
    assert taxi.with_overrides({"algorithm.gamma": 0.9}).algorithm.gamma == 0.9
    taxi.with_overrides({"algorithm.name": "dqn"}).save(tmp_path / "saved.yaml")
    saved = Experiment.load(tmp_path / "saved.yaml")
    assert list(saved.model_dump()) == ["env", "reward", "algorithm", "run"]
    assert saved.idle_keys() == [] and saved.algorithm.epsilon_end == 0.02
    assert saved.with_overrides({"algorithm.episode_length": 9}).idle_keys() == [
        "algorithm.episode_length"
    ]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"data.source": "sample:sp500"}, "remove data"),
        ({"rules.long_only": True}, "remove rules"),
        ({"reward.drawdown_penalty": 1}, "needs a market"),
        ({"algorithm.forecaster.enabled": True}, "needs a market"),
        ({"run.metric": "sharpe"}, "run.metric is total_return"),
        ({"env.name": "Taxo-v3"}, "cannot find Taxo-v3.*Taxi"),
        ({"env.name": "echoes:Absent"}, "env.name.*Absent"),
        ({"env.config.sise": 2}, "cannot make echoes:Echo.*sise"),
        ({"env": {"name": "CartPole-v1"}}, "mask is missing"),
        ({"env": {"name": "Pendulum-v1"}}, "continuous action space"),
        ({"env": {"name": "echoes:listed"}}, "gives a list, and not a gymnasium.Env"),
        ({"run.metric": "makespan"}, "which way is better: min:makespan or max:makespan"),
        ({"run.metric": "min:makespan"}, "no number 'makespan'; it had none"),
        ({"algorithm.name": "dqn"}, "dqn needs Discrete actions"),
        ({"run.envs": 10**7}, "the limit is"),
    ],
)
def test_a_mistake_is_named_before_ray_starts(project, overrides, cause, monkeypatch):
    monkeypatch.setattr("rllib_masked_trading.workflows.train.command.ray_session", None)
    with pytest.raises(UserError, match=cause):
        train("echo.yaml", "run", overrides=overrides)


def test_what_needs_bars_says_so(project):
    for call in (walk_forward, load_features, TradingEnv, lambda e: backtest(e, targets="t.csv")):
        with pytest.raises(UserError, match="needs bars, and this experiment has an env"):
            call(Experiment.load("echo.yaml"))
