"""Declared features through the commands: inspect, a sweep, a resume and a job's bundle."""

import io
import json
import sys
import zipfile

import pytest
import yaml
from typer.testing import CliRunner

from rllib_masked_trading import Experiment, UserError, load_features
from rllib_masked_trading.cli import app
from rllib_masked_trading.workflows.storage.resuming import resumed_experiment
from rllib_masked_trading.workflows.submit.bundle import job_archive, parse_command
from rllib_masked_trading.workflows.sweep.settings import Sweep
from rllib_masked_trading.workflows.tasks.market import MarketTask
from tests.data.features.markets import days, walk

EXPERIMENT = """
data:
  source: bars.csv
  context: {index: index.csv}
  features:
    - momentum
    - {name: returns, of: index}
    - {function: "own_features:body", lookback: 0}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    walk(days(300)).to_csv(folder / "bars.csv", index=False)
    walk(days(300), seed=1).to_csv(folder / "index.csv", index=False)
    (folder / "own_features.py").write_text(
        "def body(bars, power=1):\n    return (bars.close / bars.open) ** power\n"
    )
    (folder / "experiment.yaml").write_text(EXPERIMENT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    sys.modules.pop("own_features", None)


def test_inspect_shows_an_experiments_features(project):
    command = ["inspect", "project/experiment.yaml", "--set", "data.features.momentum.bars=30"]
    found = json.loads(CliRunner().invoke(app, [*command, "--json"]).output)
    table = load_features(project / "experiment.yaml", {"data.features.0.bars": 30})
    assert list(found["features"]) == ["momentum_30", "index_returns", "body"] == list(table)[2:]
    assert (found["lookback"], found["features"]["momentum_30"]["bars"]) == (38, 270)
    assert found["features"]["body"]["mean"] == pytest.approx(table["body"].mean())
    assert "index_returns" in CliRunner().invoke(app, command).output


def test_a_sweep_searches_their_parameters(project):
    space = {
        "data.features.momentum.bars": {"randint": [2, 40]},
        "data.features.body.options.power": {"choice": [1, 3]},
    }
    sweep = {"experiment": "experiment.yaml", "set": {"data.context.index": "bars.csv"}}
    (project / "sweep.yaml").write_text(yaml.safe_dump(sweep | {"space": space}))
    sweep = Sweep.load(project / "sweep.yaml")
    task = MarketTask.load(sweep.experiment)
    shared, point = task.dataset, dict(zip(space, (7, 1), strict=True))
    trial = task.for_trial(sweep.experiment_at(point)).dataset
    assert trial.spec.labels == ["momentum_7", "index_returns", "body_3"]
    assert trial.bars.context["index"].bars.close.tolist() == shared.bars.close.tolist()
    for key, message in (("momentum.span", "no parameter 'span'"), ("rsi.bars", "is called rsi")):
        with pytest.raises(UserError, match=message):
            Sweep.load(project / "sweep.yaml", {f"space.data.features.{key}": {"choice": [5]}})


def test_a_checkpoint_cannot_choose_a_features_code(project):
    experiment = Experiment.load(project / "experiment.yaml")
    header = {"experiment": experiment.model_dump(mode="json")}
    assert resumed_experiment(header, experiment).data == experiment.data
    with pytest.raises(UserError, match=r"cannot resume: data.features was .*own_features:body"):
        resumed_experiment(header, Experiment.load({"data": {"source": experiment.data.source}}))


def test_a_job_carries_the_context_and_the_function(project, tmp_path):
    expected = load_features(project / "experiment.yaml")
    archive = job_archive(parse_command(["train", "project/experiment.yaml"]), tmp_path / "out")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path / "job")
    project.rename(tmp_path / "gone")
    del sys.modules["own_features"]
    assert load_features(tmp_path / "job" / "experiment.yaml").equals(expected)
