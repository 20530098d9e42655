"""No command loses an earlier result, a user's file or a run's own work."""

import json
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from rllib_masked_trading import Policy, UserError, backtest, compare
from rllib_masked_trading.cli import app
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.workflows.storage import folders
from rllib_masked_trading.workflows.storage.folders import default_out
from rllib_masked_trading.workflows.train.command import train
from tests.limits import largest_file
from tests.policies import random_policy
from tests.s3 import s3_server
from tests.serving import fixed_policy
from tests.workflows.helpers import walk


@pytest.fixture
def run(tmp_path):
    walk(300).to_csv(tmp_path / "bars.csv", index=False)
    policy, _ = random_policy({"data": {"source": str(tmp_path / "bars.csv")}})
    policy.save(tmp_path / "run/policy")
    (tmp_path / "run/experiment.yaml").write_text("data: {source: ../bars.csv}")
    (tmp_path / "run/result.json").touch()
    return tmp_path / "run"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_an_earlier_result_is_replaced_only_if_asked_and_a_refusal_is_no_look(run, tmp_path):
    out = tmp_path / "out"
    first = backtest(run, split="train", out=out)
    (out / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="--overwrite"):
        backtest(run, out=out)
    with pytest.raises(UserError, match="--overwrite"):
        compare(first, run, out=out)
    assert contents(tmp_path) == before

    done = CliRunner().invoke(app, ["backtest", str(run), "--out", str(out), "--overwrite"])
    assert done.exit_code == 0
    assert json.loads((out / "summary.json").read_text())["split"] == "test"
    compare(first, first, out=out, overwrite=True)
    assert {path.name for path in out.iterdir()} == {"notes.txt", "report.html", "summary.json"}


