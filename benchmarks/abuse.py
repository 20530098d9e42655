"""What happens under abuse: python -m benchmarks.abuse [disk unreadable store clients data]

Each case runs the real command, on its own files and its own servers on loopback. `disk` mounts a
small tmpfs in a namespace of its own, so it needs Linux and `unshare`.
"""

import argparse
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from benchmarks import loading
from benchmarks.common import table
from rllib_masked_trading.workflows.serve.settings import MAX_BODY_BYTES
from rllib_masked_trading.workflows.storage import checkpoints
from tests.s3 import s3_server
from tests.serving import fixed_policy, hourly

COMMAND = [sys.executable, "-m", "rllib_masked_trading"]
TRAIN = [*COMMAND, "train", "sp500", "--set", "algorithm.name=dqn", "--set", "run.steps=40000"]
STALLED = 400


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


def ending(done, folder):
    lines = [line for line in done.stderr.splitlines() if not line.startswith("sample:")]
    said = " ".join(lines).replace(f"{folder}/", "")
    return f"exit {done.returncode}, {len(lines)} line(s): `{said}`"


def disk(folder):
    """A replay buffer outgrows the disk. The run is then moved to a larger one."""
    small, moved = folder / "small", folder / "moved"
    small.mkdir()
    script = (
        'mount -t tmpfs -o size=5m none "$0" && "$@"; s=$?; cp -r "$0/run" "$0/../moved"; exit $s'
    )
    done = run("unshare", "-rm", "sh", "-c", script, small, *TRAIN, "--out", small / "run")
    assert done.returncode, "the run fitted on the disk"
    yield "a 5 MB disk fills up in mid-run", ending(done, small)
    steps = checkpoints.read_checkpoint(checkpoints.list_checkpoints(moved)[-1])["steps"]
    done = run(*TRAIN, "--out", moved, "--resume")
    yield "`--resume` with room", f"exit {done.returncode}, from a sound checkpoint at {steps:,}"


def unreadable(folder):
    assert not run(*TRAIN, "--out", folder / "run").returncode
    arrays = checkpoints.list_checkpoints(folder / "run")[-1] / checkpoints.ARRAYS
    yield "a checkpoint's mode", f"{arrays.stat().st_mode & 0o777:o}"
    arrays.chmod(0)
    # In a user namespace that maps nobody, even root is an ordinary user.
    done = run("unshare", "-U", *TRAIN, "--out", folder / "run", "--resume")
    yield "a checkpoint cannot be read", ending(done, folder)


def store(folder, seconds=20):
    began = []

    def refuse(method, path):
        if "checkpoints" in path and not began:
            began.append(time.monotonic())
        return bool(began) and time.monotonic() < began[0] + seconds

    with pytest.MonkeyPatch.context() as patch, s3_server(patch) as s3:
        s3.before_request = refuse
        done = run(*TRAIN, "--out", s3.uri("bucket/run"))
        whole = "test/summary.json" in s3.files("bucket/run")
    yield (
        f"S3 refuses all for {seconds} s from the first checkpoint",
        f"exit {done.returncode} after {done.stderr.count('will try again')} warnings; the run is "
        f"{'whole' if whole else 'incomplete'}",
    )


def clients(folder):
    fixed_policy([0, 0, 0, 1, 0]).save(folder / "policy")
    serve = [*COMMAND, "serve", folder / "policy", "--port", "0"]
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(serve, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        line = next(line for line in server.stdout if line.startswith("Serving"))
        url, port = re.search(r"http://127\.0\.0\.1:(\d+)", line).group(0, 1)
        client = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))

        def upload(length):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
            head = f"POST /v1/act HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n"
            connection.sendall(head.encode() + b"{")
            return connection

        client.get("/health")
        began, stalled = time.monotonic(), [upload(100) for _ in range(STALLED)]
        answers = client.get("/health"), client.post("/v1/act", json={"bars": hourly(1, 1)})
        health, act = (f"{a.status_code} in {a.elapsed.total_seconds():.2f} s" for a in answers)
        statuses = {connection.recv(12)[9:].decode() for connection in stalled}
        yield (
            f"{STALLED} uploads stall after a byte",
            f"`/health` {health}, `/v1/act` {act}; all have {' or '.join(statuses)} after "
            f"{time.monotonic() - began:.0f} s",
        )
        status = upload(100 * MAX_BODY_BYTES).recv(12)[9:].decode()
        yield "an upload declares 800 MiB", f"{status} after its first byte"


def data(folder, bars=10_000_000):
    loading.write(folder, bars)
    peak = "import resource as r, subprocess as s, sys; code = s.call(sys.argv[1:]); "
    peak += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
    source = f"data.source={folder / 'bars.csv'}"
    began = time.monotonic()
    train = [*COMMAND, "train", "sp500", "--set", source, "--set", "run.steps=100000"]
    done = run(sys.executable, "-c", peak, *train, "--set=run.validations=2", "--out", folder / "r")
    yield (
        f"`train` on a CSV of {bars:,} bars",
        f"exit {done.returncode} in {time.monotonic() - began:.0f} s, with a peak of "
        f"{int(done.stdout.split()[-1]) / 1e6:.1f} GB",
    )


def rows(cases):
    for case in cases:
        folder = Path(tempfile.mkdtemp(prefix="abuse-"))
        try:
            yield from case(folder)
        finally:
            shutil.rmtree(folder)


def main():
    cases = {case.__name__: case for case in (disk, unreadable, store, clients, data)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    table(
        ["case", "what happened"], rows(cases[name] for name in parser.parse_args().cases or cases)
    )


if __name__ == "__main__":
    main()
