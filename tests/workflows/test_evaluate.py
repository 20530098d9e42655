"""Envs as people publish them train with no adapter, and their policies are played again."""

import itertools
import json
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import yaml
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import flatten
from ray.rllib.algorithms.ppo import PPOConfig
from typer.testing import CliRunner

from rllib_masked_trading import (
    Experiment,
    MaskedEnv,
    Policy,
    UserError,
    add_masking,
    check_masked_env,
    evaluate,
    train,
)
from rllib_masked_trading.cli import app
from rllib_masked_trading.evaluation.episode_metric import EpisodeMetric
from rllib_masked_trading.evaluation.episodes import Episode, Play
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.policy.export import export_onnx
from rllib_masked_trading.workflows.tasks.env import EnvTask
from tests.serving import env_policy
from tests.workflows.shops import Shop, Units, waiting

SHOPS = "tests.workflows.shops"
SHORT = {"run": {"steps": 512, "envs": 8, "validations": 2}, "algorithm": {"rollout_length": 16}}


def task_of(name="Shop", metric="total_return", episodes=20, **config):
    env = {"name": f"{SHOPS}:{name}", "config": config, "episodes": episodes}
    task = EnvTask.load(Experiment(env=env, run={"metric": metric}))
    policy = env_policy(task.spaces.observation.build(), task.spaces.layout())
    return task, Policy(policy.manifest, {name: w / 10 for name, w in policy.tensors.items()})


def played(policy, samples=1, metric="min:waiting", name="Shop", **config):
    env = {"env.name": f"{SHOPS}:{name}", "env.config": config, "env.episodes": 5}
    return evaluate(policy, overrides=env | {"run.metric": metric}, samples=samples)


def test_a_run_is_chosen_by_its_own_number_and_evaluated(tmp_path, ray_cluster):
    env = {"name": f"{SHOPS}:Shop-v0", "config": {"jobs": 4, "draws": "own"}, "episodes": 6}
    run = train(SHORT | {"env": env}, tmp_path / "run", overrides={"run.metric": "min:waiting"})
    lines = [json.loads(line) for line in (run.path / "result.json").read_text().splitlines()]
    assert lines[0]["info/waiting"] == pytest.approx(-lines[0]["episode_return_mean"], rel=0.1)
    assert run.summary["info"]["waiting"]["mean"] == pytest.approx(-run.summary["mean_return"])
    assert list(run.summary["info"]) == ["waiting", "by.last"]
    best = max(line["validation_score"] for line in lines if "validation_score" in line)
    assert best < 0 and f"<td>{-best:.5g}</td>" in run.report.read_text()
    assert evaluate(run.path).summary["returns"] == run.summary["returns"]

    out = tmp_path / "played"
    command = ["evaluate", str(run.path), "--samples=8", "--seed=7", f"--out={out}"]
    assert "Lowest waiting" in CliRunner().invoke(app, command, catch_exceptions=False).output
    records = json.loads((out / "actions.json").read_text())
    assert [record["seed"] for record in records] == [*range(7, 13)]
    for record in records:
        lengths = np.random.default_rng(record["seed"]).random(4)
        assert record["info"]["waiting"] == waiting(lengths, record["actions"])
    with pytest.raises(UserError, match="holds an earlier result"):
        evaluate(run.path, out=out)
    assert evaluate(run.path, out=out, overwrite=True).report.is_file()
    with pytest.raises(UserError, match="network: set runs on other sizes"):
        evaluate(run.path, overrides={"env.config.jobs": 5})
    with pytest.raises(UserError, match=r"algorithm\.lr cannot change"):
        evaluate(run.path, overrides={"algorithm.lr": 1})

    stored = yaml.safe_load((run.path / "experiment.yaml").read_text())
    stored["env"] |= {"name": f"{SHOPS}:shops", "config": {}}
    (run.path / "experiment.yaml").write_text(yaml.safe_dump(stored))
    with pytest.raises(UserError, match="--allow-imports"):
        evaluate(run.path)
    assert evaluate(run.path, allow_imports=True).summary["returns"] == run.summary["returns"]


@pytest.mark.parametrize(
    ("folder", "source", "env"),
    [
        (".", "theirs/best", {"name": "theirs.best.planted:Shop"}),
        (".", "theirs/best/policy", {"name": "theirs.planted:Shop-v0"}),
        ("theirs", ".", {"name": "planted:Shop"}),
        ("theirs/best", "policy", {"name": "planted:Shop"}),
        ("..", "download/theirs", {"name": "download.planted:Shop"}),  # beside the run
        (".", "theirs", {"name": "this:s"}),
        (".", "theirs", {"name": "Planted-v0", "config": {"code": "it ran"}}),
        (".", "theirs", {"name": "program.__main__:Shop"}),
    ],
)
def test_a_downloaded_run_chooses_no_code_but_an_env(folder, source, env, download, monkeypatch):
    Experiment(env=env).save(download / "theirs/best/experiment.yaml")
    monkeypatch.setitem(
        gym.registry, "Planted-v0", EnvSpec("Planted-v0", lambda code: sys.exit(code))
    )
    monkeypatch.chdir(download / folder)
    monkeypatch.syspath_prepend(download / folder)  # as `python -m` does
    with pytest.raises(UserError, match="--allow-imports"):
        evaluate(source)
    assert "this" not in sys.modules


@pytest.fixture
def download(tmp_path):
    """A sweep's policy, among files that must not run."""
    folder = tmp_path / "download"
    task_of()[1].save(folder / "theirs/best/policy")
    (folder / "program").mkdir()
    for name in ("theirs/best/planted", "theirs/planted", "planted", "program/__main__"):
        (folder / f"{name}.py").write_text("raise SystemExit('it ran')")
    yield folder
    for package in ("download", "program", "theirs", "theirs.best"):
        sys.modules.pop(package, None)


