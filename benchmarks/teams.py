"""How much of a book's step a GPU's team of threads can share out. Needs no GPU, and times nothing.

python -m benchmarks.teams

It runs the kernels' source as plain Python, and counts its bytecodes. A team's longest path is the
sum, from each barrier to the next, of the count of the thread that does most.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np

from benchmarks.common import table
from rllib_masked_trading.compiled import teams
from rllib_masked_trading.envs.cuda import MAX_THREADS
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.market.sim import step
from rllib_masked_trading.market.sim.cpu import Books

BOOKS = ((20, None), (100, None), (20, 8), (100, 10), (100, 40), (500, 50))  # names, max_names


def longest_path(size, function, *arguments):
    counts, path, board = [0] * size, [], np.zeros(size)

    def at_barrier():
        path.append(max(counts))
        counts[:] = [0] * size

    def member(rank):
        def count(_, event, __):
            counts[rank] += event == "opcode"

        def trace(frame, *_):
            frame.f_trace_opcodes = True
            return count if frame.f_globals["__name__"].startswith("rllib_masked") else None

        teams.thread.cuda = SimpleNamespace(
            threadIdx=SimpleNamespace(x=rank),
            blockDim=SimpleNamespace(x=size),
            syncthreads=barrier.wait,
            shared=SimpleNamespace(array=lambda *_: board),
        )
        sys.settrace(trace)
        function(*arguments)
        barrier.wait()

    barrier = Barrier(size, at_barrier, timeout=60)
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(member, range(size)))
    return sum(path)


def counted(names, most):
    """Of its fourth step, with three levels and random actions."""
    market = build_market(
        data={"source": f"synthetic:random-walk?bars=500&symbols={names}"},
        account={"positions": [-1 / names, 0, 1 / names]},
        book={"max_names": most},
    )
    books, rng = Books(market, 1, np.random.SeedSequence(0)), np.random.default_rng(0)
    books.reset(out := market.new_step(names))
    actions, counts = np.zeros(names, int), []

    def alone_and_in_a_team(function, *own):
        for size in (1, min(names, MAX_THREADS)):
            arguments = market.arguments([array.copy() for array in books.state])
            counts.append(longest_path(size, function, arguments, 0, *own))

    *earlier, wishes = rng.random((4, *out.mask.shape))
    for each in earlier:
        books.choose(each, False, actions, out.mask)
        books.advance(actions, out.mask, out)
    alone_and_in_a_team(step.choose, wishes, False, actions, out.mask)
    books.choose(wishes, False, actions, out.mask)
    alone_and_in_a_team(step.advance, actions, out)
    return counts


if __name__ == "__main__":
    rows = ((k, m or "", *(f"{n / 1000:,.0f}" for n in counted(k, m))) for k, m in BOOKS)
    header = "choosing, alone", "in a team", "stepping, alone", "in a team"
    table(("names", "`max_names`", *header), rows)