@pytest.mark.parametrize("name", ["report.html", "summary.json", "book.parquet"])
def test_a_file_of_the_users_is_never_replaced(run, tmp_path, name):
    if name == "book.parquet":  # which only a book's backtest writes
        backtest(run, out=tmp_path)
    (tmp_path / name).write_text('{"kind": "policy"}')
    with pytest.raises(UserError, match=f"{name} that is not from a finished backtest"):
        backtest(run, out=tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == '{"kind": "policy"}'


@pytest.mark.parametrize("part", ["run", "run/test", "run/policy", "run/trials/0/policy", "link"])
def test_nothing_else_becomes_a_runs_own_test_or_policy(run, tmp_path, part):
    (tmp_path / "link").symlink_to(run / "policy")
    before = contents(run)
    with pytest.raises(UserError, match="belongs to the run run"):
        backtest(run, out=tmp_path / part, overwrite=True)
    with pytest.raises(UserError, match="belongs to the run run"):
        fixed_policy([0] * 5).save(tmp_path / part, overwrite=True)
    assert contents(run) == before


def test_a_new_folder_in_a_run_or_beside_an_experiment_is_free(run, tmp_path):
    (tmp_path / "experiment.yaml").touch()
    for place in (run / "dearer", tmp_path / "test", tmp_path / "policy"):
        assert backtest(run, split="train", out=place).report.is_file()
        Policy.load(run).save(place)


@pytest.mark.parametrize("state", ["missing", "empty", "used"])
def test_a_full_disk_leaves_the_folder_as_it_was(run, tmp_path, state):
    out, large = tmp_path / "out", Policy.load(run)
    if state != "missing":
        out.mkdir()
    if state == "used":
        backtest(run, split="train", out=out)
        fixed_policy([0] * 5).save(out)
    before, weights = contents(tmp_path), (run / "policy" / store.WEIGHTS).stat().st_size
    manifest = large.manifest.model_copy(update={"ancestors": ("x" * 2 * weights,)})
    with (
        pytest.raises(OSError, match="Free some disk space"),
        largest_file(200_000),
    ):  # the tables fit
        backtest(run, split="validation", out=out, overwrite=True)
    with pytest.raises(OSError, match="Free some disk space"), largest_file(weights):
        Policy(manifest, large.tensors).save(out, overwrite=True)
    assert contents(tmp_path) == before


def test_ctrl_c_while_the_files_change_places_puts_them_back(run, tmp_path, monkeypatch):
    backtest(run, split="train", out=(out := tmp_path / "out"))
    before, move = contents(out), Path.replace

    def interrupted(source, target):
        if target == out / "summary.json" and source.parent.suffix == ".partial":
            raise KeyboardInterrupt
        return move(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        backtest(run, split="validation", out=out, overwrite=True)
    assert contents(out) == before


def test_a_policy_is_replaced_only_if_asked(tmp_path):
    first, second = fixed_policy([0] * 5), fixed_policy([0, 0, 0, 1, 0])
    first.save(tmp_path)
    first.save(tmp_path)  # nothing is lost
    with pytest.raises(UserError, match="overwrite=True"):
        second.save(tmp_path)
    assert Policy.load(tmp_path).fingerprint == first.fingerprint
    second.save(tmp_path, overwrite=True)
    assert Policy.load(tmp_path).fingerprint == second.fingerprint

    (tmp_path / "policy.json").write_text('{"Statement": []}')
    with pytest.raises(UserError, match="not part of a policy"):
        first.save(tmp_path, overwrite=True)
    with pytest.raises(UserError, match="a path on this machine"):
        first.save("s3://bucket/policy")


@pytest.mark.parametrize("command", ["init", "export"])
def test_a_file_is_replaced_only_if_asked_and_only_by_its_like(run, tmp_path, command):
    source, name = (tmp_path / "bars.csv", "e.yaml") if command == "init" else (run, "p.onnx")

    def error(out, *more):
        done = CliRunner().invoke(app, [command, str(source), "--out", str(out), *more])
        return str(done.exception or "")

    assert not error(tmp_path / name)
    assert "--overwrite" in error(tmp_path / name)
    assert not error(tmp_path / name, "--overwrite")
    for other in (tmp_path / "bars.csv", run / "experiment.yaml"):
        assert "that can be replaced" in error(other, "--overwrite")
    assert len(pd.read_csv(tmp_path / "bars.csv")) == 300


@pytest.mark.slowest
def test_the_same_holds_on_s3(run, monkeypatch):
    monkeypatch.setattr(folders, "RETRY_SECONDS", ())
    with s3_server(monkeypatch) as s3:
        uri = s3.uri("bucket/out")
        first = backtest(run, split="train", out=uri)
        with pytest.raises(UserError, match="--overwrite"):
            backtest(run, out=uri)
        assert not (run / "looks").exists()
        s3.before_request = lambda method, path: method in ("PUT", "POST") and "trades" in path
        with pytest.raises(UserError, match="could not be sent"):
            backtest(run, split="validation", out=uri, overwrite=True)
        s3.before_request = lambda method, path: False
        steps = pd.read_parquet(folders.local_copy(uri) / "steps.parquet")
        assert steps["timestamp"].equals(first.steps["timestamp"])
        backtest(run, split="validation", out=uri, overwrite=True)
        stored = json.loads((folders.local_copy(uri) / "summary.json").read_text())
        assert stored["split"] == "validation" and len(s3.files("bucket/out")) == 5

        for name in ("experiment.yaml", "result.json"):
            s3.filesystem.open_output_stream(f"bucket/run/{name}").close()
        with pytest.raises(UserError, match="belongs to the run"):
            backtest(run, out=s3.uri("bucket/run/test"), overwrite=True)


def test_the_default_folder_follows_the_latest_even_if_one_was_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("e", "e-3", "e-final"):
        (tmp_path / "runs" / name / "policy").mkdir(parents=True)
    assert default_out("e.yaml") == Path("runs/e-4")
    assert default_out("e.yaml", resume=True) == Path("runs/e-3")


@pytest.mark.parametrize("history", [None, '{"steps": 1000000}\n'], ids=["project", "finished"])
def test_a_resume_with_no_checkpoint_starts_again_only_in_a_run_that_was_killed(run, history):
    (run / "result.json").unlink()
    if history:
        (run / "result.json").write_text(history)
    before = contents(run)
    with pytest.raises(UserError, match="no checkpoint to resume from"):
        train("sp500", run, resume=True)
    assert contents(run) == before
