from urllib.parse import urlsplit

import pytest
from requests.adapters import HTTPAdapter


@pytest.fixture
def serve(monkeypatch):
    """Starts a mock, which then gets every request, whatever host a library names. No sleep takes
    any time, and each is noted in the mock's `sleeps`."""
    started, send = [], HTTPAdapter.send

    def redirected(adapter, request, **keywords):
        url = urlsplit(request.url)
        request.headers["X-Host"] = url.netloc
        local = f"127.0.0.1:{started[-1].server.server_port}"
        request.url = url._replace(scheme="http", netloc=local).geturl()
        return send(adapter, request, **keywords | {"proxies": {}})

    def start(kind):
        started.append(venue := kind())
        venue.sleeps = []
        monkeypatch.setattr("time.sleep", venue.sleeps.append)
        for name, key in venue.keys.items():
            monkeypatch.setenv(name, key)
        return venue

    monkeypatch.setattr(HTTPAdapter, "send", redirected)
    for name in ("BASE_URL", "DATA_URL", "DATA_FEED"):
        monkeypatch.delenv(f"APCA_API_{name}", raising=False)
    yield start
    for venue in started:
        venue.close()
