"""The guard alone, called as ASGI: no socket is opened, whatever address a case names."""

import asyncio

import pytest
from starlette.responses import Response

from rllib_masked_trading.workflows.serve.access import Access, Guard
from rllib_masked_trading.workflows.serve.settings import TOKEN_VARIABLE, token_digest

TOKEN = "0123456789abcdef"
NETWORK = "192.0.2.1"  # reserved for documentation


def status(guard, address, header=b"", path="/v1/act"):
    sent = []

    async def send(message):
        sent.append(message)

    headers = [(b"authorization", header), (b"x-forwarded-for", b"127.0.0.1")]
    scope = {"type": "http", "path": path, "server": (address, 8000), "headers": headers}
    asyncio.run(guard(scope, None, send))
    return sent[0]["status"]


def test_without_a_token_only_loopback_is_answered_unless_anonymous_is_allowed():
    guard = Guard(Response(), Access(None, allow_anonymous=False))
    addresses = ("127.0.0.1", "::1", "::ffff:127.0.0.1", NETWORK, f"::ffff:{NETWORK}")
    assert [status(guard, address) for address in addresses] == [200, 200, 200, 403, 403]
    assert status(guard, NETWORK, path="/health") == 200
    assert status(Guard(Response(), Access(None, allow_anonymous=True)), NETWORK) == 200


@pytest.mark.parametrize("address", ["127.0.0.1", NETWORK])
def test_a_token_is_needed_from_everywhere_once_it_is_set(monkeypatch, address):
    monkeypatch.setenv(TOKEN_VARIABLE, f"{TOKEN}\n")
    guard = Guard(Response(), Access(token_digest(), allow_anonymous=True))
    assert status(guard, address, f"bearer {TOKEN}".encode()) == 200
    for header in (b"", b"Bearer ", TOKEN.encode(), f"Bearer {TOKEN}0".encode(), b"Bearer \xff"):
        assert status(guard, address, header) == 401
    assert status(guard, address, path="/health/../v1/act") == 401
