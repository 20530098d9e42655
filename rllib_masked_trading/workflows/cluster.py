"""Join the user's Ray cluster, or run a private one that never leaves this machine."""

import logging
import math
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.workflows.storage.folders import display

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def ray_session(
    cpus: float | None = None, *, metrics_port: int | None = None, **options: Any
) -> Iterator[None]:
    """Be connected to Ray inside the block.

    A Ray that is already initialised, or the cluster in `RAY_ADDRESS` (which Ray sets in every
    job), is used as it is. Otherwise a private one runs for the length of the block, with at least
    `cpus` logical CPUs, Prometheus metrics on `metrics_port`, and `options` passed to `ray.init`.

    Signal handlers that the caller installed stay in force. Without one, SIGTERM raises
    `SystemExit`, so that `finally` blocks run.
    """
    with ExitStack() as stack:
        if not has_cluster():
            _start(stack, cpus, metrics_port, options)
        elif not _is_connected():
            _join(stack, os.environ["RAY_ADDRESS"])
        yield


def has_cluster() -> bool:
    """Whether `ray_session` will use the caller's Ray, and not start its own."""
    return _is_connected() or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def has_token() -> bool:
    """Whether the user has chosen Ray's."""
    return bool(os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"))


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _join(stack: ExitStack, address: str) -> None:
    _check_reachable(address)
    import ray

    stack.callback(ray.shutdown)
    try:
        _init(stack, address=address, **_QUIET)
    except Exception as error:  # a token or a version is wrong, or the head is too slow
        raise UserError(f"cannot join the Ray cluster at {address}: {_one_line(error)}") from None


def _check_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
    if address == "auto":
        return
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS is {display(address)}, but it must be the HOST:PORT of a head node. "
            "Unset it to run here, or use `masked-trading submit` to run on a remote cluster"
        )
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
    except (OSError, ValueError) as error:
        raise UserError(
            f"no Ray cluster answers at RAY_ADDRESS={address} ({error}). Give the HOST:PORT of a "
            "running head node, or unset it to run on this machine"
        ) from None


def _start(
    stack: ExitStack, cpus: float | None, metrics_port: int | None, options: dict[str, Any]
) -> None:
    with stack.enter_context(confined()) as starting:
        settings = {
            "address": "local",  # None would join whichever Ray last ran `ray start` here
            "num_cpus": max(math.ceil(cpus or 0), ray_private.cpu_count()),
            "include_dashboard": False,
            **ray_private.lean_init_options(metrics_port),
            **_QUIET,
            **options,
        }
        if not settings["include_dashboard"]:
            logs, metrics = settings["log_to_driver"], metrics_port is not None
            starting.enter_context(ray_private.without_idle_services(logs=logs, metrics=metrics))
        _init(stack, **settings)


@contextmanager
def confined() -> Iterator[ExitStack]:
    """Keep a Ray that is started in this block on this machine, and end it with the block.

    Start it inside `with` on the yielded value: that is when `HOME` is a private folder.
    """
    loopback = "lo" if sys.platform == "linux" else "lo0"
    variables = {
        ray_private.MULTI_NODE: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # a head can report that statistics are off
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if not has_token():
        variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)

    with ExitStack() as stack:
        stack.callback(ray_private.reload_environment)
        stack.enter_context(environment(variables))
        ray_private.reload_environment()

        # Without this file in its home, the head asks the cloud metadata addresses where it is.
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="masked-trading-home-"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        launcher = _Launcher(home)
        stack.callback(launcher.end_all)

        starting = stack.enter_context(ExitStack())
        starting.enter_context(_explaining_a_failed_start())
        starting.enter_context(environment({"HOME": home}))
        starting.enter_context(ray_private.launching_with(launcher))
        yield starting


@contextmanager
def _explaining_a_failed_start() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # for a timeout, Ray raises this very class
        raise OSError(
            f"Ray did not start: {_one_line(error)}. If this machine is busy or short of memory, "
            "free some and try again"
        ) from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")[:500]


class _Launcher:
    """Stands in for Ray's `Popen` while Ray starts, and ends all that Ray started."""

    # Ray's agents outlive a killed driver by a minute (see `benchmarks.processes`). This waits for
    # the driver's end of a pipe to close, then kills the process groups that were written to it.
    # No library in the driver can act after SIGKILL, and the kernel's parent-death signal reaches
    # only direct children.
    _WATCHDOG = 'groups=$(cat); kill -9 $groups; rm -rf "$0"'

    def __init__(self, private_home: str) -> None:
        self._real_home = str(Path.home())
        self._started: list[subprocess.Popen] = []
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", self._WATCHDOG, private_home],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def __call__(
        self, command: list[str], *, env: dict[str, str], **options: Any
    ) -> subprocess.Popen:
        if Path(command[0]).name == "raylet":
            # Workers inherit this, and need it to find cloud credentials.
            env = {**env, "HOME": self._real_home}
        # A terminal, or `timeout`, signals the driver's whole process group, and the driver needs
        # its actors to save a checkpoint.
        process = subprocess.Popen(command, env=env, start_new_session=True, **options)
        self._started.append(process)
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.write(b"-%d\n" % process.pid)
        return process

    def end_all(self) -> None:
        """`ray.shutdown` alone leaves workers to notice by themselves, and a half-started Ray."""
        import psutil
        import ray

        processes = []
        for started in self._started:
            if started.poll() is None:
                with suppress(psutil.Error):
                    parent = psutil.Process(started.pid)
                    processes += [parent, *parent.children(recursive=True)]
        try:
            ray.shutdown()
        finally:
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            self._watchdog.communicate()
            for started in self._started:
                started.wait()


def _init(stack: ExitStack, **settings: Any) -> None:
    """`ray.init`, which would otherwise replace the caller's SIGTERM handler for good."""
    import ray

    handlers = stack.enter_context(restoring_handlers(signal.SIGTERM))
    ray.init(**settings)
    for number, handler in handlers.items():
        signal.signal(number, _exit if handler is signal.SIG_DFL else handler)


def _exit(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)


@contextmanager
def restoring_handlers(*numbers: int) -> Iterator[dict[int, Any]]:
    """Yield the handlers of these signals, and put them back. Only the main thread has any."""
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {n: signal.getsignal(n) or signal.SIG_DFL for n in numbers if in_main}
    try:
        yield handlers
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
