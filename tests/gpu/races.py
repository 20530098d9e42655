"""Runs plain Python as a GPU's team of threads, and fails at any race, whichever thread won it."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from rllib_masked_trading.compiled import teams


class Team:
    def __init__(self, size):
        self.size, self._pool = size, ThreadPoolExecutor(size)
        self._barrier = threading.Barrier(size, self._check)
        self._board = self.watch("board", np.zeros(size))
        self._reads, self._writes = ([set() for _ in range(size)] for _ in range(2))
        self._waiting_at = set()

    def watch(self, name, array):
        return Watched(self, name, array, np.arange(array.size).reshape(array.shape))

    def note(self, cell, writes=False):
        (self._writes if writes else self._reads)[teams.thread.cuda.threadIdx.x].add(cell)

    def run(self, function, *arguments):
        def member(rank):
            teams.thread.cuda = SimpleNamespace(
                threadIdx=SimpleNamespace(x=rank),
                blockDim=SimpleNamespace(x=self.size),
                syncthreads=self._wait,
                shared=SimpleNamespace(array=lambda *_: self._board),
            )
            try:
                function(*arguments)
                self._wait()
            except threading.BrokenBarrierError:  # another thread has the cause
                pass
            except BaseException:
                self._barrier.abort()
                raise

        list(self._pool.map(member, range(self.size)))

    def _wait(self):
        frame, stack = inspect.currentframe(), []
        while frame := frame.f_back:
            stack.append((frame.f_code.co_name, frame.f_lineno))
        self._waiting_at.add(tuple(stack))
        self._barrier.wait()

    def _check(self):
        assert len(self._waiting_at) == 1, f"threads wait at different lines: {self._waiting_at}"
        for rank, written in enumerate(self._writes):
            for other in set(range(self.size)) - {rank}:
                raced = written & self._reads[other] | written & self._writes[other]
                assert not raced, f"threads race for {raced} before {self._waiting_at}"
        for cells in (*self._reads, *self._writes, self._waiting_at):
            cells.clear()


class Watched:
    """An array that tells its team of each use of an element."""

    def __init__(self, team, name, array, places):
        self.team, self.name, self.array, self.places = team, name, array, places
        self.shape = array.shape

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        item, place = self.array[index], self.places[index]
        if isinstance(item, np.ndarray):
            return Watched(self.team, self.name, item, place)
        if isinstance(item, np.void):
            return WatchedRecord(self.team, (self.name, int(place)), item)
        self.team.note((self.name, int(place)))
        return item

    def __setitem__(self, index, value):
        if fields := self.array.dtype.names:
            record = self[index]
            for field in fields:
                setattr(record, field, getattr(value, field))
        else:
            self.team.note((self.name, int(self.places[index])), writes=True)
            self.array[index] = value


class WatchedRecord:
    def __init__(self, *parts):
        vars(self)["_parts"] = parts

    def __getattr__(self, field):
        team, cell, record = self._parts
        team.note((cell, field))
        return record[field]

    def __setattr__(self, field, value):
        team, cell, record = self._parts
        team.note((cell, field), writes=True)
        record[field] = value
