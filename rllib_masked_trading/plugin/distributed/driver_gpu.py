"""Telling Ray of the GPU that the driver uses. It would otherwise give that one to an actor."""

import os
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rllib_masked_trading.errors import UserError

PATIENCE = 120  # seconds


class _Holder:
    def gpu(self) -> str:
        return str(ray.get_gpu_ids()[0])


def driver_share(config: Any) -> float:
    """Of a GPU, for the runner and the learner that live in the driver. They use the same one."""
    return max(
        0 if config.num_env_runners else config.num_gpus_per_env_runner,
        0 if config.num_learners else config.num_gpus_per_learner,
    )


class Reservation:
    """`index` is the device's number in this process, or None where there is nothing to reserve:
    in a Tune trial, which has its own GPU, or on a node where Ray counts none."""

    def __init__(self, share: float) -> None:
        self._holder: Any = None
        self.index: int | None = None
        if not (share and ray.is_initialized()):
            return
        node = ray.get_runtime_context().get_node_id()
        counted = any(n["NodeID"] == node and n["Resources"].get("GPU") for n in ray.nodes())
        if not counted or ray.get_runtime_context().get_accelerator_ids().get("GPU"):
            return
        here = NodeAffinitySchedulingStrategy(node, soft=False)
        holder = ray.remote(num_cpus=0, num_gpus=share, scheduling_strategy=here)(_Holder)
        self._holder = holder.remote()
        try:
            gpu = ray.get(self._holder.gpu.remote(), timeout=PATIENCE)
        except ray.exceptions.GetTimeoutError:
            self.release()
            raise UserError(
                f"the driver needs {share:g} of a GPU, and for {PATIENCE} s other work has held "
                "all those of its node; wait for that, or move to other nodes with run.workers "
                "and run.gpus_per_worker"
            ) from None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self.index = visible.index(gpu) if gpu in visible else int(gpu)

    def release(self) -> None:
        if self._holder and ray.is_initialized():
            ray.kill(self._holder)
        self._holder = None
