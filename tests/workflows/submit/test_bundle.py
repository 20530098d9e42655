import json
import os
import sys
from pathlib import Path

import pytest
import yaml

from rllib_masked_trading import Policy
from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.workflows.submit import bundle
from rllib_masked_trading.workflows.submit.command import submit
from tests.processes import closed_port
from tests.workflows.helpers import unpack

RELEASED = Path(__file__).parents[2] / "formats" / "v1"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    bars = load_bars("sample:sp500").drop(columns="symbol").tail(600)
    for symbol in ("AAA", "BBB"):
        (tmp_path / "prices" / symbol).mkdir(parents=True)
        bars.to_csv(tmp_path / "prices" / symbol / "bars.csv", index=False)
    (tmp_path / "experiment.yaml").write_text("data: {source: prices}")
    return tmp_path


@pytest.mark.parametrize("source", ["prices", "prices/*/bars.csv", "prices/AAA/bars.csv"])
def test_the_job_reads_the_same_bars_and_takes_nothing_else(project, source):
    (project / "prices/passwords.docx").touch()
    names = unpack(["train", "--set", f"data.source={source}", "experiment.yaml"], project / "job")
    assert {os.path.splitext(name)[1] for name in names} == {".csv", ".yaml", ".json"}
    sent = yaml.safe_load((project / "job/experiment.yaml").read_text())["data"]["source"]
    assert not os.path.isabs(sent)
    expected = load_bars(source)
    (project / "prices").rename(project / "gone")
    assert load_bars(project / "job" / sent).equals(expected)


def test_a_local_run_to_start_from_goes_along_and_a_uri_is_passed_on(project):
    def arguments(job):
        return json.loads((project / job / "arguments.json").read_text())["arguments"]

    names = unpack(["train", "--from", str(RELEASED), "--set", "data.end=null"], project / "job")
    assert not any("checkpoint" in name for name in names)
    sent = project / "job" / arguments("job")[-1].removeprefix("--from=")
    assert Policy.load(sent).fingerprint == Policy.load(RELEASED).fingerprint
    experiment = yaml.safe_load((project / "job/experiment.yaml").read_text())
    assert (experiment["data"]["window"], experiment["data"]["end"]) == (2, None)

    line = ["train", "experiment.yaml", "--from", "s3://key:secret@bucket/run"]
    unpack(line, project / "other")
    assert arguments("other")[-1] == "--from=s3://bucket/run"
    assert bundle.private_arguments(bundle.parse_command(line)) == [f"--from={line[-1]}"]


def test_modules_beside_the_experiment_go_along_if_they_are_imported(project):
    (project / "sent_rule.py").write_text("import json, sent_limits.high\ndef mask(*_): pass")
    (project / "sent_limits").mkdir()
    (project / "sent_limits/high.py").touch()
    (project / "unrelated.py").touch()
    space = {"rules.mask_function": {"choice": [None, "sent_rule:mask"]}}
    sweep = {"experiment": "experiment.yaml", "space": space}
    (project / "sweep.yaml").write_text(json.dumps(sweep))
    names = unpack(["tune", "sweep.yaml"], project / "job")
    assert [name for name in names if ".py" in name] == ["sent_limits/high.py", "sent_rule.py"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve experiment.yaml", "write train, tune or walk-forward"),
        ("train", "required: EXPERIMENT"),
        ("train experiment.yaml --otu run", "unrecognized arguments: --otu"),
        ("train experiment.yaml --resume", "--resume needs the --out"),
        ("train experiment.yaml --set run.stepz=1", "did you mean 'steps'"),
        ("train experiment.yaml --set data.source=absent.csv", "no such file"),
        ("train experiment.yaml --set data.columns=rsi", "rsi"),
        ("train experiment.yaml --set reward.function=absent:f", "cannot import absent:f"),
        ("train experiment.yaml --out prices", "prices is not empty"),
        ("train experiment.yaml --from prices", "prices holds no policy.json"),
        (f"train experiment.yaml --from {RELEASED}", "data.window was 2 and is now 8"),
        ("train --from s3://bucket/run", "required: EXPERIMENT"),
        ("walk-forward experiment.yaml --from prices", "walk-forward has no --from"),
        ("train experiment.yaml --refit", "train has no --refit"),
        ("tune experiment.yaml", "is an experiment"),
        ("walk-forward experiment.yaml --set walk_forward.gap=5000", "gap"),
    ],
)
def test_a_mistake_is_found_before_the_cluster_is_asked(project, arguments, message):
    with pytest.raises(UserError, match=message):
        submit(f"http://127.0.0.1:{closed_port()}", arguments.split())
    assert list(project.glob("runs/*")) == []


@pytest.mark.parametrize("limit", [1000, 20_000])  # refused unread, and only once compressed
def test_too_much_data_points_to_shared_storage(project, monkeypatch, limit):
    monkeypatch.setattr(bundle, "MAX_BYTES", limit)
    with pytest.raises(UserError, match=r"that a job can carry.*s3://"):
        unpack(["train", "experiment.yaml"], project / "job")
