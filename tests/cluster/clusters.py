"""Ray clusters for tests: three hosts in namespaces, or workflows.local_cluster."""

import ctypes
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.processes import closed_port, descendants, is_alive, psutil, wait_for

HERE = Path(__file__).parent
UNSHARE = [
    "unshare",
    "--net",
    "--mount",
    "--uts",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
CPUS = {"head": 1, "first": 2, "second": 2}  # so that a second process must leave the head
# Each host has its own name, which resolves to nothing, and its own disk in place of $FOLDER.
HOST = """
set -e
hostname "$1"; ip link set lo up; shift
mount -t tmpfs disk "$FOLDER"; mount -t tmpfs memory /dev/shm; cd "$FOLDER"
echo '{}' >ray_bootstrap_config.yaml
echo made; read
"$@" >&2 || { head -n 20 ray/session_latest/logs/raylet.err >&2; exit 1; }
echo started; read
"""
# `ray start`. Only the head needs the services that take most of a node's time to start. A node
# gives up on them after 15 s, and Linux shares out a busy CPU by session, so each gets its own.
RAY_START = """
import contextlib, functools, subprocess, sys
from ray.scripts.scripts import main
from rllib_masked_trading.plugin import ray_private
lean = ray_private.without_idle_services(logs=False, metrics=False)
popen = functools.partial(subprocess.Popen, start_new_session=True)
with ray_private.launching_with(popen), contextlib.nullcontext() if "--head" in sys.argv else lean:
    main()
"""


def why_no_namespaces():
    trial = "ip link add name one type veth peer name two && ip link add name hub type bridge"
    try:
        subprocess.run([*UNSHARE, "sh", "-c", trial], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"network namespaces cannot be made here: {getattr(error, 'stderr', error)}"
    return None


def with_checkouts_cache():
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(HERE)]
    own = {"PYTHONPATH": os.pathsep.join(paths)}
    own["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"NUMBA_CACHE_LOCATOR_CLASSES": "checkout_cache.Locator", **os.environ, **own}


class TwoNodes:
    """They share the test's address and disk."""

    def __init__(self, address, raylet):
        self.address, self._raylet = address, raylet

    def disks(self):
        return [Path("/")]

    def lose_host(self, notes):
        for process in [psutil.Process(self._raylet), *descendants(self._raylet)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def two_nodes(folder):
    options = ["--port", str(closed_port()), "--head-cpus=1", "--worker-cpus=2"]
    command = [sys.executable, "-m", "rllib_masked_trading.workflows.local_cluster", *options]
    output = {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=with_checkouts_cache(), **output) as script:
        try:
            lines = [script.stdout.readline().split() for _ in range(4)]
            assert lines[3][:1] == ["Ready."]
            yield TwoNodes(lines[0][-1], int(lines[2][-1]))
            processes = descendants(script.pid)
        finally:
            script.terminate()
    wait_for(lambda: not any(map(is_alive, processes)), 20)


class ThreeHosts:
    """Veth pairs join them at a bridge in the head. None has a route to anywhere else."""

    def __init__(self, address, pids):
        self.address, self._pids = address, pids

    def disks(self):
        return [Path(f"/proc/{pid}/root") for pid in self._pids.values()]

    def lose_host(self, notes):
        """Pull the cable of a host that has written in `notes`. Its processes live on."""
        busy = (n for n, disk in zip(self._pids, self.disks(), strict=True) if listed(disk, notes))
        name = next(name for name in busy if name != "head")
        _ip(self._pids["head"], f"link set to-{name} down")
        del self._pids[name]


def listed(disk, folder):
    return list((disk / folder.relative_to("/")).glob("*"))


@contextmanager
def three_hosts(folder, shared_port):
    """The test's own network is left alone: tunnels lead to the dashboard, and back from the head
    to `shared_port`."""
    variables = with_checkouts_cache() | dict.fromkeys(
        ("FOLDER", "HOME", "TMPDIR", "RAY_TMPDIR"), str(folder)
    )
    variables |= {"RAY_USAGE_STATS_REPORT_URL": "nowhere", "no_proxy": "*"}
    variables |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    variables |= {  # a host that is cut off is given up after about 12 s, and not after a minute
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_timeout_ms": "2000",
        "RAY_health_check_failure_threshold": "4",
    }
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_ADDRESS"):
        variables.pop(name, None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        hosts = {}
        for number, (name, cpus) in enumerate(CPUS.items(), 1):
            role = "--head" if name == "head" else "--address=10.9.0.1:6379"
            command = [*UNSHARE, "bash", "-c", HOST, "host", name, sys.executable, "-c", RAY_START]
            command += ["start", role, f"--node-ip-address=10.9.0.{number}", f"--num-cpus={cpus}"]
            command += ["--object-store-memory=200000000", "--include-log-monitor=false"]
            command += ["--disable-usage-stats"]
            host = hosts[name] = stack.enter_context(
                subprocess.Popen(command, env=variables, **pipes)
            )
            stack.callback(host.kill)  # which ends every process of that host
            assert host.stdout.readline() == "made\n"
            head = hosts["head"].pid
            if name == "head":
                _ip(head, "link add name eth0 type bridge")
            else:
                _ip(head, f"link add name to-{name} type veth peer name eth0 netns {host.pid}")
                _ip(head, f"link set to-{name} master eth0 up")
            _ip(host.pid, f"address add 10.9.0.{number}/24 dev eth0")
            _ip(host.pid, "link set eth0 up")
        for group in (["head"], [*hosts][1:]):
            for name in group:
                print(file=hosts[name].stdin, flush=True)
            assert all(hosts[name].stdout.readline() == "started\n" for name in group)
        port = closed_port()
        stack.enter_context(_tunnel((None, port), (head, 8265)))
        stack.enter_context(_tunnel((head, shared_port), (None, shared_port)))
        yield ThreeHosts(f"http://127.0.0.1:{port}", {n: host.pid for n, host in hosts.items()})


def _ip(pid, command):
    subprocess.run(["nsenter", f"--target={pid}", "--net", "ip", *command.split()], check=True)


def _socket_of(pid):
    """A socket stays in the network in which it was made, so only a spare thread need go there."""

    def make():
        with open(f"/proc/{pid}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        return socket.socket()

    with ThreadPoolExecutor(1) as spare:
        return spare.submit(make if pid else socket.socket).result()


@contextmanager
def _tunnel(near, far):
    """As `ssh -L`. Each end is a loopback port, in the network of a process or in the test's."""

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay(ours):
        with ours, _socket_of(far[0]) as theirs, suppress(OSError):
            theirs.connect(("127.0.0.1", far[1]))
            threading.Thread(target=pump, args=(ours, theirs), daemon=True).start()
            pump(theirs, ours)
            ours.shutdown(socket.SHUT_RDWR)

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()

    with _socket_of(near[0]) as listener:
        listener.bind(("127.0.0.1", near[1]))
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)
