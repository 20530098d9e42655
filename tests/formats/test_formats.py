"""What each format version stored must keep loading. Never rewrite the folders beside this file.

Each is a run of its experiment.yaml. `decisions.txt` holds its policy's action on each test bar.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from rllib_masked_trading import UserError, backtest, train
from rllib_masked_trading.policy.saved import manifest
from rllib_masked_trading.workflows.storage import checkpoints

HERE = Path(__file__).parent
VERSIONS = sorted(path.name for path in HERE.glob("v[0-9]*"))


@pytest.fixture
def run(tmp_path, request):
    return shutil.copytree(HERE / getattr(request, "param", VERSIONS[-1]), tmp_path / "run")


def test_the_present_versions_have_a_fixture(run):
    header = checkpoints.read_header(checkpoints.list_checkpoints(run)[-1])
    assert header["format_version"] == checkpoints.FORMAT_VERSION
    stored = json.loads((run / "policy/policy.json").read_text())
    assert stored["format_version"] == manifest.FORMAT_VERSION


@pytest.mark.parametrize("run", VERSIONS, indirect=True)
def test_a_stored_policy_decides_as_it_did(run):
    backtest(run, out=run / "again")
    actions = pd.read_parquet(run / "again/steps.parquet")["action"]
    assert "".join(map(str, actions)) == (run / "decisions.txt").read_text().strip()
    assert actions.nunique() > 2


@pytest.mark.parametrize("run", VERSIONS, indirect=True)
def test_a_stored_checkpoint_resumes(run, ray_cluster):
    before = checkpoints.read_checkpoint(checkpoints.list_checkpoints(run)[-1])
    more = {"run.steps": before["steps"] + 64}
    train(run / "experiment.yaml", run, overrides=more, resume=True)
    after = checkpoints.read_checkpoint(checkpoints.list_checkpoints(run)[-1])
    assert after["learners"]["0"]["replay"]["added"] == before["steps"] + 64  # none was lost
    assert after["learners"]["0"]["adam"]["steps"] > before["learners"]["0"]["adam"]["steps"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("checkpoint.json", lambda b: b.replace(b'_version": ', b'_version": 9'), "upgrade"),
        ("checkpoint.json", lambda b: b[:100], "is damaged"),
        ("checkpoint.json", lambda b: b.replace(b'"added": ', b'"added": 1'), "is damaged"),
        ("state.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "is damaged"),
    ],
    ids=["newer", "cut", "edited", "flipped bit"],
)
def test_a_newer_or_damaged_checkpoint_is_refused(run, name, change, message):
    file = checkpoints.list_checkpoints(run)[-1] / name
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(UserError, match=message):
        train(run / "experiment.yaml", run, resume=True)
