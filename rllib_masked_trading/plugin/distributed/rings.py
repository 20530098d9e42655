"""A stream of bytes from one process to another, through memory that they share.

A ring begins with two counts, each in a cache line of its own: the bytes ever written, which only
the writer moves, and the bytes ever read, which only the reader does.
"""

import mmap
import os
import socket
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rllib_masked_trading.compiled import compiled, copy

CAPACITY = 1 << 17  # two gradients of the default networks. A longer message streams through
_WRITTEN, _READ, _DATA = 0, 128, 256


def ring_pair(connection: socket.socket) -> tuple[np.ndarray, np.ndarray]:
    """One to write and one to read. Both ends of a Unix socket call this, and the memory has no
    name by which a third could open it."""
    handles = [os.memfd_create("ring")]
    try:
        os.ftruncate(handles[0], _DATA + CAPACITY)
        socket.send_fds(connection, [b"r"], handles)
        handles += socket.recv_fds(connection, 1, 1)[1]
        if len(handles) < 2:
            raise ConnectionError("the other end closed the connection")
        own, theirs = (np.frombuffer(mmap.mmap(h, _DATA + CAPACITY), np.uint8) for h in handles)
        return own, theirs
    finally:
        for handle in handles:
            os.close(handle)


@compiled(allocates=False)
def move(
    outgoing: np.ndarray, incoming: np.ndarray, send: np.ndarray, receive: np.ndarray
) -> tuple[int, int]:
    """As many bytes each way as can go without waiting. Returns how many that is."""
    written, read = _count(outgoing, _WRITTEN), _count(incoming, _READ)
    sent = min(len(send), CAPACITY - written + _count(outgoing, _READ))
    if sent:
        first = min(sent, CAPACITY - written % CAPACITY)
        copy(send, 0, outgoing, _DATA + written % CAPACITY, first)
        copy(send, first, outgoing, _DATA, sent - first)
        _publish(outgoing, _WRITTEN, written + sent)
    received = min(len(receive), _count(incoming, _WRITTEN) - read)
    if received:
        first = min(received, CAPACITY - read % CAPACITY)
        copy(incoming, _DATA + read % CAPACITY, receive, 0, first)
        copy(incoming, _DATA, receive, first, received - first)
        _publish(incoming, _READ, read + received)
    return sent, received


def _address(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(64).as_pointer())


@intrinsic
def _count(typing: Any, ring: Any, place: Any) -> Any:
    """Whoever reads a count also sees all that was done before it was published."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, arguments), "acquire", 8)

    return types.int64(ring, types.int64), generate


@intrinsic
def _publish(typing: Any, ring: Any, place: Any, count: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        builder.store_atomic(arguments[2], address, "release", 8)
        return context.get_dummy_value()

    return types.void(ring, types.int64, types.int64), generate
