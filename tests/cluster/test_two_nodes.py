"""Jobs on cluster/local_cluster.py. The tests share one cluster, and the last one breaks it."""

import json
import math
import os
import re
import secrets
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from rllib_masked_trading.data.load import load_bars
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.workflows.backtest import backtest
from rllib_masked_trading.workflows.jobs import JobsClient
from rllib_masked_trading.workflows.storage import local_copy
from rllib_masked_trading.workflows.submit import fetch, submit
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
    source, out = f"data.source={s3.uri('bucket/bars.parquet')}", s3.uri("bucket/run")
    train = ["train", "my experiment.yaml"]
    assert submit(cluster.address, [*train, "--set", source, "--out", out]) == 0
    assert Policy.load(local_copy(out)).manifest.network.algorithm == "ppo"
    with pytest.raises(UserError, match="writes to s3://bucket/run;"):
        fetch(cluster.address, job_name(capsys.readouterr().out))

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
    sweep = {"experiment": "my experiment.yaml", "trials": 2, "validations": 1, "search": "random"}
    sweep["space"] = {"algorithm.lr": {"loguniform": [0.001, 0.01]}}
    (project / "sweep.yaml").write_text(json.dumps(sweep))
    client, commands = JobsClient(cluster.address), []
    for arguments in (
        ["tune", "sweep.yaml", "--set", "concurrency=1", "--out", "a b; c"],
        ["walk-forward", "my experiment.yaml", "--out", "folds"],
    ):
        assert submit(cluster.address, arguments, wait=False) == 0
        commands.append(shlex.split(capsys.readouterr().out.partition("results: ")[2]))

    for _, _, _, address, job, _, out in commands:
        wait_for(lambda job=job: client.details(job)["end_time"], 300)
        assert client.details(job)["status"] == "SUCCEEDED", client.log(job)
        assert (fetch(address, job, out) / "report.html").exists()
    assert len(list(project.glob("folds/policies/*/policy.json"))) == 2
    summary = json.loads((project / "a b; c/summary.json").read_text())
    assert (summary["sweep"]["trials"], summary["sweep"]["failed"]) == (2, 0)
    # This finds the bars only if the policy names the user's file again.
    assert backtest(project / "a b; c").summary["total_return"] == summary["total_return"]
    with pytest.raises(UserError, match="is not empty"):
        fetch(address, job, "a b; c")


def runners(pid):
    found = []
    for process in descendants(pid):
        with suppress(psutil.Error):
            if is_alive(process) and "ray::ArrayEnvRunner" in " ".join(process.cmdline()):
                found.append(process)
    return found


def test_training_outlives_a_runner_and_then_the_worker_node(cluster, project):
    # The user's rule slows the runners until the faults are done, so that they come in mid-run.
    (project / "slow").touch()
    (project / "limits.py").write_text(f"SLOW = {str(project / 'slow')!r}")
    (project / "my_rules.py").write_text(
        "import os, time, numpy, limits\n"
        "def long_only(account, bar, positions):\n"
        "    time.sleep(0.1 * os.path.exists(limits.SLOW))\n"
        "    return numpy.tile(positions >= 0, (len(bar['close']), 1))\n"
    )
    settings = ["run.runners=2", "run.steps=32000", "rules.mask_function=my_rules:long_only"]
    command = [sys.executable, "-m", "rllib_masked_trading", "submit", "--address", cluster.address]
    command += ["--", "train", "my experiment.yaml", "--out", "run $HOME"]
    command += [f"--set={setting}" for setting in settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        try:
            job = job_name(client.stdout.readline())

            def sampled_on(nodes, after=0):
                """The step of the newest iteration, if it came after that one and on `nodes`."""
                assert client.poll() is None, client.stdout.read()
                with suppress(UserError, FileNotFoundError):
                    lines = results(fetch(cluster.address, job, "so-far"))
                    last = lines[-1] if lines else {"steps": 0}
                    return last["steps"] > after and last["runner_nodes"] == nodes and last["steps"]

            wait_for(lambda: len(runners(cluster.pid)) == 2 and runners(cluster.worker))
            step = wait_for(lambda: sampled_on(1) or sampled_on(2))
            victim, *_ = runners(cluster.worker)
            victim.kill()
            wait_for(lambda: not is_alive(victim) and len(runners(cluster.pid)) == 2)
            step = wait_for(lambda: sampled_on(1, step + 512) or sampled_on(2, step + 512))

            assert runners(cluster.worker)
            for process in (psutil.Process(cluster.worker), *descendants(cluster.worker)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            os.remove(project / "slow")
            log = client.stdout.read()
            assert client.wait() == 0, log
        finally:
            client.kill()

    run = project / "run $HOME"
    assert "steps/s" in log
    lines = results(run)
    steps = [line["steps"] for line in lines]
    assert step < steps[-1] and steps[-1] >= 32000 and steps == sorted(set(steps))
    assert 0 < lines[-1]["remote_node_steps"] < steps[-1] / 2  # it sampled, and then it was gone
    assert all(math.isfinite(line[key]) for line in lines for key in ("policy_loss", "value_loss"))
    summary = json.loads((run / "test/summary.json").read_text())
    assert summary["illegal_actions"] == 0
    assert not list(project.rglob("hacked"))

    command = [sys.executable, "-m", "rllib_masked_trading", "backtest", run, "--allow-imports"]
    subprocess.run([*command, "--out=again"], check=True, capture_output=True)
    again = json.loads((project / "again/summary.json").read_text())
    assert again["total_return"] == summary["total_return"]
