"""Real Gloo groups, with a thread for each member."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from rllib_masked_trading.learning.peers import PeersLost
from rllib_masked_trading.plugin.exchange import SHORT_BYTES, Exchange
from rllib_masked_trading.plugin.links import GlooLink, LocalLink


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ThreadPoolExecutor(7) as threads:
        yield threads


@pytest.fixture(params=[LocalLink, GlooLink])
def kind(request, monkeypatch):
    """Of link. tests/cluster has hosts that are really apart."""
    if request.param is GlooLink:
        monkeypatch.setattr(socket.socket, "connect_ex", lambda *_: 111)
    return request.param


def group_of(count, pool, seconds=120):
    store = distributed.HashStore()

    def join(rank):
        exchange = Exchange(0, torch.device("cpu"), seconds)
        exchange.use(distributed.ProcessGroupGloo(store, rank, count, timedelta(seconds=60)))
        return exchange

    return list(pool.map(join, range(count)))


@pytest.mark.parametrize("size", [5, SHORT_BYTES // 4, SHORT_BYTES])
@pytest.mark.parametrize("count", [2, 4, 7])
def test_all_get_the_same_sum_and_maximum_to_the_bit(count, size, pool, kind):
    values = torch.randn(count, size, generator=torch.Generator().manual_seed(0))
    members = group_of(count, pool)
    sums = list(pool.map(Exchange.sum, members, values))
    torch.testing.assert_close(sums[0], values.sum(0))
    assert all(each.equal(sums[0]) for each in sums)
    assert all(each.equal(values.amax(0)) for each in pool.map(Exchange.max, members, values))
    kinds = {type(link) for member in members for link in member.links.values()}
    assert kinds == ({kind} if size < SHORT_BYTES else set())


def test_a_networks_buffers_of_any_type_and_layout_are_passed_on(pool, kind):
    members, table = group_of(2, pool), torch.arange(6.0).view(2, 3)
    kinds = (torch.bool, torch.int64, torch.float16, torch.bfloat16)
    for buffer in (table.T, table[:0], table[1, 1], *map(table.to, kinds)):
        answers = pool.map(Exchange.first, members, [buffer, torch.ones_like(buffer)])
        assert all(answer.equal(buffer) for answer in answers)


@pytest.mark.parametrize(("size", "spoke"), [(5, False), (5, True), (SHORT_BYTES, False)])
def test_those_that_wait_for_a_silent_member_are_freed_when_they_give_up(size, spoke, pool, kind):
    *members, silent = group_of(4, pool)
    if spoke:
        assert list(pool.map(Exchange.total, [*members, silent], range(4))) == [6] * 4
    waiting = [pool.submit(member.sum, torch.ones(size)) for member in members]
    with pytest.raises(TimeoutError):
        waiting[0].result(0.2)
    for member in members:
        member.give_up()
    for answer in waiting:
        with pytest.raises(PeersLost):
            answer.result(60)


@pytest.mark.parametrize("leaves", [True, False])
def test_a_member_that_leaves_or_never_answers_fails_the_exchange(leaves, pool, kind):
    first, second = members = group_of(2, pool, seconds=120 if leaves else 2)
    assert list(pool.map(Exchange.total, members, [1, 2])) == [3, 3]
    waiting = pool.submit(first.total, 1)
    if leaves:
        second.give_up()
    with pytest.raises(PeersLost):
        waiting.result(60)
