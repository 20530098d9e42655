"""Jobs on cluster/local_cluster.py. The tests share one cluster, and the last one breaks it."""

import json
import math
import re
import secrets
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.workflows.backtest import backtest
from rllib_masked_trading.workflows.storage.folders import local_copy
from rllib_masked_trading.workflows.submit.command import fetch, submit
from rllib_masked_trading.workflows.submit.jobs import JobsClient
from tests.processes import closed_port, descendants, is_alive, psutil, wait_for
from tests.s3 import s3_server

ROOT = Path(__file__).parents[2]
EXPERIMENT = """
data: {source: "my bars; $(touch hacked) 'x'.csv"}
algorithm: {hidden: [8], rollout_length: 8, minibatch_size: 64, epochs: 1}
run: {steps: 512, envs: 8, validations: 2}
walk_forward: {folds: 2, seeds: 1}
"""


@dataclass
class Cluster:
    address: str
    pid: int
    worker: int  # the raylet of the second node


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as monkeypatch, s3_server(monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(s3, tmp_path_factory):
    """The head has room for one runner, so a second must go to the worker."""
    options = ["--port", str(closed_port()), "--head-cpus=1", "--worker-cpus=2"]
    command = [sys.executable, ROOT / "cluster/local_cluster.py", *options]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        folder = tmp_path_factory.mktemp("cluster")
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as script:
            try:
                lines = [script.stdout.readline().split() for _ in range(4)]
                assert lines[3][:1] == ["Ready."]
                yield Cluster(lines[0][-1], script.pid, int(lines[2][-1]))
                processes = descendants(script.pid)
            finally:
                script.terminate()
    wait_for(lambda: not any(map(is_alive, processes)), 20)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bars = load_bars("sample:sp500").tail(1000)
    bars.to_csv(tmp_path / "my bars; $(touch hacked) 'x'.csv", index=False)
    (tmp_path / ".gitignore").write_text("*.csv\n")
    (tmp_path / "my experiment.yaml").write_text(EXPERIMENT)
    return tmp_path


def results(run):
    """The whole lines of result.json."""
    return [json.loads(line) for line in (run / "result.json").read_text().split("\n")[:-1]]


def job_name(output):
    return re.search(r"Submitted (\S+)\.", output)[1]


def test_a_wrong_token_or_job_is_named(cluster, monkeypatch, project):
    with pytest.raises(UserError, match="has no job 'train-1'"):
        fetch(cluster.address, "train-1")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with pytest.raises(UserError, match="refused the token"):
        submit(cluster.address, ["train", "sp500"])
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("HOME", str(project))
    with pytest.raises(UserError, match=r"needs a token.*RAY_AUTH_TOKEN"):
        submit(cluster.address, ["train", "sp500"])


def test_a_request_that_the_cluster_cannot_meet_ends_the_job(cluster, project, capsys):
    gpus = ["--set", "run.runners=1", "--set", "run.gpus_per_runner=0.5"]
    assert submit(cluster.address, ["train", "my experiment.yaml", *gpus]) == 2
    output = capsys.readouterr().out
    assert "needs 1 × (1 CPU) + 1 × (1 CPU, 0.5 GPU), but the nodes" in output
    assert "Traceback" not in output
    assert list(project.glob("runs/*")) == []


def test_a_job_reads_and_writes_s3_and_the_run_resumes_from_a_local_copy(
    cluster, s3, project, capsys
):
    load_bars("sample:sp500").tail(1000).to_parquet("bucket/bars.parquet", filesystem=s3.filesystem)
    source = f"data.source={s3.uri('key:hush@bucket/bars.parquet')}"
    out = s3.uri("key:hush@bucket/run")
    train = ["train", "my experiment.yaml"]
    assert submit(cluster.address, [*train, "--set", source, "--out", out]) == 0
    assert Policy.load(local_copy(out)).manifest.network.algorithm == "ppo"
    output = capsys.readouterr()
    job = job_name(output.out)
    assert "hush" not in f"{output} {JobsClient(cluster.address).details(job)}"
    with pytest.raises(UserError, match="writes to s3://bucket/run;"):
        fetch(cluster.address, job)

    # The same bars from a local file, and a run folder that only this side has.
    for name in s3.files("bucket/run"):
        (project / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        with s3.filesystem.open_input_file(f"bucket/run/{name}") as file:
            (project / "run" / name).write_bytes(file.read())
    before = results(project / "run")
    assert submit(cluster.address, [*train, "--set=run.steps=1024", "--out=run", "--resume"]) == 0
    after = results(project / "run")
    assert after[: len(before)] == before
    assert (before[-1]["steps"], after[-1]["steps"]) == (512, 1024)


def test_a_sweep_and_a_walk_forward_are_fetched_later(cluster, project, capsys):
    sweep = {"experiment": "my experiment.yaml", "trials": 2, "search": "random"}
    sweep["space"] = {"algorithm.lr": {"loguniform": [0.001, 0.01]}}
    (project / "sweep.yaml").write_text(json.dumps(sweep))
    client, commands = JobsClient(cluster.address), []
    for arguments in (
        ["tune", "sweep.yaml", "--set", "concurrency=1", "--out", "a b; c"],
        ["walk-forward", "my experiment.yaml", "--out", "folds"],
    ):
        assert submit(cluster.address, arguments, wait=False) == 0
        commands.append(shlex.split(capsys.readouterr().out.partition("results: ")[2]))

    hidden = project.rename(project.with_name("hidden"))  # as if on another machine's disk
    for *_, job, _, _ in commands:
        wait_for(lambda job=job: client.details(job)["end_time"], 300)
        assert client.details(job)["status"] == "SUCCEEDED", client.log(job)
    hidden.rename(project)

    for *_, address, job, _, out in commands:
        assert (fetch(address, job, out) / "report.html").exists()
    assert len(list(project.glob("folds/policies/*/policy.json"))) == 2
    summary = json.loads((project / "a b; c/summary.json").read_text())
    assert (summary["sweep"]["trials"], summary["sweep"]["failed"]) == (2, 0)
    # This finds the bars only if the policy names the user's file again.
    assert backtest(project / "a b; c").summary["total_return"] == summary["total_return"]
    with pytest.raises(UserError, match="is not empty"):
        fetch(address, job, "a b; c")


# Notes which processes sample, and holds them back so that the faults come in mid-run.
RULE = """
import os, time, numpy, notes
def long_only(account, bar, positions):
    if len(bar["close"]) == 8 and os.path.exists(notes.SLOW):
        open(f"{notes.SLOW}/{os.getpid()}", "w").close()
        time.sleep(0.25)
    return numpy.tile(positions >= 0, (len(bar["close"]), 1))
"""
STEPS, ROLLOUT = 6400, 64


def test_training_outlives_a_runner_and_then_the_worker_node(cluster, project):
    slow = project / "slow"
    slow.mkdir()
    (project / "notes.py").write_text(f"SLOW = {str(slow)!r}")
    (project / "my_rules.py").write_text(RULE)
    settings = ["run.runners=2", f"run.steps={STEPS}", "run.checkpoint_every=256"]
    settings += [
        "rules.mask_function=my_rules:long_only",
        f"algorithm.minibatch_size={2 * ROLLOUT}",
    ]
    settings += ["algorithm.lr=0.01"]  # so that a sample from one update ago stands out
    command = [sys.executable, "-m", "rllib_masked_trading", "submit", "--address", cluster.address]
    command += ["--", "train", "my experiment.yaml", "--out", "run $HOME"]
    command += [f"--set={setting}" for setting in settings]

    def sampled_in(count):
        assert client.poll() is None, client.stdout.read()
        pids = {int(path.name) for path in slow.iterdir()}
        return len(pids) >= count and pids

    def fetched_so_far():
        with suppress(UserError, FileNotFoundError):
            return results(fetch(cluster.address, job, "so-far"))

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        try:
            job = job_name(client.stdout.readline())
            first = wait_for(lambda: sampled_in(2))
            early = wait_for(fetched_so_far)
            victim, *_ = (p for p in descendants(cluster.worker) if p.pid in first)
            victim.kill()

            sampling = wait_for(lambda: sampled_in(3))  # its replacement is at work
            node = [psutil.Process(cluster.worker), *descendants(cluster.worker)]
            assert sampling & {process.pid for process in node}
            for process in node:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            slow.rename(project / "fast")
            log = client.stdout.read()
            assert client.wait() == 0, log
        finally:
            client.kill()

    assert "steps/s" in log and "Report: run $HOME/test/report.html" in log
    run = project / "run $HOME"
    lines = results(run)
    assert lines[: len(early)] == early
    steps = [line["steps"] for line in lines]
    assert steps == sorted(set(steps)) and steps[-1] >= STEPS
    # The worker node sampled, and training went on when it was gone.
    assert 0 < lines[-3]["remote_node_steps"] == lines[-1]["remote_node_steps"]
    for line in lines:
        assert line["steps"] % ROLLOUT == 0
        assert math.isfinite(line["policy_loss"] + line["value_loss"])
        # With one gradient step a sample, the learner recomputes each row's probabilities with the
        # weights that drew it. A stale row, or one with another's observation or mask, differs.
        assert abs(line["kl"]) < 1e-6
        assert 0 < line["entropy"] < math.log(3) + 1e-5  # three levels are legal
    assert not list(project.rglob("hacked"))

    summary = json.loads((run / "test/summary.json").read_text())
    assert summary["illegal_actions"] == 0
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(project)
        assert backtest(run, allow_imports=True).summary["total_return"] == summary["total_return"]
