"""Real groups, with a thread for each member."""

import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import distributed

from rllib_masked_trading.learning.peers import PeersLost
from rllib_masked_trading.networks import devices
from rllib_masked_trading.plugin.distributed import exchange, rendezvous
from rllib_masked_trading.plugin.distributed.exchange import SHORT_BYTES, Exchange
from rllib_masked_trading.plugin.distributed.nccl import with_shared_store
from rllib_masked_trading.plugin.distributed.rendezvous import Host, Meeting
from rllib_masked_trading.plugin.distributed.rings import CAPACITY
from tests.learning.helpers import logged_collector, make_trainer
from tests.processes import psutil


@pytest.fixture
def pool():
    with ThreadPoolExecutor(7) as threads:
        yield threads


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest's paths are too long for a socket
        yield name


@pytest.fixture(params=["one host", "a host each"])
def host_of(request, folder):
    """tests/cluster has hosts that are really apart."""
    return lambda rank: Host("127.0.0.1", folder, (0, rank * (request.param == "a host each")))


def waiting_to_meet(count, host_of, seconds=120, gpus=0):
    hosts = [host_of(rank) for rank in range(count)]
    members = [Exchange(gpus, torch.device("cpu"), seconds) for _ in hosts]
    places = [member.listen(host, hosts) for member, host in zip(members, hosts, strict=True)]
    return members, Meeting.at(places)


def group_of(count, pool, host_of, seconds=120):
    members, meeting = waiting_to_meet(count, host_of, seconds)
    list(pool.map(lambda member: member.join(meeting), members))
    return members


