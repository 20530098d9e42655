"""CUDA graphs: a function's thousands of kernels, recorded once and then launched as one.

A replay runs no Python. So the function must keep its shapes and its memory, read nothing back
from the device, and take each number that changes from a `Dial`.
"""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.perceptron import Perceptron
from rllib_masked_trading.networks.sets import SetTower

Result = TypeVar("Result")

REHEARSALS = 2  # plain calls before a recording, which make every buffer and compile every kernel
MAX_GRAPHS = 4  # each keeps all the memory that it works in


class Recorder:
    """All that needs a GPU. The tests put one for the CPU in its place."""

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._stream = generator, torch.cuda.Stream(generator.device)

    def rehearse(self, function: Callable[[], Result]) -> Result:
        """On the stream that will record, since libraries keep a workspace for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = function()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def record(self, function: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Does its work once. Each replay does it again, and writes into the same result."""
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self._generator)
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            result = function()
        graph.replay()
        return graph.replay, result


class Graphs:
    def __init__(self, generator: torch.Generator) -> None:
        self._recorder = Recorder(generator)
        self._rehearsed: Counter[Hashable] = Counter()
        self._recorded: dict[Hashable, tuple[Callable[[], None], Any]] = {}

    def run(self, key: Hashable, function: Callable[[], Result]) -> Result:
        """`function()`, or a replay of it. `key` holds all in Python that decides what it does."""
        if key in self._recorded:
            self._recorded[key][0]()
        elif len(self._recorded) == MAX_GRAPHS:
            return function()
        elif self._rehearsed[key] < REHEARSALS:
            self._rehearsed[key] += 1
            return self._recorder.rehearse(function)
        else:
            with _no_collection():
                self._recorded[key] = self._recorder.record(function)
        return self._recorded[key][1]

    def forget(self) -> None:
        """When memory that they work on has been replaced."""
        self._rehearsed.clear()
        self._recorded.clear()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold an earlier graph or Numba's memory, and to free either ends a recording."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def can_record(network: Network) -> bool:
    """Not where there is no GPU, or where the network may do what a graph cannot."""
    is_known = isinstance(network.actor, Perceptron | SetTower) and not network.layout
    return is_known and Recorder.serves(network.weights.device)


def graphs_for(network: Network, generator: torch.Generator) -> Graphs | None:
    return Graphs(generator) if can_record(network) else None
