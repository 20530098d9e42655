"""Run a command as a job on a Ray cluster, and bring its results back."""

import json
import re
import secrets
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import remove_folder, write_file
from rllib_masked_trading.plugin.ray_private import PACKAGE_PREFIX
from rllib_masked_trading.workflows.storage.folders import display, is_empty, output_folder
from rllib_masked_trading.workflows.storage.mirror import download
from rllib_masked_trading.workflows.submit import entrypoint
from rllib_masked_trading.workflows.submit.bundle import (
    job_archive,
    package_archive,
    parse_command,
    private_arguments,
)
from rllib_masked_trading.workflows.submit.jobs import JobDetails, JobsClient, UnreachableError

_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
_OUTAGE_SECONDS = 60  # for which a followed job may be out of reach
_STOP_SECONDS = 60  # that `ray job stop` leaves for a last checkpoint; Ray's default is 3
_LOG_BYTES_A_SECOND = 100_000  # each look fetches the whole log, so long ones get fewer looks
_JOB_NOTE = ".job"  # names the job whose results may still replace what is in a folder
_CLUSTER_PREFIX = re.compile(
    rf"/[^\s\"'<>]{{0,500}}/{PACKAGE_PREFIX}\w+/{entrypoint.DATA}(?=/)".encode()
)


def submit(address: str, arguments: Sequence[str], wait: bool = True) -> int:
    """Run `train`, `tune` or `walk-forward` on the cluster whose dashboard is at `address`.

    Returns the job's exit status, or 0 once it is accepted if not `wait`. A plain `--out` is a
    folder on this machine, filled when the job ends. A URI is written by the cluster.
    """
    command = parse_command(arguments)
    client = JobsClient(address)
    job = f"{command.name}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    out = command.out or f"runs/{job}"
    is_uri = "://" in out

    with nullcontext() if is_uri else output_folder(out, resume=command.resume) as folder:
        local = folder.path if folder else None
        archive = job_archive(command, local)
        client.check_version()
        # -P: a checkout in the folder where the node was started must not replace the package.
        line = f"python -P -m {entrypoint.__name__} {job}"
        if private := private_arguments(command):
            # The name is shown, and a hash of a short password would give it away.
            line += " " + client.upload(json.dumps(private).encode(), secrets.token_hex(16))
        client.start(
            job,
            entrypoint=line,
            runtime_env={
                # Not a working_dir: each node deletes and unpacks that again, which pulls it from
                # under the job when two nodes share a disk.
                "py_modules": [client.upload(package_archive()), client.upload(archive)],
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)},
            },
            metadata={
                "command": f"{command.name} {display(command.file or str(command.start_from))}",
                "uri": display(out) * is_uri,
            },
        )
        if local:
            write_file(local / _JOB_NOTE, job.encode())
        later = _instructions(client.address, job, out)
        print(f"Submitted {job}.\n{later}", flush=True)
        if not wait:
            return 0
        try:
            details = _follow(client, job, out)
            fetched = local is not None and _download(client, details, local)
        except KeyboardInterrupt:
            print(f"\nThe job stays on the cluster.\n{later}", file=sys.stderr)
            return 130
        except UnreachableError as error:
            raise UserError(f"lost touch with the job: {error}\n{later}") from None

    if fetched or (is_uri and details["status"] == "SUCCEEDED"):
        print(f"The results are in {display(out)}")
    if local:
        (local / _JOB_NOTE).unlink(missing_ok=True)
        if not (command.out or fetched):
            local.rmdir()
    return _exit_status(details)


