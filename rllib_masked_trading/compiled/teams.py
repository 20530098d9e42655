"""One scalar source for a CPU's loop over `items`, and for a team of GPU threads that share them.

On the CPU, in plain Python and for a single item, the team is one thread, and none of this costs
anything. On a GPU it is a block, with no more threads than items. All of them run the whole source:

    total = 0.0
    for k in mine(items):  # a thread has the same items in every loop, and writes only theirs
        total += work(k)
    total = added(items, total)
    if leads(items):  # one thread writes what belongs to no item
        summary[0] = total
    wait(items)  # now all can read it

`added`, `anyone`, `least`, `leads` and `wait` are barriers. Every thread must reach each one, and
there must be one between a thread's write and any other thread's use of that value.
"""

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from numba import float64

from rllib_masked_trading.compiled import inlined, inlined_for, replaced_on_cpu

BYTES_PER_THREAD = 8  # of shared memory, which a launch must ask for


class _Thread(threading.local):
    """In plain Python. A simulator gives each of its threads its own stand-in for `numba.cuda`."""

    cuda: Any = SimpleNamespace(threadIdx=SimpleNamespace(x=0), blockDim=SimpleNamespace(x=1))


thread = _Thread()


def _cuda() -> Any:
    return thread.cuda


@inlined_for(_cuda)
def _compiled_cuda() -> Callable[[], Any]:
    from numba import cuda

    return lambda: cuda


@replaced_on_cpu(lambda items: (0, 1))
def seat(items: int) -> tuple[int, int]:
    """This thread's number, and how many there are."""
    if items == 1:  # the rest of its block then works on others
        return 0, 1
    return int(_cuda().threadIdx.x), int(_cuda().blockDim.x)


@replaced_on_cpu(lambda items: range(items))
def mine(items: int) -> range:
    return part(items, items)


@replaced_on_cpu(lambda items, count: range(count))
def part(items: int, count: int) -> range:
    """This thread's part of `range(count)`, for a loop over something other than the items."""
    rank, size = seat(items)
    return range(rank, count, size)


@replaced_on_cpu(lambda items: None)
def wait(items: int) -> None:
    if seat(items)[1] > 1:
        _cuda().syncthreads()


@replaced_on_cpu(lambda items: True)
def leads(items: int) -> bool:
    """True in one thread. What it then calls must use nothing of this module."""
    wait(items)
    return seat(items)[0] == 0


@replaced_on_cpu(lambda items, value, start=0.0: value)
def added(items: int, value: float, start: float = 0.0) -> float:
    """`start`, and all that each thread added to it to reach its `value`. All get the same."""
    return _joined(items, value - start if seat(items)[0] else value, False)


@replaced_on_cpu(lambda items, value: value)
def least(items: int, value: int) -> int:
    return int(_joined(items, 1.0 * value, True))


@inlined
def _joined(items: int, value: float, lowest: bool) -> float:
    """The sum of the threads' values, or the `lowest` of them."""
    rank, size = seat(items)
    if size == 1:
        return value
    board, gap = _cuda().shared.array(0, float64), 1
    board[rank] = value
    while gap < size:  # in pairs, then pairs of pairs
        _cuda().syncthreads()
        if rank & (2 * gap - 1) == 0 and rank + gap < size:
            own, other = board[rank], board[rank + gap]
            board[rank] = min(own, other) if lowest else own + other
        gap *= 2
    _cuda().syncthreads()
    total = board[0]
    _cuda().syncthreads()
    return total


@replaced_on_cpu(lambda items, holds: holds)
def anyone(items: int, holds: bool) -> bool:
    return added(items, 1.0 * holds) > 0
