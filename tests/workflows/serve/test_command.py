"""The mistakes that `serve` finds before Ray starts. tests/test_install.py runs the command."""

import os
import re
import socket
import tempfile

import pytest

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.workflows.serve import server
from rllib_masked_trading.workflows.serve.control import request_swap
from rllib_masked_trading.workflows.serve.settings import TOKEN_VARIABLE
from tests.serving import fixed_policy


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
