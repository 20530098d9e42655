"""What a submitted job runs on the cluster: `python -P -m ...entrypoint JOB [UPLOAD]`."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.workflows.cluster import ray_session

# In a job's folder, which other jobs with the same inputs share and none may write in:
ARGUMENTS = "arguments.json"  # not on the command line, where a shell and `ray job list` see them
DATA = "submitted-data"  # followed by each file's absolute path on the user's machine
EARLIER_RUN = "earlier-run"  # what `--resume` goes on from
STARTING_POLICY = "starting-policy"  # that of a local `--from`

_EXPIRED = "the job started too late to find the credentials of its URIs; submit it again"


def results_folder(job: str) -> str:
    """Relative to the head node's log folder: the one place from which Ray serves files."""
    return f"masked-trading/{job}"


def main(job: str, upload: str | None = None) -> None:
    """`upload` holds the arguments that have credentials in them."""
    from rllib_masked_trading.plugin.distributed.rendezvous import session_folder  # imports Ray

    os.chdir(next(folder for folder in sys.path if Path(folder, ARGUMENTS).is_file()))
    request = json.loads(Path(ARGUMENTS).read_text())
    arguments = request["arguments"]
    with ray_session():
        if upload:
            arguments += json.loads(ray_private.take_upload(upload) or _fail(_EXPIRED))
        if request["keep_results"]:
            out = session_folder() / "logs" / results_folder(job)
            if Path(EARLIER_RUN).exists():
                shutil.copytree(EARLIER_RUN, out)
            arguments.append(f"--out={out}")
        sys.argv[1:] = arguments
        try:
            runpy.run_module("rllib_masked_trading", run_name="__main__")
        except ModuleNotFoundError as error:
            _fail(
                f"the cluster lacks the Python module {error.name}. Install it on every node; "
                "cluster/Dockerfile builds an image with this package's dependencies"
            )


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main(*sys.argv[1:])