def fetch(address: str, job: str, out: str | Path | None = None) -> Path:
    """Copy what `job` has written so far into `out`, which is `runs/JOB` by default.

    `out` must be empty, or be waiting for this job: submitted for it, or fetched into mid-run.
    """
    if "://" in str(out):
        raise UserError(f"fetch copies to a folder on this machine, not to {display(str(out))}")
    client = JobsClient(address)
    details = client.details(job)
    metadata = details.get("metadata") or {}
    if "uri" not in metadata:
        raise UserError(f"{job} was not sent by `masked-trading submit`, so it has no results")
    if metadata["uri"]:
        raise UserError(f"{job} writes to {metadata['uri']}; read the results from there")

    job = details["submission_id"]
    path = Path(out or f"runs/{job}").expanduser()
    note = path / _JOB_NOTE
    is_own = note.is_file() and note.read_text() == job
    if not is_own and path.is_dir() and not is_empty(path):
        raise UserError(f"{path} is not empty, and is not waiting for {job}. Choose another --out")
    with output_folder(path, resume=True) as folder:
        if not _download(client, details, folder.path):
            raise UserError(f"{job} has written nothing; its status is {details['status']}")
        if details["status"] in _ENDED:
            note.unlink(missing_ok=True)
        else:
            write_file(note, job.encode())
    if details["status"] != "SUCCEEDED":
        print(f"The job is {details['status']}, so these results are partial.", file=sys.stderr)
    return path


def _instructions(address: str, job: str, out: str) -> str:
    where = ["--address", address]
    results = shlex.join(["masked-trading", "fetch", *where, job, "--out", out])
    lines = {
        "status": shlex.join(["ray", "job", "status", *where, job]),
        "log": shlex.join(["ray", "job", "logs", "--follow", *where, job]),
        "stop": shlex.join(["ray", "job", "stop", *where, job]),
        "results": display(out) if "://" in out else results,
    }
    return "\n".join(f"  {label + ':':9}{line}" for label, line in lines.items())


def _follow(client: JobsClient, job: str, out: str) -> JobDetails:
    """Print the job's log as it grows, and return the job's details when it has ended."""
    printed, heard_at = 0, time.monotonic()
    while True:
        try:
            details = client.details(job)  # before the log, or the last lines could be missed
            log = client.log(job)
        except UnreachableError:
            if time.monotonic() - heard_at > _OUTAGE_SECONDS:
                raise
        else:
            print(_in_own_paths(log[printed:], job, out), end="", flush=True)
            printed, heard_at = max(printed, len(log)), time.monotonic()
            if details["status"] in _ENDED:
                return details
        time.sleep(0.5 + printed / _LOG_BYTES_A_SECOND)


def _in_own_paths(log: str, job: str, out: str) -> str:
    results = rf"/\S*/{re.escape(entrypoint.results_folder(job))}"
    return re.sub(results, lambda _: out, _CLUSTER_PREFIX.sub(b"", log.encode()).decode())


def _exit_status(details: JobDetails) -> int:
    status = details.get("driver_exit_code")
    if details["status"] == "SUCCEEDED":
        return 0
    if status is None:  # Ray ended it, so the cause is not in the log
        print(f"The job is {details['status']}: {details.get('message')}", file=sys.stderr)
        return 1
    return 128 - status if status < 0 else status


def _download(client: JobsClient, details: JobDetails, out: Path) -> bool:
    """False if the job wrote nothing. `out` changes only once everything has arrived."""
    node = details.get("driver_node_id")
    source = entrypoint.results_folder(details["submission_id"])
    if not node:
        return False
    with tempfile.TemporaryDirectory(dir=out, prefix=".fetching-") as name:
        arrived = Path(name)
        try:
            download(
                lambda: client.list_files(node, source),
                lambda file: client.read_file(node, f"{source}/{file}"),
                arrived,
            )
        except OSError as error:
            raise UserError(f"cannot fetch the results: {error}. Try `fetch` again") from None
        # So that `backtest`, `--resume` and the notes name the data where it is on this machine.
        patterns = ("*.yaml", "policy.json", "summary.json", "about.json", "report.html")
        for path in (path for pattern in patterns for path in arrived.rglob(pattern)):
            path.write_bytes(_CLUSTER_PREFIX.sub(b"", path.read_bytes()))
        entries = list(arrived.iterdir())
        for entry in entries:
            if entry.is_dir():
                remove_folder(out / entry.name)
            shutil.move(entry, out / entry.name)
    return bool(entries)
