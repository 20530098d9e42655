import pytest

from rllib_masked_trading import errors
from rllib_masked_trading.data.reading.load import load_bars


@pytest.fixture
def write(tmp_path):
    def write(text, name="bars.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def load(write):
    return lambda text, **settings: load_bars(write(text), **settings)


@pytest.fixture
def refusal(load):
    def refusal(text, **settings):
        with pytest.raises(errors.UserError) as caught:
            load(text, **settings)
        return str(caught.value)

    return refusal
