import json
import os
import shutil
import subprocess
import sys

import pytest
import ray

from rllib_masked_trading import Experiment, load_bars
from rllib_masked_trading.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in a folder with `my bars.csv`. Returns its status and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", None)  # `main` replaces it
    load_bars("sample:sp500").head(400).to_csv("my bars.csv", index=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["masked-trading", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_init_writes_an_experiment_whose_commented_lines_work_too(command, tmp_path):
    assert command("init", "my bars.csv")[0] == 0
    path = tmp_path / "experiment.yaml"
    assert Experiment.load(path).data.source == str(tmp_path / "my bars.csv")
    path.write_text(path.read_text().replace("  # stop_loss", "  stop_loss"))
    assert command("init", "my bars.csv")[0] == 2
    assert Experiment.load(path).rules.stop_loss == 0.02


def test_inspect_prints_json(command):
    status, output = command("inspect", "my bars.csv", "--json", "--set", "data.end=1999-01-06")
    assert status == 0
    assert [symbol["bars"] for symbol in json.loads(output)["symbols"].values()] == [2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "sp50"), "name: book, costly, futures, nasdaq, planted, random-walk, sp500"),
        (("train", "my bars.csv"), "masked-trading init"),
        (("train", "sp500", "--set", "run.step=5"), "did you mean 'steps'"),
        (("train", "sp500", "--set", "data.source=missing.csv"), "missing.csv"),
        (("train", "sp500", "--set", "data.columns=rsi"), "rsi"),
        (("train", "sp500", "--set", "rules.mask_function=nowhere:f"), "cannot import nowhere:f"),
        (("train", "sp500", "--set", "rules.trading_hours=[09:30, 16:00]"), "needs intraday bars"),
        (("train", "sp500", "--set", "run.envs=16000000"), "lower run.envs"),
        (("train", "sp500", "--out", "."), "is not empty"),
        (("train", "sp500", "--resume"), "there is no run in runs/sp500"),
        (("backtest", ".", "--out", "x"), "holds no policy.json"),
    ],
)
def test_a_mistake_exits_2_with_one_message_before_ray_starts(
    command, arguments, message, monkeypatch, tmp_path
):
    monkeypatch.setattr("rllib_masked_trading.workflows.train.command.ray_session", None)
    status, output = command(*arguments)
    assert status == 2 and output.startswith("error: ") and message in output
    assert [path.name for path in tmp_path.iterdir()] == ["my bars.csv"]


def test_a_run_prints_each_note_and_each_warning_once(ray_cluster, tmp_path):
    bars = load_bars("sample:sp500").head(400)
    bars.iloc[[*range(400), 399]].to_csv(tmp_path / "bars.csv", index=False)
    (tmp_path / "e.yaml").write_text(
        "data: {source: bars.csv, duplicates: last}\nalgorithm: {tau: 0.5}\nrun: {steps: 1}"
    )
    command = [sys.executable, "-m", "rllib_masked_trading", "train", "e.yaml", "--out", "run"]
    environment = os.environ | {
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "COLUMNS": "999",
    }
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    notes = json.loads((tmp_path / "run/test/summary.json").read_text())["notes"]
    assert notes and [output.count(note) for note in notes] == [1] * len(notes)
    assert output.count("no effect") == output.count("warning: algorithm.tau has no effect") == 1


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], {"ray", "torch", "pandas", "numba"}),
        (["inspect", "sample:sp500"], {"ray", "torch"}),
        (["backtest", "tests/formats/v1", "--out"], {"ray", "torch"}),
    ],
    ids=["help", "inspect", "backtest"],
)
@pytest.mark.slowest
def test_a_light_command_imports_nothing_heavy(arguments, absent, tmp_path):
    run = shutil.copytree("tests/formats/v1", tmp_path / "run")  # a backtest counts its look there
    arguments = [run if word == "tests/formats/v1" else word for word in arguments]
    arguments += [tmp_path / "out"] * (arguments[-1] == "--out")
    python = [sys.executable, "-X", "importtime", "-m", "rllib_masked_trading"]
    log = subprocess.run([*python, *arguments], capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported and not imported & absent
