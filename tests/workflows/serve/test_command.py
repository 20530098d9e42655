"""`serve` as a process of its own, and the mistakes that it finds before Ray starts."""

import os
import re
import socket
import subprocess
import sys
import tempfile

import httpx
import pytest

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.store import write_policy
from rllib_masked_trading.workflows.serve import server
from rllib_masked_trading.workflows.serve.control import request_swap
from rllib_masked_trading.workflows.serve.settings import TOKEN_VARIABLE
from tests.serving import fixed_policy, whole_bars

COMMAND = [sys.executable, "-m", "rllib_masked_trading"]


@pytest.mark.ray
def test_serves_swaps_and_stops_on_sigterm(tmp_path):
    fixed_policy([0, 0, 0, 1, 0]).save(tmp_path / "first")
    # The second policy's mask function is found only through the server's working directory.
    second = fixed_policy([2, 1, 0, 0, 0])
    rules = second.rules.model_copy(update={"mask_function": "desk:small"})
    manifest = second.manifest.model_copy(update={"rules": rules})
    write_policy(tmp_path / "second", manifest, second.tensors)
    (tmp_path / "desk.py").write_text("def small(account, bar, to): return abs(to[None]) < 1")
    options = {
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True},
        **{"cwd": tmp_path, "env": os.environ | {TOKEN_VARIABLE: "", "PYTHONSAFEPATH": "1"}},
    }
    serve = [*COMMAND, "serve", "first", "--port", "0"]
    with subprocess.Popen(serve, **options) as process:

        def target():
            body = {"bars": whole_bars(1, 1)}
            return httpx.post(f"{url}/v1/act", json=body, trust_env=False).json()["target"]

        def swap(*flags):
            return subprocess.run([*COMMAND, "swap", "second", "--port", port, *flags], **options)

        try:
            first = next((line for line in process.stdout if line.startswith("Serving")), "")
            url, port = re.search(r"http://127\.0\.0\.1:(\d+)", first).group(0, 1)
            refusal = swap()
            assert refusal.returncode == 2
            assert re.search("allow_imports.*still serving", refusal.stdout)
            assert target() == 0.5
            assert swap("--allow-imports").stdout.startswith("Now serving")
            assert target() == -0.5
        finally:
            process.terminate()
        assert "Traceback" not in process.communicate(timeout=60)[0]
    assert process.returncode == 0
    with pytest.raises(httpx.ConnectError):
        target()
    with pytest.raises(UserError, match="no `masked-trading serve`"):
        request_swap(tmp_path / "first", port=int(port))


def test_a_control_folder_that_others_can_write_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / f"masked-trading-{os.getuid()}").mkdir()
    (tmp_path / f"masked-trading-{os.getuid()}").chmod(0o777)
    with pytest.raises(UserError, match="yours alone"):
        request_swap("policy")


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "ray_session", lambda *_, **__: pytest.fail("Ray was started"))
    for name in (TOKEN_VARIABLE, "RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    fixed_policy([0] * 5).save(tmp_path / "policy")
    return lambda name="policy", **options: server.serve(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, f"{TOKEN_VARIABLE}.*--allow-anonymous"),
        ({"host": ""}, TOKEN_VARIABLE),
        ({"name": "nothing"}, "holds no policy.json"),
        ({"port": 70_000}, "cannot listen"),
        ({"port": 0, "metrics_port": 9000}, "needs RAY_AUTH_TOKEN"),
        ({"replicas": 0}, "replicas"),
        ({"replicas": 3, "max_replicas": 2}, "max_replicas is below"),
        ({"replica": 2}, "did you mean 'replicas'"),
    ],
)
def test_a_mistake_is_found_before_ray_starts(start, options, message):
    with pytest.raises(UserError, match=message):
        start(**options)


def test_a_taken_port_is_found_before_ray_starts(start, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "anything")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f"127.0.0.1:{port} .*--port"):
            start(port=port)
        with pytest.raises(UserError, match=r"cannot listen.*--metrics-port"):
            start(port=0, metrics_port=port)


def test_a_short_token_is_refused(start, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    with pytest.raises(UserError, match="at least 16"):
        start()


@pytest.mark.parametrize(
    "ending",
    [
        "ActorDiedError()",
        "Traceback (most recent call last):\nray.exceptions.ActorDiedError: The actor died\n"
        "\tpid: 7\nThe actor never ran - it was cancelled before it started running.",
    ],
)
def test_a_replica_that_dies_at_its_start_gets_one_plain_line(ending):
    line = server.why_no_replica(f"The deployment failed to start 2 times in a row.\n{ending}")
    assert re.fullmatch(r"the replica's process died as it started.*short of memory.*again", line)
