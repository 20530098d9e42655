"""The client against servers that are not the cluster that it expects."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

import pytest

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.workflows.submit.jobs import JobsClient
from tests.processes import closed_port


@contextmanager
def server(status, body):
    """Yields the URL of a server with one answer, and the headers of the requests to it."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", seen
        http.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, '{"ray_version": "2.40.0"}', f"runs Ray 2.40.0, .* needs Ray {version('ray')}"),
        (200, "<html>a web page</html>", "is not a Ray cluster"),
        (200, "[]", "is not a Ray cluster"),
        (404, "", "is not a Ray cluster"),
        (401, "", "RAY_AUTH_MODE=disabled"),
        (502, "Bad Gateway", "answered 502: Bad Gateway"),
    ],
)
def test_a_wrong_server_is_named(monkeypatch, status, body, message):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token")
    with server(status, body) as (address, _), pytest.raises(UserError, match=message):
        JobsClient(address).check_version()


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{port}", r"no Ray cluster answers at http://127.0.0.1:\d+ \(.*refused\)"),
        ("ray://127.0.0.1:{port}", "not an address for jobs"),
        ("http://me:secret@127.0.0.1:{port}", r"^'http://127.0.0.1:\d+' is not an address for"),
        ("http://[::1", "not an address for jobs"),
        ("", "not an address for jobs"),
    ],
)
def test_a_wrong_address_is_named(address, message):
    with pytest.raises(UserError, match=message):
        JobsClient(address.format(port=closed_port())).check_version()


def test_the_token_goes_to_the_given_address_alone(monkeypatch, tmp_path):
    (tmp_path / "token").write_text("secret\r\n")
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    answer = json.dumps({"ray_version": version("ray")})
    with server(200, answer) as (address, seen), server(200, answer) as (decoy, misdirected):
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "http_proxy"):
            monkeypatch.setenv(name, decoy)
        JobsClient(address + "/").check_version()
    assert [headers["Authorization"] for headers in seen] == ["Bearer secret"]
    assert misdirected == []
