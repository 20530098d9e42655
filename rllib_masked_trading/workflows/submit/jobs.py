"""A client of the Ray Jobs REST API.

Ray's own client has no timeouts, and lets `RAY_ADDRESS` override the address that it is given.
"""

import hashlib
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

import requests

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.plugin.ray_private import PACKAGE_PREFIX
from rllib_masked_trading.workflows.storage.folders import display
from rllib_masked_trading.workflows.storage.mirror import Name, visible

_TIMEOUT = (10, 120)  # seconds to connect, and of silence
_FIND_ADDRESS = "Give the URL of the cluster's dashboard, such as http://127.0.0.1:8265"
_FIND_TOKEN = "Put the cluster's token in RAY_AUTH_TOKEN (`ray get-auth-token` on its head node)"


class UnreachableError(UserError):
    """The cluster did not answer, which may pass."""


class JobDetails(TypedDict):
    """The part of the cluster's answer that is read here."""

    submission_id: str
    status: str
    message: str | None
    metadata: dict[str, str] | None
    driver_node_id: str | None
    driver_exit_code: int | None


class JobsClient:
    def __init__(self, address: str) -> None:
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        parts = re.fullmatch(r"https?://([\w.-]+|\[[\w:]+\])(:\d+)?(/[^\s?#]*)?", self.address)
        if not parts:
            raise UserError(
                f"{display(self.address)!r} is not an address for jobs, which is an HTTP URL "
                f"with no password or options. {_FIND_ADDRESS}"
            )
        self._token = _read_token()
        self._session = requests.Session()
        self._session.auth = self._authorize
        # A forwarded port is on this machine: a proxy could not reach it, and would see the token.
        self._session.trust_env = parts[1] not in ("localhost", "127.0.0.1", "[::1]")

    def check_version(self) -> None:
        """The package is sent without its dependencies, so it runs on the cluster's own Ray."""
        try:
            theirs = str(self._request("GET", "/api/version").json()["ray_version"])
        except (FileNotFoundError, requests.JSONDecodeError, KeyError, TypeError):
            raise UserError(f"{self.address} is not a Ray cluster. {_FIND_ADDRESS}") from None
        ours = version("ray")
        if theirs.split(".")[:2] != ours.split(".")[:2]:
            raise UserError(
                f"the cluster runs Ray {theirs}, and this package needs Ray {ours}. Start the "
                "cluster with that version, as cluster/Dockerfile does"
            )

    def upload(self, content: bytes, name: str | None = None) -> str:
        """Put it in the head's memory, unless it is there, and return its URI.

        Ray writes it to a disk only for a job whose `runtime_env` names it. Otherwise Ray deletes
        it ten minutes after the GET. The name is by default a hash of the content.
        """
        name = f"{PACKAGE_PREFIX}{name or hashlib.sha256(content).hexdigest()[:32]}.zip"
        try:
            self._request("GET", f"/api/packages/gcs/{name}")
        except FileNotFoundError:
            self._request("PUT", f"/api/packages/gcs/{name}", data=content)
        return f"gcs://{name}"

    def start(self, job: str, **fields: Any) -> None:
        self._request("POST", "/api/jobs/", json={"submission_id": job, **fields})

    def details(self, job: str) -> JobDetails:
        try:
            return self._request("GET", f"/api/jobs/{quote(job, safe='')}").json()
        except FileNotFoundError:
            raise UserError(
                f"{self.address} has no job {job!r}; `ray job list` shows those that it has"
            ) from None

    def log(self, job: str) -> str:
        return self._request("GET", f"/api/jobs/{job}/logs").json()["logs"]

    def list_files(self, node: str, folder: str) -> list[Name]:
        """The files below `folder` in a node's log folder, all of which the dashboard serves."""
        reply = self._request(
            "GET", "/api/v0/logs", params={"node_id": node, "glob": f"{folder}/**/*"}
        )
        paths = (path for group in reply.json()["data"]["result"].values() for path in group)
        return visible(Name(path).relative_to(folder) for path in paths if not path.endswith("/"))

    def read_file(self, node: str, path: str) -> bytes:
        query = {"node_id": node, "filename": path, "lines": -1}
        return self._request("GET", "/api/v0/logs/file", params=query).content

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _request(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            reply = self._session.request(method, self.address + path, timeout=_TIMEOUT, **options)
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            raise UnreachableError(
                f"no Ray cluster answers at {self.address} ({cause!s:.200}). {_FIND_ADDRESS}"
            ) from None
        if reply.ok:
            return reply
        if reply.status_code in (401, 403):
            raise UserError(self._refusal(reply.status_code))
        if reply.status_code == 404 or "A file is not found" in reply.text:
            raise FileNotFoundError(path)
        kind = UnreachableError if reply.status_code >= 500 else UserError
        raise kind(f"{self.address} answered {reply.status_code}: {reply.text.strip()[-500:]}")

    def _refusal(self, status: int) -> str:
        if not self._token:
            return f"{self.address} needs a token. {_FIND_TOKEN}"
        if status == 401:
            return (
                f"{self.address} refused a token, as a cluster without authentication does. If it "
                "is one, set RAY_AUTH_MODE=disabled"
            )
        return f"{self.address} refused the token. {_FIND_TOKEN}"


def _read_token() -> str:
    """From the places where Ray looks, in its order."""
    if os.environ.get("RAY_AUTH_MODE") == "disabled":
        return ""
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip()
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    path = Path(named or "~/.ray/auth_token").expanduser()
    if not token and (named or path.exists()):
        try:
            token = path.read_text(errors="replace").strip()
        except OSError as error:
            raise UserError(f"cannot read the token in {path}: {error.strerror}") from None
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"the Ray token is not one line of plain text. {_FIND_TOKEN}")
    return token
