"""Every private part of Ray that this package uses, each with its reason.

Check this file when Ray is upgraded: tests/plugin/test_ray_private.py fails for each part that
has changed. Ray is imported only on use, since its environment must be set before that.
"""

import itertools
import json
import logging
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from rllib_masked_trading.plugin.replacing import replaced

if TYPE_CHECKING:
    import gymnasium as gym
    import torch
    from ray import tune
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
    from ray.rllib.core.rl_module import RLModule, RLModuleSpec
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.train._internal.session import _TrainingResult as TrainingResult

# A mixin goes before one of Ray's classes, and the type checker sees nothing of those.
_Mixin: Any = object

# Starting and stopping a private Ray.

MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # at 0 the node is 127.0.0.1, on Linux too


def reload_environment() -> None:
    """Ray reads MULTI_NODE and its token once, and may have been imported before they were set."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader

    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(MULTI_NODE, sys.platform == "linux")
    AuthenticationTokenLoader.instance().reset_cache()


def cpu_count() -> int:
    """The count that `ray.init` would take, which heeds a container's limit."""
    from ray._private.utils import get_num_cpus

    return get_num_cpus()


def lean_init_options(metrics_port: int | None) -> dict[str, Any]:
    """`ray.init` has no public way to choose the metrics port, or to do without metrics."""
    return {
        "_metrics_export_port": metrics_port,
        "_system_config": {
            "enable_metrics_collection": metrics_port is not None,
            # Idle workers would take the CPU from a driver that may never need them.
            "enable_worker_prestart": False,
            "prestart_worker_first_driver": False,
        },
    }


@contextmanager
def without_idle_services(*, logs: bool, metrics: bool) -> Iterator[None]:
    """Ray starts these even with nothing for them to do, and they take most of its start-up."""
    from ray._private import node, utils

    with ExitStack() as stack:
        for service in ("api_server", "monitor", *(() if logs else ("log_monitor",))):
            stack.enter_context(replaced(node.Node, f"start_{service}", lambda *_, **__: None))
        if not metrics:  # the node's agent, as in a minimal install
            stack.enter_context(replaced(utils, "get_dashboard_dependency_error", ImportError))
        yield


def launching_with(popen: Callable[..., subprocess.Popen]) -> AbstractContextManager[None]:
    """Ray offers no say in its processes' session or environment, and no list of them."""
    from ray._private import services

    return replaced(services, "ConsolePopen", popen)


def silence_deprecations() -> None:
    """RLlib announces its own deprecations each time it builds a module."""
    logging.getLogger("ray._common.deprecation").setLevel(logging.ERROR)


# The cluster, its jobs and Serve.

PACKAGE_PREFIX = "_ray_pkg_"  # of an uploaded archive, and of the folder that it is unpacked in


class Demand(NamedTuple):
    """Placement groups that wait for nodes, each as a text that holds its id."""

    pending: list[str]
    version: int
    refused: list[str]
    version_judged: int  # the last that the autoscaler saw


def first_autoscalers_node_types() -> list[str] | None:
    """None under the second autoscaler. No public call tells whether a cluster can grow."""
    from ray._private.worker import global_worker
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    if is_autoscaler_v2(fetch_from_server=True):
        return None
    status = json.loads(
        global_worker.gcs_client.internal_kv_get(b"__autoscaling_status", None) or "{}"
    )
    return list((status.get("autoscaler_report") or {}).get("active_nodes", ()))


def autoscaler_demand() -> Demand:
    """The second autoscaler's verdicts, which Ray only prints."""
    from ray._private.worker import global_worker
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    status = global_worker.gcs_client.get_cluster_status(timeout_s=10)
    reply = GetClusterStatusReply.FromString(status)
    asked, judged = reply.cluster_resource_state, reply.autoscaling_state
    return Demand(
        pending=[request.details for request in asked.pending_gang_resource_requests],
        version=asked.cluster_resource_state_version,
        refused=[request.details for request in judged.infeasible_gang_resource_requests],
        version_judged=judged.last_seen_cluster_resource_state_version,
    )


def take_upload(uri: str) -> bytes | None:
    """Read an upload from the head's memory, and delete it there.

    The public ways into a job, its `runtime_env` and its command line, are all stored and shown.
    """
    from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get

    content = _internal_kv_get(uri)
    _internal_kv_del(uri)
    return content


def without_notices() -> AbstractContextManager[None]:
    """The driver prints a page for each worker that dies, and no option stops that."""
    from ray._private import worker

    return replaced(worker, "print_to_stdstream", lambda *_, **__: None)


def disconnect_serve() -> None:
    """Drop the client, which would outlive its Ray. `serve.shutdown` is slow, and ends others'."""
    from ray.serve import context

    context._disconnect()


# Tune and Train.


def trial_folder(trainable: "tune.Trainable") -> str:
    """Where Tune expects this trial's checkpoints to be."""
    return trainable._storage.trial_fs_path


def training_result(checkpoint: "tune.Checkpoint", metrics: dict[str, Any]) -> "TrainingResult":
    """What `Trainable.save` returns. Making it ourselves sends a checkpoint with no storage."""
    from ray.train._internal.session import _TrainingResult

    return _TrainingResult(checkpoint, metrics)


class NoLogFolder(_Mixin):
    """For a Trainable. Outside Tune it would leave an empty folder in ~/ray_results."""

    def _setup_logdir(self) -> None:
        if self._storage:
            super()._setup_logdir()
        else:
            self._logdir = tempfile.gettempdir()