@pytest.mark.parametrize("size", [5, SHORT_BYTES // 4, SHORT_BYTES + 3])
@pytest.mark.parametrize("count", [2, 4, 7])
def test_all_get_the_same_sum_and_maximum_to_the_bit(count, size, pool, host_of):
    values = torch.randn(count, size, generator=torch.Generator().manual_seed(0))
    members = group_of(count, pool, host_of)
    sums = list(pool.map(Exchange.sum, members, values))
    torch.testing.assert_close(sums[0], values.sum(0))
    assert all(each.equal(sums[0]) for each in sums)
    assert all(each.equal(values.amax(0)) for each in pool.map(Exchange.max, members, values))


@pytest.mark.parametrize("size", [5, SHORT_BYTES])
@pytest.mark.parametrize("count", [2, 7])
def test_each_member_works_once_meanwhile(count, size, pool, host_of):
    values, worked = np.ones((count, size), "f4"), []

    def add(member, own):
        member.reduce(own, "sum", meanwhile=lambda: worked.append(member.rank))

    list(pool.map(add, group_of(count, pool, host_of), values))
    assert sorted(worked) == list(range(count)) and (values == count).all()


def test_a_member_that_works_meanwhile_holds_nobody_up(pool, host_of):
    first, second = group_of(2, pool, host_of, seconds=5)
    mine, theirs = np.array([[1.0], [2.0]])
    first.reduce(mine, "sum", meanwhile=lambda: second.reduce(theirs, "sum"))
    assert mine == theirs == 3


def test_messages_of_any_length_arrive_whole_one_after_another(pool, host_of):
    """Their ends fall all over a ring, and one member runs ahead where it only sends."""
    first, second = (each.links[1 - each.rank] for each in group_of(2, pool, host_of))
    random = np.random.default_rng(0)
    messages = [
        random.integers(256, size=n, dtype="u1") for n in random.integers(CAPACITY, size=40)
    ]
    sending = pool.submit(lambda: [first.swap(send=message) for message in messages])
    for message in messages[:-1]:
        second.swap(receive=(heard := np.empty_like(message)))
        assert np.array_equal(heard, message)
    second.swap(receive=(heard := np.empty(len(messages[-1]) - 9, "u1")))
    sending.result(60)
    first.give_up()  # what it has sent can still be read, and no more
    second.swap(receive=heard[:9])
    assert np.array_equal(heard[:9], messages[-1][-9:])
    with pytest.raises(ConnectionError):
        second.swap(receive=heard[:1])


def test_a_networks_buffers_of_any_type_and_layout_are_passed_on(pool, host_of):
    members, table = group_of(2, pool, host_of), torch.arange(6.0).view(2, 3)
    kinds = (torch.bool, torch.int64, torch.float16, torch.bfloat16)
    for buffer in (table.T, table[:0], table[1, 1], *map(table.to, kinds)):
        answers = pool.map(Exchange.first, members, [buffer, torch.ones_like(buffer)])
        assert all(answer.equal(buffer) for answer in answers)


@pytest.mark.parametrize(("size", "spoke"), [(5, False), (5, True), (SHORT_BYTES, False)])
def test_those_that_wait_for_a_silent_member_are_freed_when_they_give_up(
    size, spoke, pool, host_of
):
    *members, silent = group_of(4, pool, host_of)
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
def test_a_member_that_leaves_or_never_answers_fails_the_exchange(leaves, pool, host_of):
    first, second = members = group_of(2, pool, host_of, seconds=120 if leaves else 2)
    assert list(pool.map(Exchange.total, members, [1, 2])) == [3, 3]
    waiting = pool.submit(first.total, 1)
    if leaves:
        second.give_up()
    with pytest.raises(PeersLost):
        waiting.result(60)


def test_an_update_whose_last_sum_is_aborted_on_the_device_is_taken_back(
    pool, host_of, monkeypatch
):
    """NCCL's sums are only queued, and an aborted one ends with no error."""
    monkeypatch.setattr(devices, "compiles", lambda _: False)
    monkeypatch.setattr(exchange, "nccl_group", lambda *_: SimpleNamespace(abort=lambda: None))
    monkeypatch.setattr(exchange, "_all_reduce", lambda *_: None)
    members, meeting = waiting_to_meet(2, host_of, gpus=1)
    list(pool.map(lambda member: member.join(meeting), members))
    trainer = make_trainer(name="a2c", plan={"peers": members[0], "learners": 2})
    before, drain = trainer.shared_state(), trainer._drain
    monkeypatch.setattr(trainer, "_drain", lambda: members[0].give_up() or drain())
    with pytest.raises(PeersLost):
        trainer.update([logged_collector(trainer.network)[0].collect(0)[0]], 30)
    np.testing.assert_equal(trainer.shared_state(), before)


def listening():
    found = psutil.Process().net_connections("tcp")
    return {each.laddr for each in found if each.status == "LISTEN"}


def test_members_listen_only_where_they_must_and_only_until_they_have_met(pool, host_of, folder):
    before = listening()
    members, meeting = waiting_to_meet(2, host_of)
    ports = set() if host_of(0) == host_of(1) else {place.port for place in meeting.places}
    assert listening() - before == {("127.0.0.1", port) for port in ports}
    assert {Path(place.path).parent.stat().st_mode & 0o777 for place in meeting.places} == {0o700}
    list(pool.map(lambda member: member.join(meeting), members))
    assert listening() <= before and os.listdir(folder) == []


def test_strangers_are_not_let_in_and_hold_nobody_up(pool, host_of, monkeypatch):
    monkeypatch.setattr(rendezvous, "MAX_CALLERS", 3)
    members, meeting = waiting_to_meet(2, host_of)
    place, of_another_run = meeting.places[0], Meeting.at(meeting.places).proof(1, 0)
    with ExitStack() as stack:
        strangers = []
        for says in (None, b"GET / HTTP/1.1\r\n\r\n", of_another_run, bytes(4096), *[b""] * 6):
            stranger = stack.enter_context(
                socket.socket(socket.AF_INET if place.port else socket.AF_UNIX)
            )
            stranger.connect((place.host.address, place.port) if place.port else place.path)
            if says is None:
                stranger.close()
            else:
                stranger.sendall(says)
                strangers.append(stranger)
        list(pool.map(lambda member: member.join(meeting), members))
        assert list(pool.map(Exchange.total, members, [1, 2])) == [3, 3]
        for stranger in strangers:
            with suppress(ConnectionResetError):
                assert stranger.recv(1) == b""


def test_two_that_were_told_different_secrets_do_not_link(pool, host_of, monkeypatch):
    monkeypatch.setattr(rendezvous, "MEETING_SECONDS", 1)
    members, meeting = waiting_to_meet(2, host_of)
    meetings = meeting, Meeting.at(meeting.places)
    for joining in [
        pool.submit(Exchange.join, *pair) for pair in zip(members, meetings, strict=True)
    ]:
        with pytest.raises(PeersLost):
            joining.result(60)


def test_a_torch_group_forms_with_no_store_that_listens(pool, host_of, monkeypatch):
    """Gloo stands in for NCCL, which needs a GPU for each member."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def total(member):
        def make(store):
            return distributed.ProcessGroupGloo(store, member.rank, 3, timedelta(seconds=60))

        group, values = with_shared_store(make, member.gather, member.timeout), torch.ones(1)
        group.allreduce([values]).wait()
        return values.item()

    assert list(pool.map(total, group_of(3, pool, host_of))) == [3, 3, 3]
