"""A book, all the way through the workflows."""

import json

import pandas as pd
import pytest
import yaml

from rllib_masked_trading import (
    Callback,
    Experiment,
    MaskedDQNConfig,
    MaskedPPOConfig,
    UserError,
    backtest,
    load_bars,
    train,
    tune,
    walk_forward,
)
from rllib_masked_trading.data.inspection.template import starter_experiment
from tests.workflows.helpers import assert_same_run, unpack

SMALL = {
    "data": {"source": "synthetic:panel?symbols=6&bars=700&edge=1", "features": [], "window": 1},
    "account": {"positions": [-0.5, 0, 0.5]},
    "book": {"max_names": 2},
    "algorithm": {"rollout_length": 16, "minibatch_size": 128, "lr": 0.01},
    "run": {"steps": 1024, "envs": 20, "checkpoint_every": 512, "validations": 2},
}


@pytest.fixture(scope="module")
def finished(ray_cluster, tmp_path_factory):
    return train(SMALL, tmp_path_factory.mktemp("book") / "run")


def test_a_run_finds_the_edge_within_its_limits_and_counts_the_books_steps(finished):
    assert finished.steps == 1024  # 16 samples of 16 bars, from four books of six names
    assert finished.summary["edge"]
    assert finished.summary["illegal_actions"] == 0
    book = pd.read_parquet(finished.path / "test/book.parquet")
    assert list(book) == ["timestamp", "equity", "cash", "gross", "net", "names"]
    assert book["names"].max() == 2
    steps = pd.read_parquet(finished.path / "test/steps.parquet")
    assert steps.groupby("timestamp")["equity"].max().tolist() == book["equity"].tolist()


def test_a_backtest_repeats_it_and_may_change_its_limits(finished, tmp_path):
    assert backtest(finished.path).summary["total_return"] == finished.summary["total_return"]
    backtest(finished.path, overrides={"book.max_names": 1}, out=tmp_path)
    assert pd.read_parquet(tmp_path / "book.parquet")["names"].max() == 1


def test_it_resumes_as_if_never_stopped_and_only_as_the_same_book(finished, tmp_path):
    class Stop(Callback):
        def on_validation(self, validation):
            return True

    assert train(SMALL, tmp_path, callbacks=[Stop()]).steps == 512
    for change in ({"book.max_names": 3}, {"book": None}):
        with pytest.raises(UserError, match="cannot resume: book"):
            train(SMALL, tmp_path, overrides=change, resume=True)
    train(tmp_path / "experiment.yaml", tmp_path, resume=True)
    assert_same_run(finished.path, tmp_path)


@pytest.mark.parametrize("where", [{"runners": 1, "learners": 2}, {"workers": 2}], ids=str)
def test_it_trains_in_remote_processes(where, ray_cluster, tmp_path):
    run = train(SMALL, tmp_path, overrides={f"run.{key}": n for key, n in where.items()})
    assert run.steps == 1024
    assert run.summary["edge"]


def test_a_sweep_searches_its_limits_and_a_walk_forward_hands_it_on(ray_cluster, tmp_path):
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(SMALL))
    sweep = {"experiment": "base.yaml", "trials": 2, "scheduler": "none"}
    sweep["space"] = {"book.max_gross": {"uniform": [0.6, 2]}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    with pytest.raises(UserError, match="not only in its space"):
        tune(tmp_path / "sweep.yaml", {"book": None}, out=tmp_path / "none")
    swept = tune(tmp_path / "sweep.yaml", out=tmp_path / "sweep")
    assert set(swept.trials["status"]) == {"completed"}
    assert backtest(tmp_path / "sweep").summary["total_return"] == swept.summary["total_return"]

    folds = {"walk_forward": {"folds": 2, "seeds": 1}}
    assert walk_forward(tmp_path / "base.yaml", folds, tmp_path / "walk").summary["edge"]
    held = pd.read_parquet(tmp_path / "walk/book.parquet")["names"]
    assert held[1:].min() >= 1  # the second policy takes over the first one's positions


def test_a_job_takes_the_book_along(tmp_path):
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(SMALL))
    unpack(["train", str(tmp_path / "base.yaml")], tmp_path / "job")
    (sent,) = (tmp_path / "job").rglob("*.yaml")
    assert Experiment.load(sent).book.max_names == 2


def test_an_array_config_takes_a_book_and_names_what_cannot_work(ray_cluster):
    sections = {name: SMALL[name] for name in ("data", "account", "book")}
    with pytest.raises(UserError, match="DQN cannot train a book"):
        MaskedDQNConfig().environment("MaskedTrading-v0", env_config=sections).build_algo()
    config = MaskedPPOConfig().environment("MaskedTrading-v0", env_config=sections)
    with pytest.raises(UserError, match="episode callbacks"):
        config.copy().callbacks(on_episode_end=lambda **_: None).build_algo()
    config.training(episode_length=10, iteration_steps=64).env_runners(num_env_runners=0)
    algorithm = config.evaluation(evaluation_duration=3, evaluation_interval=1).build_algo()
    result = algorithm.train()
    algorithm.stop()
    assert result["evaluation"]["env_runners"]["num_episodes"] == 3
    assert result["env_runners"]["episode_len_mean"] == pytest.approx(10, abs=1)


def test_init_on_several_symbols_offers_a_book_that_works_when_followed(tmp_path):
    load_bars("synthetic:panel?symbols=8&bars=200").to_csv(tmp_path / "bars.csv", index=False)
    text = starter_experiment(str(tmp_path / "bars.csv"), tmp_path)
    assert "set account.positions above to [-0.5, 0, 0.5]" in text
    followed = yaml.safe_load(text.replace("# book:", "book:").replace("#   max_", "  max_"))
    followed["account"]["positions"] = [-0.5, 0, 0.5]
    experiment = Experiment.load(followed)
    experiment.book.check_levels(experiment.account.positions)
    assert experiment.book.max_names == 2
    assert "book" not in starter_experiment("sample:sp500", tmp_path)
