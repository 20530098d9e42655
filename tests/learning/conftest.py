import pytest

from rllib_masked_trading.networks import devices


@pytest.fixture
def torch_code(monkeypatch):
    """The code that a GPU would run, on the CPU."""
    monkeypatch.setattr(devices, "compiles", lambda tensor: False)


@pytest.fixture(params=["compiled", "torch"])
def either_code(request):
    if request.param == "torch":
        request.getfixturevalue("torch_code")
