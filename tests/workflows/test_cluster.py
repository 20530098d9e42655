"""Each Ray here starts in a fresh process, from the environment of a user who has set nothing."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.workflows.cluster import ray_session
from tests.processes import (
    closed_port,
    descendants,
    is_alive,
    needs_loopback_only,
    psutil,
    read_each,
    wait_for,
)

PRELUDE = """
import json, os, signal, sys, time
from rllib_masked_trading.workflows.cluster import ray_session
def tell(**facts): print(json.dumps(facts), flush=True)
"""


@pytest.fixture
def proxy():
    """Yields a proxy's URL and the requests that reached it."""
    seen = []

    def record():
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            with connection:
                seen.append(connection.recv(200))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=record, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", seen


@pytest.fixture
def bare(tmp_path, proxy):
    """An environment with an empty home, no Ray settings, and a recording proxy."""
    (tmp_path / "home").mkdir()
    kept = {k: v for k, v in os.environ.items() if "RAY_" not in k and "proxy" not in k.lower()}
    return {**kept, "HOME": str(tmp_path / "home"), "http_proxy": proxy[0], "https_proxy": proxy[0]}


@contextmanager
def python(arguments, environment):
    """Runs as a shell would run it: as the leader of a process group."""
    if isinstance(arguments, str):
        arguments = ["-c", PRELUDE + textwrap.dedent(arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, env=environment, process_group=0, text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def facts(child):
    line = child.stdout.readline()
    assert line, child.stderr.read()
    return json.loads(line)


def listening_addresses(processes):
    connections = (c for own in read_each(processes, psutil.Process.net_connections) for c in own)
    return {c.laddr.ip.removeprefix("::ffff:") for c in connections if c.status == "LISTEN"}


@needs_loopback_only
def test_a_private_ray_is_local_and_silent_even_if_ray_was_imported_first(bare, proxy, ray_folder):
    # What `ray start` leaves behind, and a plain `ray.init()` would try to join.
    bare["RAY_TMPDIR"] = str(ray_folder)
    (ray_folder / "ray").mkdir()
    (ray_folder / "ray/ray_current_cluster").write_text(f"127.0.0.1:{closed_port()}")
    script = """
        import ray
        # This network has only loopback, so stand in for the machine's outside address.
        ray._private.services.node_ip_address_from_perspective = lambda *_: "127.0.0.2"
        # The dashboard is the part of Ray that would ask the metadata addresses.
        with ray_session(cpus=40.5, include_dashboard=True):
            home, token = ray.get(ray.remote(lambda: (
                print("noise") or os.environ["HOME"], os.environ["RAY_AUTH_TOKEN"]
            )).remote())
            with ray_session():
                tell(home=home, token=token, cpus=ray.cluster_resources()["CPU"])
            input()
            assert ray.is_initialized()
        assert not ray.is_initialized() and ray._private.ray_constants.ENABLE_RAY_CLUSTER
        assert "RAY_AUTH_TOKEN" not in os.environ
        tell(home=os.environ["HOME"])
    """
    with python(script, bare) as child:
        inside = facts(child)
        processes = descendants(child.pid)
        assert listening_addresses(processes) == {"127.0.0.1"}
        started = read_each(processes, lambda p: (" ".join(p.cmdline()), p.environ()))
        (head,) = (variables for command, variables in started if "/dashboard.py" in command)
        assert head["http_proxy"] == proxy[0]
        assert Path(head["HOME"], "ray_bootstrap_config.yaml").exists()
        out, errors = child.communicate("\n")
    assert (child.returncode, errors) == (0, "")
    assert inside["home"] == json.loads(out)["home"] == bare["HOME"]
    assert len(inside["token"]) == 64
    assert inside["cpus"] >= 41
    assert proxy[1] == []
    assert os.listdir(bare["HOME"]) == []
    assert not Path(head["HOME"]).exists()
    assert not any(map(is_alive, processes))


@needs_loopback_only
@pytest.mark.ray
def test_the_train_command_stays_local_and_leaves_nothing_after_ctrl_c(bare, proxy, tmp_path):
    run = tmp_path / "run"
    command = ["-m", "rllib_masked_trading", "train", "sp500", "--out", run]
    settings = ["run.steps=1000000000", "run.checkpoint_every=1000000000", "run.learners=1"]
    with python([*command, *(f"--set={setting}" for setting in settings)], bare) as child:

        def is_training():
            assert child.poll() is None, child.stderr.read()
            return (run / "result.json").exists() and (run / "result.json").stat().st_size

        wait_for(is_training, 300)
        processes = descendants(child.pid)
        assert listening_addresses([psutil.Process(child.pid), *processes]) == {"127.0.0.1"}
        os.killpg(child.pid, signal.SIGINT)  # as a terminal does
        _, errors = child.communicate()
    assert child.returncode == 130 and "Traceback" not in errors
    # The checkpoint comes from the learner's process, so that outlived the signal.
    assert len(list(run.glob("checkpoints/*/checkpoint.json"))) == 1
    assert proxy[1] == []
    assert os.listdir(bare["HOME"]) == []
    wait_for(lambda: not any(map(is_alive, processes)), 20)


@needs_loopback_only
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
@pytest.mark.ray
def test_ray_is_gone_when_its_driver_is_ended(bare, number, status):
    script = """
        with ray_session():
            import ray
            @ray.remote
            class Actor:
                def work(self, seconds): time.sleep(seconds)
            actor = Actor.remote()
            ray.get(actor.work.remote(0))
            busy = actor.work.remote(100)
            tell()
            time.sleep(100)
    """
    with python(script, bare) as child:
        facts(child)
        processes = descendants(child.pid)
        child.send_signal(number)
        assert child.wait() == status
    assert len(processes) > 3
    wait_for(lambda: not any(map(is_alive, processes)), 20)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{port}", "no Ray cluster answers at RAY_ADDRESS"),
        ("http://127.0.0.1:{port}", "masked-trading submit"),
        ("ray://me:secret@127.0.0.1:{port}", "RAY_ADDRESS is ray://127.0.0.1"),
    ],
)
def test_a_wrong_ray_address_is_refused_at_once(monkeypatch, address, message):
    monkeypatch.setenv("RAY_ADDRESS", address.format(port=closed_port()))
    with pytest.raises(UserError, match=message):
        ray_session().__enter__()


@pytest.mark.parametrize("kind", [Exception, RuntimeError, TimeoutError])
def test_a_ray_that_does_not_start_gets_one_line(kind, monkeypatch):
    def time_out(**_):
        raise kind("The current node timed out during startup. This could happen\nbecause")

    monkeypatch.setattr("ray.init", time_out)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    home, one_line = os.environ["HOME"], r"^Ray did not start: [^\n]*timed out[^\n]*again$"
    with pytest.raises(OSError, match=one_line):  # which the command prints as it is
        ray_session().__enter__()
    assert os.environ["HOME"] == home
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    with pytest.raises(UserError, match=r"^cannot join [^\n]*timed out[^\n]*$"):
        ray_session().__enter__()
