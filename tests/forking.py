"""Ray's workers, forked from a process that has already imported torch, RLlib and this package.

Those imports take an actor many times as long as most tests then use it. The raylet runs this file
in place of Ray's `setup_worker.py`, and it stands in for the forked worker: when either dies, so
does the other. A Ray that a test starts in another process has ordinary workers, which have to find
and import the package, as has any Ray with `--cold-workers`.
"""

import fcntl
import gc
import hashlib
import importlib.util
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager

FOLDER, OWNER = "FORKING_FOLDER", "FORKING_OWNER"
PRELOADED = (
    *("pandas", "pyarrow.parquet", "torch._dynamo", "numba", "optuna", "fastapi", "safetensors"),
    *("ray.serve", "ray.tune", "ray.rllib.algorithms.ppo", "ray.rllib.algorithms.dqn"),
    "scipy.signal",
    "rllib_masked_trading.plugin.stock.config",
    "rllib_masked_trading.plugin.rllib.algorithms",
    "rllib_masked_trading.workflows.sweep.trainable",
    "rllib_masked_trading.workflows.serve.server",
)
# A library reads its variables when it is imported, so each set of these has a server of its own.
READ_ON_IMPORT = ("RAY_", "RLLIB_", "NUMBA_", "OMP_", "TORCH", "PYTHON", "CUDA_")
READ_LATER = (
    *("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_AUTH_TOKEN", "RAY_NODE_ID", "RAY_CLUSTER_ID"),
    *("RAY_CHDIR_TO_TRIAL_DIR", "PYTHONBREAKPOINT", "TORCHINDUCTOR_CACHE_DIR"),
)
CONTEXT = "--serialized-runtime-env-context="


@contextmanager
def forked_workers(patch):
    """For each Ray that this process starts inside the block."""
    from ray._private import parameter

    update = parameter.RayParams.update_if_absent

    def with_this_file(self, **defaults):
        if "setup_worker_path" in defaults:
            defaults["setup_worker_path"] = __file__
        update(self, **defaults)

    with tempfile.TemporaryDirectory(prefix="forking-") as folder:
        if FOLDER not in os.environ:  # xdist's processes share the servers of the first
            patch.setenv(FOLDER, folder)
            patch.setenv(OWNER, str(os.getpid()))
        patch.setattr(parameter.RayParams, "update_if_absent", with_this_file)
        yield


def stand_in(arguments):
    contexts = (json.loads(a.removeprefix(CONTEXT)) for a in arguments if a.startswith(CONTEXT))
    context = next(contexts, {})
    variables = context.pop("env_vars", {})
    plain = context.pop("py_executable", sys.executable) == sys.executable
    if not plain or any(context.values()) or not arguments[0].endswith("default_worker.py"):
        original = os.path.join(importlib.util.find_spec("ray").origin, "../_private/workers")
        script = os.path.normpath(os.path.join(original, "setup_worker.py"))
        os.execv(sys.executable, [sys.executable, script, *arguments])
    os.environ.update(variables)
    arguments = [a for a in arguments if not a.startswith((CONTEXT, "--language="))]
    with connect() as connection:
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        connection.recv(1)  # until the worker's end closes


def connect():
    environment = {name: value for name, value in os.environ.items() if name not in READ_LATER}
    early = sorted(item for item in environment.items() if item[0].startswith(READ_ON_IMPORT))
    address = os.path.join(os.environ[FOLDER], hashlib.sha256(repr(early).encode()).hexdigest()[:9])
    with open(f"{address}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(address):
            with socket.create_server(address, family=socket.AF_UNIX) as listener:
                command = [sys.executable, __file__, "--serve"]
                subprocess.run(command, stdin=listener, env=environment, check=True)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def serve():
    """Returns only in a new worker, with its connection to its stand-in."""
    os.setsid()
    if os.fork():  # no descendant of the Ray that first needed it, since it outlives that
        os._exit(0)
    owner, listener = os.pidfd_open(int(os.environ[OWNER])), socket.socket(fileno=os.dup(0))
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    sys.modules["numba"].njit(lambda: 0)()  # Numba loads most of itself at the first call
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while owner not in select.select([owner, listener], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def work(connection):
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    sys.argv, environment, folder = json.loads(connection.makefile().readline())
    os.setsid()
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)  # sent when the other end closes
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()  # or all workers would draw alike
    sys.modules["torch"].seed()
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.path[0] == os.path.dirname(__file__):
        del sys.path[0]
    if sys.argv[1] == "--serve":
        work(serve())
    else:
        stand_in(sys.argv[1:])