def in_bundles_by_turn() -> AbstractContextManager[None]:
    """In a Tune trial, give each runner or `Worker` that starts in this block the next bundle.

    RLlib gives runner i bundle i and a learner any, so a second Algorithm would wait for ever.
    """
    from ray.actor import ActorClass
    from ray.rllib.env.env_runner import EnvRunner
    from ray.util import get_current_placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    create, turns = ActorClass._remote, itertools.count(1)

    def placed(kind: ActorClass, *args: Any, **options: Any) -> Any:
        group = get_current_placement_group()
        code = kind.__ray_metadata__.modified_class
        if group and (issubclass(code, EnvRunner) or code.__module__.startswith(__package__)):
            turn = next(turns)  # past the last for one that replaces another
            place = PlacementGroupSchedulingStrategy(
                group, turn if turn < group.bundle_count else -1, True
            )
            options |= {"scheduling_strategy": place, "placement_group_bundle_index": -1}
        return create(kind, *args, **options)

    return replaced(ActorClass, "_remote", placed)


# RLlib's configs.

# Settings that RLlib keeps under a private name, and that the array algorithms honour or refuse.
HONOURED_SETTINGS = (
    *("_train_batch_size_per_learner", "_model_config", "_rl_module_spec", "_learner_class"),
    *("_validate_config", "_use_msgpack_checkpoints"),
)
# A config's attributes that are RLlib's own notes, and no settings.
BOOKKEEPING = ("_is_frozen", "_per_module_overrides", "_prior_exploration_config")


class Given(NamedTuple):
    """Settings as the user gave them. RLlib's public properties merge in defaults, or build."""

    rl_module_spec: "RLModuleSpec | None"
    model_config: "dict[str, Any] | DefaultModelConfig"
    train_batch_size_per_learner: int | None
    env_to_module_connector: Callable[..., Any] | None
    module_to_env_connector: Callable[..., Any] | None
    learner_connector: Callable[..., Any] | None


def given(config: "AlgorithmConfig") -> Given:
    return Given(*(getattr(config, f"_{name}") for name in Given._fields))


def config_by_value() -> AbstractContextManager[None]:
    """RLlib sends runners a reference, and Ray then warns, wrongly, that they may not restart."""
    from ray.rllib.env.env_runner_group import EnvRunnerGroup

    def keep(group: EnvRunnerGroup, reference: object) -> None:
        vars(group)["_remote_config_obj_ref"] = reference

    by_value = property(lambda group: group._remote_config, keep)
    return replaced(EnvRunnerGroup, "_remote_config_obj_ref", by_value)


def registered_env(name: str) -> Callable[..., "gym.Env"] | None:
    """`register_env` has no public counterpart that reads."""
    from ray.tune.registry import ENV_CREATOR, _global_registry

    known = _global_registry.contains(ENV_CREATOR, name)
    return _global_registry.get(ENV_CREATOR, name) if known else None


# RLlib's runners, learners, connectors and modules.


class EnvCalls(_Mixin):
    """For the stock runners, which have no public hook between themselves and their envs."""

    @property
    def _runner_seed(self) -> int | None:
        return self._seed

    def _reset_before_next_sample(self) -> None:
        self._needs_initial_reset = True

    def _first_env_seed(self, seed: int) -> int:
        """The seed of env 0 at the first reset, given RLlib's."""
        raise NotImplementedError

    def _amend_actions(self, actions: Any) -> None:
        """RLlib stores this very object, so what is written into it is taken and stored."""
        raise NotImplementedError

    def _try_env_reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None and seed == self._seed:
            seed = self._first_env_seed(seed)
        return super()._try_env_reset(seed=seed, options=options)

    def _try_env_step(self, actions: Any) -> tuple:
        self._amend_actions(actions)
        return super()._try_env_step(actions)


def filters_by_agent(connector: "MeanStdFilter") -> dict[Any, Any]:
    """Their buffers hold what this copy alone has seen, which its state leaves out."""
    if connector._filters is None:
        connector._init_new_filters()
    return connector._filters


def is_loading_a_module() -> bool:
    """Whether the caller is restored by `RLModule.from_checkpoint`, and not with an Algorithm.

    RLlib never calls `from_checkpoint` on the stored class, so overriding that would not tell.
    """
    from ray.rllib.core.rl_module import RLModule
    from ray.rllib.utils.checkpoints import Checkpointable

    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is Checkpointable.from_checkpoint.__code__:
            return isinstance(frame.f_locals.get("obj"), RLModule)
    return False


def torch_distribution(wrapper: "TorchCategorical") -> "torch.distributions.Categorical":
    """Its cached probabilities, so that our gradients are stock PPO's to the last bit."""
    return wrapper._dist


# RLlib's BC module cannot run its encoder and head on a part of the observation.
BC_PARTS = ("_encoder", "_pi_head")
# By the name of the online part. RLlib's DQN module has no public way to run one by itself.
DQN_TARGETS = {"encoder": "_target_encoder", "af": "_target_af", "vf": "_target_vf"}


def q_outputs(
    module: "RLModule", batch: dict[str, Any], encoder: "torch.nn.Module", head: object
) -> dict[str, "torch.Tensor"]:
    """RLlib's Q-values from parts of our choice, so that the dueling mean can be masked."""
    return module._qf_forward_helper(batch, encoder, head)


def connector_pipelines(algorithm: "Algorithm") -> tuple[Any, Any]:
    """The driver's env-to-module and module-to-env pipelines, which hold the merged state.

    RLlib shows them only when there is no local runner. Offline training may have none at all.
    """
    runner = algorithm.env_runner_group and algorithm.env_runner
    if not runner and algorithm.env_to_module_connector:
        return algorithm.env_to_module_connector, algorithm.module_to_env_connector
    runner = runner or (algorithm.eval_env_runner_group and algorithm.eval_env_runner)
    return (runner._env_to_module, runner._module_to_env) if runner else (None, None)
