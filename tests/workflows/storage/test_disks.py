"""Files that cannot be read, and disks that are full."""

import os
import re
import shutil
import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from rllib_masked_trading import Experiment, Policy, UserError, backtest, load_bars, train, tune
from rllib_masked_trading.files import write_file
from rllib_masked_trading.workflows.storage import checkpoints
from rllib_masked_trading.workflows.storage.folders import output_folder
from rllib_masked_trading.workflows.sweep.outcomes import TrialStore
from rllib_masked_trading.workflows.train.history import History
from tests.limits import forbidden, largest_file
from tests.serving import fixed_policy

SWEEP = Path(__file__).parents[2] / "formats/v1/sweeps/asha"
MIB = 1 << 20


def checkpoint(run, steps, size=8):
    state = {"steps": steps, "replay": np.zeros(size, np.uint8)}
    folder = checkpoints.checkpoint_folder(run, steps)
    checkpoints.write_checkpoint(folder, state, Experiment.load("sp500"), "bars")
    return folder


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_all_that_a_run_saves_has_the_modes_of_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        checkpoint(tmp_path, 1)
        fixed_policy([0] * 5).save(tmp_path / "policy")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def resume(folder):
    train("sp500", folder / "run", resume=True)


def load_policy(folder):
    Policy.load(folder / "run")


def read_trials(folder):
    TrialStore(folder / "sweep/trials").read()


READERS = {
    "run/checkpoints": resume,
    "run/checkpoints/*": resume,
    "run/checkpoints/*/checkpoint.json": resume,
    "run/checkpoints/*/state.safetensors": resume,
    "run/policy": load_policy,
    "run/policy/policy.json": load_policy,
    "run/policy/weights.safetensors": load_policy,
    "sweep/sweep.json": lambda f: tune(f / "sweep/sweep.yaml", out=f / "sweep", resume=True),
    "sweep/trials": read_trials,
    "sweep/trials/*": read_trials,
    "sweep/trials/*/trial.json": read_trials,
    "sweep/trials/*/policy/weights.safetensors": read_trials,
    "sweep/trials/*/*.parquet": read_trials,
    "report/summary.json": lambda folder: backtest(folder / "run", out=folder / "report"),
    "bars/B": lambda folder: load_bars(folder / "bars"),
    "bars/B/bars.csv": lambda folder: load_bars(folder / "bars"),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    checkpoint(folder / "run", 1)
    Experiment.load("sp500").save(folder / "run/experiment.yaml")
    fixed_policy([0] * 5).save(folder / "run/policy")
    shutil.copytree(SWEEP, folder / "sweep")
    write_file(folder / "report/summary.json", b'{"kind": "policy"}')
    for symbol in "AB":
        write_file(folder / f"bars/{symbol}/bars.csv", b"date,close\n2024-01-02,1\n")
    return folder


@pytest.mark.parametrize("pattern", READERS)
def test_what_cannot_be_read_is_not_called_damaged_and_nothing_is_deleted(stored, pattern):
    before, path = sorted(stored.rglob("*")), next(stored.glob(pattern))
    with forbidden(path), pytest.raises(UserError) as error:
        READERS[pattern](stored)
    assert re.match(rf"cannot read {re.escape(str(path))}\S*: Permission denied", str(error.value))
    assert not re.search("damaged|delete|remove|intact|complete", str(error.value))
    assert sorted(stored.rglob("*")) == before


def log_for_ever(run):
    with closing(History(run)) as history:
        for steps in range(100_000):
            history.on_iteration({"steps": steps, "name" * 1000: 0.5})


@pytest.mark.parametrize(
    "write",
    [
        lambda run: checkpoint(run, 2, size=2 * MIB),
        lambda run: write_file(run / "policy/weights.safetensors", bytes(2 * MIB)),
        log_for_ever,
    ],
    ids=["checkpoint", "policy", "metrics"],
)
def test_a_full_disk_gets_one_line_and_leaves_the_last_checkpoint_and_policy(tmp_path, write):
    good, policy = checkpoint(tmp_path, 1), fixed_policy([0] * 5)
    policy.save(tmp_path / "policy")
    with pytest.raises(OSError) as error, largest_file(MIB), output_folder(tmp_path, resume=True):
        write(tmp_path)
    assert re.fullmatch(r"cannot write \S+: File too large\. .*--resume", str(error.value))
    assert checkpoints.list_checkpoints(tmp_path) == [good] and not list(tmp_path.rglob(".*"))
    assert checkpoints.read_checkpoint(good)["steps"] == 1
    assert Policy.load(tmp_path).fingerprint == policy.fingerprint
    History(tmp_path, 1).close()  # half a line does not keep it from going on


def test_tensorboard_gets_each_metric_and_is_told_where_a_resume_begins(tmp_path):
    with closing(History(tmp_path, 10)) as history:
        history.on_iteration({"steps": 20, "loss": 0.5})
    content, events = next(tmp_path.glob("events.out.tfevents.*")).read_bytes(), []
    while content:  # each record: its length, a checksum, the event, a checksum
        (length,) = struct.unpack_from("Q", content)
        events.append(Event.FromString(content[12 : 12 + length]))
        content = content[16 + length :]
    _, start, line = events
    assert (start.step, start.session_log.status, line.step) == (11, start.session_log.START, 20)
    assert {v.tag: v.simple_value for v in line.summary.value} == {"steps": 20, "loss": 0.5}
