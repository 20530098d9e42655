"""CUDA graphs on the CPU. A replay runs the recorded operations on the recorded memory, and no
Python. So it goes wrong as a real one does if a shape, a buffer or a number was frozen into it."""

import gc
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rllib_masked_trading.envs.cuda import CudaSource

READS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "lift_fresh"}


class Graph(TorchDispatchMode):
    replays = 0  # of all graphs

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in READS, f"{name} moves data between the host and the device"
        if name in ("index", "index_put", "index_put_"):
            assert all(i is None or i.dtype != torch.bool for i in args[1]), "a shape varies"
        result = function(*args, **kwargs or {})
        if torch.Tag.inplace_view not in function.tags:  # a tensor may be reshaped later
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.calls.append((partial(function, *call[0], **call[1]), call[2]))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for call, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class Recorder:
    """Takes the place of `learning.graphs.Recorder`."""

    serves = staticmethod(lambda device: True)

    def __init__(self, generator):
        pass

    def rehearse(self, function):
        return function()

    def record(self, function):
        assert not gc.isenabled(), "freeing an earlier graph would end the recording"
        graph, launch = Graph(), CudaSource._launch

        def recorded_launch(*args, **kwargs):
            graph.calls.append((partial(launch, *args, **kwargs), None))
            launch(*args, **kwargs)

        with graph, mock.patch.object(CudaSource, "_launch", recorded_launch):
            return graph.replay, function()
