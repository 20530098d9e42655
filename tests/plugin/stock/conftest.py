import inspect
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def quick_connectors(monkeypatch):
    """Each connector looks up the source of all of pytest's stack, to read its caller's frame."""

    def stack():
        return [None, SimpleNamespace(frame=inspect.currentframe().f_back.f_back)]

    quick = SimpleNamespace(stack=stack, getargvalues=inspect.getargvalues)
    monkeypatch.setattr("ray.rllib.connectors.connector_v2.inspect", quick)
