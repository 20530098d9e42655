"""Running a server from Python or the command line. Mistakes are found before Ray starts."""

import logging
import os
import random
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.imports import allow_imports_from
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.distributed.capacity import require_resources
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.workflows.cluster import has_cluster, has_token, ray_session
from rllib_masked_trading.workflows.serve import control, log
from rllib_masked_trading.workflows.serve.access import is_loopback
from rllib_masked_trading.workflows.serve.intake import PROXY_VARIABLES
from rllib_masked_trading.workflows.serve.settings import (
    TIMEOUT_SECONDS,
    TOKEN_VARIABLE,
    ServeSettings,
    token_digest,
)
from rllib_masked_trading.workflows.storage.folders import display, local_copy

APPLICATION = "masked-trading"
DIED = (
    "died as it started, as happens when the machine is short of memory or too busy, or when the "
    "policy's own code crashes; free some memory or lower --replicas, and try again"
)
Location = str | os.PathLike[str]


@dataclass
class Server:
    host: str
    port: int
    settings: ServeSettings
    policy: Policy

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def swap(self, path: Location | None = None, **options: Any) -> None:
        """Serve the policy at `path` (unset: read the present path again), with any changed
        `ServeSettings`. No request fails. After a `UserError`, the old policy is still serving."""
        changes = options if path is None else {**options, "policy": os.fspath(path)}
        settings = ServeSettings.parse(self.settings.model_dump() | changes)
        policy = _load(settings)
        try:
            _deploy(policy, settings)
        except _ReplicaError:
            # Old replicas still answer, but Serve would replace a lost one with a broken one.
            _deploy(self.policy, self.settings)
            raise
        self.settings, self.policy = settings, policy


@contextmanager
def running_server(
    path: Location,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    metrics_port: int | None = None,
    **options: Any,
) -> Iterator[Server]:
    """Serve a policy inside the block. `options` are `ServeSettings`; port 0 takes a free one."""
    settings = ServeSettings.parse({"policy": os.fspath(path), **options})
    if not (token_digest() or settings.allow_anonymous or is_loopback(host)):
        raise UserError(
            f"--host {host} would let other machines ask for decisions. Set {TOKEN_VARIABLE} to "
            "a secret that clients send as a bearer token, or pass --allow-anonymous"
        )
    policy = _load(settings)
    port = _free_port(host, port, "--host or --port")
    private = not has_cluster()
    if metrics_port is not None:
        _check_metrics(metrics_port, private)
    # Twice the replicas, since old and new run together during a swap.
    cpus = 2 * (settings.max_replicas or settings.replicas) * settings.cpus_per_replica
    with ray_session(cpus, metrics_port=metrics_port), ExitStack() as stack:
        with ray_private.without_notices(), _explaining_deaths():
            stack.enter_context(_serve_started(host, port, private))
            _deploy(policy, settings)
        yield Server(host, port, settings, policy)


def serve(path: Location, host: str = "127.0.0.1", port: int = 8000, **options: Any) -> None:
    """`running_server` until Ctrl-C or SIGTERM, obeying `control.request_swap` meanwhile."""
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        server = stack.enter_context(running_server(path, host, port, **options))
        listener = stack.enter_context(control.listening(host, server.port))

        def announce() -> str:
            name, fingerprint = display(server.settings.policy), server.policy.fingerprint
            print(f"Serving {name} ({fingerprint}) at {server.url}", flush=True)
            return fingerprint

        def swap(location: str, allow_imports: bool) -> str:
            if allow_imports:
                allow_imports_from(Path.cwd())
            server.swap(location, allow_imports=allow_imports)
            return announce()

        announce()
        print(f"The routes are described at {server.url}/docs. Ctrl-C stops it.", flush=True)
        control.answer_swaps(listener, swap)


class _ReplicaError(UserError):
    """The policy loaded here, but not in a replica."""


@contextmanager
def _explaining_deaths() -> Iterator[None]:
    from ray.exceptions import RayActorError

    try:
        yield
    except RayActorError as error:
        raise UserError(f"Serve's controller or proxy {DIED}") from error


def _load(settings: ServeSettings) -> Policy:
    policy = Policy.load(local_copy(settings.policy), allow_imports=settings.allow_imports)
    if settings.log:
        log.check_folder(Path(settings.log))
    return policy


def _check_metrics(port: int, private: bool) -> None:
    if not private:
        raise UserError("a running Ray cluster has its own metrics port; leave out --metrics-port")
    if not has_token():
        raise UserError(
            "Ray's exporter answers only with Ray's token, so --metrics-port needs RAY_AUTH_TOKEN "
            "set to a secret that Prometheus also has"
        )
    _free_port("127.0.0.1", port, "--metrics-port")


@contextmanager
def _serve_started(host: str, port: int, private: bool) -> Iterator[None]:
    from ray import serve as ray_serve

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    if ray_serve.status().proxies:  # it would ignore our host and port
        raise UserError(
            "this Ray cluster already runs Serve; add the policy to its config as in "
            "cluster/serve.yaml, or unset RAY_ADDRESS to serve from this machine"
        )
    # On a busy machine, Serve would kill a proxy that is still importing.
    variables = PROXY_VARIABLES | {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}
    ray_serve.start(
        http_options={"host": host, "port": port, "request_timeout_s": TIMEOUT_SECONDS},
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
        controller_options={"runtime_env": {"env_vars": variables}},  # proxies inherit them
    )
    try:
        yield
    finally:
        ray_serve.delete(APPLICATION)  # lets open requests finish
        if private or ray_serve.status().applications:  # it ends with Ray, or others now use it
            ray_private.disconnect_serve()
        else:
            ray_serve.shutdown()


def _deploy(policy: Policy, settings: ServeSettings) -> None:
    from ray import serve as ray_serve

    from rllib_masked_trading.workflows.serve.app import bind

    try:
        require_resources([{"CPU": settings.cpus_per_replica}] * (settings.replicas + 1), "serving")
    except UserError:
        raise UserError(
            f"the Ray cluster lacks the CPUs for {settings.replicas} replicas and one more for a "
            f"swap, at {settings.cpus_per_replica:g} CPU each; lower replicas or cpus_per_replica"
        ) from None
    try:
        with _unseeded():
            ray_serve.run(bind(policy, settings), name=APPLICATION)
    except RuntimeError as error:
        # The error says only that the deployment failed. Its status ends with the reason.
        application = ray_serve.status().applications.get(APPLICATION)
        reasons = [d.message for d in application.deployments.values()] if application else []
        raise _ReplicaError(why_no_replica("\n".join([str(error), *reasons]))) from error


@contextmanager
def _unseeded() -> Iterator[None]:
    """Serve draws a deployment's version from `random`, which training seeds. With the version
    that it had, it would report success and keep the old replicas."""
    state = random.getstate()
    random.seed()
    try:
        yield
    finally:
        random.setstate(state)


def why_no_replica(status: str) -> str:
    """One line, from what Serve says of a deployment that failed."""
    if re.search(r"\b(ActorDied|ActorUnavailable|OutOfMemory)Error\b", status):
        return f"the replica's process {DIED}"
    return f"no replica could load the policy: {status.strip().splitlines()[-1]}"


def _free_port(host: str, port: int, option: str) -> int:
    """Serve would retry a port that is taken, and say why only in its logs."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port} ({error}); change {option}") from None
