"""Jobs on three hosts, each with its own address and disk. Where namespaces cannot be made, they
run on workflows.local_cluster instead. The tests share one cluster, and the last one breaks it."""

import json
import math
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.workflows.backtest import backtest
from rllib_masked_trading.workflows.submit.command import fetch, submit
from rllib_masked_trading.workflows.submit.jobs import JobsClient
from tests.cluster.clusters import listed, three_hosts, two_nodes, why_no_namespaces
from tests.processes import wait_for
from tests.s3 import s3_server

pytestmark = pytest.mark.ray

EXPERIMENT = """
data: {source: "my bars; $(touch hacked) 'x'.csv"}
algorithm: {hidden: [8], rollout_length: 8, minibatch_size: 128, epochs: 1}
run: {steps: 512, envs: 8, validations: 2}
"""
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
LONG = [f"--set=run.steps={STEPS}", "--set=run.validations=50", "--set=run.checkpoint_every=1280"]
LONG += ["--set=rules.mask_function=my_rules:long_only"]
LONG += ["--set=algorithm.lr=0.01"]  # so that a sample from one update ago stands out


@pytest.fixture(scope="module")
def obstacle():
    return why_no_namespaces()


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as monkeypatch, s3_server(monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def folder():
    """Each host has another disk in its place. Pytest's paths are too long for Ray's sockets."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture(scope="module")
def cluster(obstacle, s3, folder):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        with two_nodes(folder) if obstacle else three_hosts(folder, s3.server.port) as started:
            yield started


@pytest.fixture
def project(folder, monkeypatch):
    project = Path(tempfile.mkdtemp(dir=folder))
    monkeypatch.chdir(project)
    bars = load_bars("sample:sp500").tail(1000)
    bars.to_csv(project / "my bars; $(touch hacked) 'x'.csv", index=False)
    (project / ".gitignore").write_text("*.csv\n")
    (project / "my experiment.yaml").write_text(EXPERIMENT)
    (project / "notes.py").write_text(f"SLOW = {f'{project}-slow'!r}")
    (project / "my_rules.py").write_text(RULE)
    return project


def results(run):
    """The whole lines of result.json."""
    return [json.loads(line) for line in (run / "result.json").read_text().split("\n")[:-1]]


class SlowJob:
    def __init__(self, cluster, notes, client):
        self.cluster, self.notes, self.client = cluster, notes, client
        self.log = client.stdout.readline()
        self.name = re.search(r"Submitted (\S+)\.", self.log)[1]

    def wait_for_samplers(self, count):
        def enough():
            assert self.client.poll() is None, self.client.stdout.read()
            return sum(len(listed(disk, self.notes)) for disk in self.cluster.disks()) >= count

        wait_for(enough, 400)

    def finish(self):
        for disk in self.cluster.disks():
            slow = disk / self.notes.relative_to("/")
            slow.rename(slow.with_name(self.name))
        self.log += self.client.stdout.read()
        assert self.client.wait() == 0, self.log


@contextmanager
def slow_job(cluster, project, *arguments):
    notes = Path(f"{project}-slow")
    for disk in cluster.disks():
        (disk / notes.relative_to("/")).mkdir()
    command = [sys.executable, "-m", "rllib_masked_trading", "submit", "--address", cluster.address]
    command += ["--", "train", "my experiment.yaml", *LONG, *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **output) as client:
        try:
            yield SlowJob(cluster, notes, client)
        finally:
            client.kill()


def assert_sound(run):
    lines = results(run)
    steps = [line["steps"] for line in lines]
    assert steps == sorted(set(steps)) and steps[-1] >= STEPS
    for line in lines:
        assert line["steps"] % ROLLOUT == 0
        assert math.isfinite(line["policy_loss"] + line["value_loss"])
        # With one gradient step a sample, the learner recomputes each row's probabilities with the
        # weights that drew it. A stale row, or one with another's observation or mask, differs.
        assert abs(line["kl"]) < 1e-6
        assert 0 < line["entropy"] < math.log(3) + 1e-5  # three levels are legal
    assert json.loads((run / "test/summary.json").read_text())["illegal_actions"] == 0


def test_the_hosts_see_none_of_the_users_files(obstacle, cluster, project):
    if obstacle:
        pytest.skip(obstacle)
    assert len(cluster.disks()) == 3 and listed(Path("/"), project)
    assert not any(listed(disk, project) for disk in cluster.disks())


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


def test_a_sweep_is_fetched_later(cluster, project, capsys):
    sweep = {"experiment": "my experiment.yaml", "trials": 2, "search": "random"}
    sweep["space"] = {"algorithm.lr": {"loguniform": [0.001, 0.01]}}
    (project / "sweep.yaml").write_text(json.dumps(sweep))
    arguments = ["tune", "sweep.yaml", "--set", "concurrency=1", "--out", "a b; c"]
    assert submit(cluster.address, arguments, wait=False) == 0
    *_, address, job, _, out = shlex.split(capsys.readouterr().out.partition("results: ")[2])

    client, hidden = JobsClient(cluster.address), project.rename(f"{project}-hidden")
    wait_for(lambda: client.details(job)["end_time"] or time.sleep(0.5), 300)
    assert client.details(job)["status"] == "SUCCEEDED", client.log(job)
    hidden.rename(project)

    assert (fetch(address, job, out) / "report.html").exists()
    summary = json.loads((project / "a b; c/summary.json").read_text())
    assert (summary["sweep"]["trials"], summary["sweep"]["failed"]) == (2, 0)
    # This finds the bars only if the policy names the user's file again.
    assert backtest(project / "a b; c").summary["total_return"] == summary["total_return"]
    with pytest.raises(UserError, match="is not empty"):
        fetch(address, job, "a b; c")


def test_workers_outlive_a_host_and_runners_go_on_from_their_run_and_outlive_another(
    obstacle, cluster, s3, folder, project, monkeypatch
):
    load_bars("sample:sp500").tail(1000).to_parquet("bucket/bars.parquet", filesystem=s3.filesystem)
    source = f"--set=data.source={s3.uri('key:hush@bucket/bars.parquet')}"
    out = f"--out={s3.uri('key:hush@bucket/run')}"
    s3.keys.clear()
    with slow_job(cluster, project, "--set=run.workers=2", source, out) as job:
        job.wait_for_samplers(2)
        if not obstacle:  # two nodes have only one to lose
            wait_for(
                lambda: "steps/s" in JobsClient(cluster.address).log(job.name) or time.sleep(1), 400
            )
            cluster.lose_host(job.notes)
            job.wait_for_samplers(2)  # the third host has taken its place
        job.finish()
    assert s3.keys == {"key"}  # and not the one in the cluster's environment
    client = JobsClient(cluster.address)
    assert "hush" not in f"{job.log} {client.details(job.name)}"
    disks = [disk / folder.relative_to("/") for disk in cluster.disks()]
    found = subprocess.run(["grep", "-rlsD", "skip", "key:hush", *disks], capture_output=True)
    assert not found.stdout
    upload = client.details(job.name)["entrypoint"].rpartition("gcs://")[2]
    with pytest.raises(FileNotFoundError):
        client._request("GET", f"/api/packages/gcs/{upload}")
    with pytest.raises(UserError, match="writes to s3://bucket/run;"):
        fetch(cluster.address, job.name)

    run = project / "run $HOME"
    for name in s3.files("bucket/run"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        with s3.filesystem.open_input_file(f"bucket/run/{name}") as file:
            (run / name).write_bytes(file.read())
    assert_sound(run)
    before = results(run)
    teams = "".join(str(line["workers"]) for line in before)
    assert re.fullmatch("2+" if obstacle else "2+1+2+", teams), job.log
    assert obstacle or job.log.count("was lost") == 1, job.log
    assert before[0]["runner_nodes"] == before[-1]["runner_nodes"] == 2

    def fetched_so_far():
        with suppress(UserError, FileNotFoundError):
            return results(fetch(cluster.address, job.name, "so-far"))[len(before) :]

    # The same bars from a local file, and a run folder that only this side has.
    more = ["--set=run.workers=0", "--set=run.runners=2", f"--set=run.steps={2 * STEPS}"]
    with slow_job(cluster, project, *more, "--out=run $HOME", "--resume") as job:
        job.wait_for_samplers(2)
        early = wait_for(lambda: fetched_so_far() or time.sleep(1), 400)
        cluster.lose_host(job.notes)
        job.finish()
    assert "steps/s" in job.log and "Report: run $HOME/test/report.html" in job.log
    assert_sound(run)
    lines = results(run)
    assert lines[: len(before) + len(early)] == before + early
    assert lines[-1]["steps"] >= 2 * STEPS
    # The other host sampled, and training went on when it was gone.
    remote = [line["remote_node_steps"] for line in lines]
    assert remote[len(before) - 1] < remote[-3] == remote[-1]
    assert not list(project.rglob("hacked"))

    monkeypatch.syspath_prepend(project)
    summary = json.loads((run / "test/summary.json").read_text())
    assert backtest(run, allow_imports=True).summary["total_return"] == summary["total_return"]