def test_a_downloaded_runs_config_names_no_code_to_any_command(download):
    env = {"name": "MaskedTrading-v0", "config": {"reward": {"function": "program.__main__:f"}}}
    Experiment(env=env).save(download / "theirs/best/experiment.yaml")
    for command in (evaluate, lambda run: train(start_from=run)):
        with pytest.raises(UserError, match=r"names program\.__main__:f.*if you trust it"):
            command(download / "theirs")
    with pytest.raises(UserError, match="as module:name"):  # which would not pass for a name
        import_function("this:1", "reward.function")
    assert "this" not in sys.modules


@pytest.mark.parametrize("name", ["a:b:Shop", ".shops:Shop", ".shops:Shop-v0"])
def test_a_malformed_env_name_gets_a_message(name):
    with pytest.raises(UserError, match=r"env\.name"):
        EnvTask.load(Experiment(env={"name": name}))


def test_an_env_beside_the_runs_needs_no_flag(download, monkeypatch):
    (download / "mine.py").write_text(f"from {SHOPS} import Shop")
    Experiment(env={"name": "mine:Shop"}).save(download / "theirs/best/experiment.yaml")
    monkeypatch.chdir(download)
    assert evaluate("theirs").episodes
    del sys.modules["mine"]


def test_a_vector_env_trains(tmp_path, ray_cluster):
    run = train(SHORT | {"env": {"name": f"{SHOPS}:shops", "episodes": 4}}, tmp_path / "run")
    assert run.summary["info"]["waiting"]["episodes"] == 4
    assert "info/waiting" in (run.path / "result.json").read_text()


def test_a_grid_of_units_trains_a_network_that_reads_parts(tmp_path, ray_cluster):
    experiment = SHORT | {"env": {"name": f"{SHOPS}:Units", "episodes": 100}}
    overrides = {"algorithm.network": f"{SHOPS}:ByPart", "algorithm.lr": 0.05, "run.steps": 1024}
    assert train(experiment, tmp_path / "run", overrides=overrides).summary["edge"]
    policy, env = Policy.load(tmp_path / "run", allow_imports=True), Units()
    seen = env.reset(seed=0)[0]
    mask, action = env.action_masks, policy.act_on_observation(seen, env.action_masks).action
    env.step(action)
    export_onnx(policy, tmp_path / "policy.onnx")
    flat = flatten(env.observation_space, seen).astype("f4")
    inputs = {"observations": flat[None], "action_mask": mask.reshape(1, -1)}
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)[0]
    assert exported.reshape(2, 3).tolist() == np.asarray(action).tolist()
    assert not mask.any(-1).all()


@pytest.mark.parametrize("make", [lambda _: Shop(), lambda _: MaskedEnv(Units())])
def test_stock_rllib_and_the_check_take_them_too(make, ray_cluster):
    check_masked_env(make(None), steps=20)
    from ray.tune import register_env

    register_env("published", make)
    config = PPOConfig().environment("published").env_runners(num_env_runners=0)
    config.training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
    algorithm = add_masking(config).build_algo()
    assert np.isfinite(algorithm.train()["learners"]["default_policy"]["total_loss"])
    algorithm.stop()


@pytest.mark.parametrize("draws", [None, "own", "globally"])
def test_enough_samples_find_the_best_order_and_the_worst(draws):
    policy = task_of(jobs=3)[1]
    for metric, best in (("min:waiting", min), ("max:waiting", max), ("total_return", min)):
        result = played(policy, 50, metric, jobs=3, draws=draws)
        assert len(result.episodes) == (5 if draws else 1)
        for record in result.episodes:
            seed = record["seed"]
            generator = np.random.RandomState if draws == "globally" else np.random.default_rng
            lengths = generator(seed).random(3) if draws else [1, 0.55, 0.1]
            every = [waiting(lengths, list(order)) for order in itertools.permutations(range(3))]
            assert record["info"]["waiting"] == pytest.approx(best(every))


def test_an_env_that_ignores_its_seed_plays_each_instance_and_cannot_be_sampled():
    task, policy = task_of(jobs=4, draws="in turn")
    assert task.validate(policy)[1].nunique() == 20
    with pytest.raises(UserError, match="two different instances"):
        played(policy, 2, jobs=4, draws="in turn")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_plays_the_episodes_of_its_single_envs(mode):
    policy = task_of(jobs=4)[1]
    single = played(policy, 3, jobs=4, draws="own")
    assert played(policy, 3, name="shops", mode=mode).episodes == single.episodes


@pytest.mark.parametrize(("draws", "plays"), [(None, 2), ("own", 20), ("rarely", 20)])
def test_only_a_deterministic_env_is_spared_its_validation_episodes(draws, plays):
    task, policy = task_of(jobs=4, draws=draws)
    before, state = Shop.steps, np.random.get_state()[1].copy()
    assert len(task.validate(policy)[1]) == 20
    assert Shop.steps - before == 4 * plays
    assert (np.random.get_state()[1] == state).all()


def test_an_env_whose_defaults_are_for_no_config_gets_none():
    assert task_of()[0].spaces.observation.shape == (4, 2)


def test_an_episode_without_the_number_scores_as_the_worst():
    def episode(**numbers):
        return Episode(Play(0), np.zeros(1), np.zeros(1), False, numbers, 0, 0)

    metric = EpisodeMetric.of("min:makespan", [episode(makespan=30), episode(makespan=50)])
    assert metric.scores([episode(makespan=10), episode()]).tolist() == [-10, -50]
    assert metric.scores([episode(makespan=90), episode()]).tolist() == [-90, -90]
    with pytest.raises(UserError, match="needs an env"):
        Experiment.load("sp500", {"run.metric": "min:makespan"})
