import pytest

from tests.workflows.trade.desk import Desk, Exchange, market, policy_on


@pytest.fixture(scope="package")
def bars():
    return market()


@pytest.fixture(scope="package")
def tested(bars):
    """A book's policy, and its backtest's equity."""
    return policy_on(bars)


@pytest.fixture
def times(tested):
    return list(tested[1].index)


@pytest.fixture
def paper(tested, bars, tmp_path):
    return Desk(tested[0], bars, tmp_path / "paper")


@pytest.fixture
def exchange(tmp_path):
    return Exchange(tmp_path / "ledger")


@pytest.fixture
def desk(tested, bars, exchange, tmp_path):
    return Desk(tested[0], bars, tmp_path / "desk", exchange)
