"""Real Gloo groups, with a thread for each member."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from rllib_masked_trading.learning.peers import PeersLost
from rllib_masked_trading.plugin.exchange import SHORT_BYTES, Exchange


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ThreadPoolExecutor(7) as threads:
        yield threads


def group_of(count, pool):
    store = distributed.HashStore()

    def join(rank):
        exchange = Exchange(0, torch.device("cpu"), 120)
        exchange.use(distributed.ProcessGroupGloo(store, rank, count, timedelta(seconds=60)))
        return exchange

    return list(pool.map(join, range(count)))


@pytest.mark.parametrize("size", [5, SHORT_BYTES])
@pytest.mark.parametrize("count", [2, 4, 7])
def test_all_get_the_same_sum_and_maximum_to_the_bit(count, size, pool):
    values = torch.randn(count, size, generator=torch.Generator().manual_seed(0))
    members = group_of(count, pool)
    sums = list(pool.map(Exchange.sum, members, values))
    torch.testing.assert_close(sums[0], values.sum(0))
    assert all(each.equal(sums[0]) for each in sums)
    assert all(each.equal(values.amax(0)) for each in pool.map(Exchange.max, members, values))


@pytest.mark.parametrize("size", [5, SHORT_BYTES])
def test_those_that_wait_for_a_silent_member_are_freed_when_they_give_up(size, pool):
    *members, _silent = group_of(4, pool)
    waiting = [pool.submit(member.sum, torch.ones(size)) for member in members]
    with pytest.raises(TimeoutError):
        waiting[0].result(0.2)
    for member in members:
        member.give_up()
    for answer in waiting:
        with pytest.raises(PeersLost):
            answer.result(60)
