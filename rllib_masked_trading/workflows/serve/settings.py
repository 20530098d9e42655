"""How a policy is served, and the limits that a server keeps."""

import hashlib
import os
from typing import Self

from pydantic import Field, field_validator, model_validator

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.request.freshness import Freshness
from rllib_masked_trading.workflows.storage.folders import is_remote, local_path

TOKEN_VARIABLE = "MASKED_TRADING_TOKEN"
MIN_TOKEN_LENGTH = 16

ACT, BATCH, BOOK, OBSERVATION = "/v1/act", "/v1/act/batch", "/v1/book", "/v1/observation"
MAX_BODY_BYTES = 8 << 20
BODY_SECONDS = 5  # for a body to arrive, and more as it does:
SLOWEST_BYTES_A_SECOND = 256 << 10
MAX_HELD_BYTES = 256 << 20  # of all open requests at one proxy; beyond it, only small ones get in
SMALL_BODY_BYTES = 64 << 10
MAX_REQUESTS = 1000  # in one body of the many-symbol route
MAX_ONGOING = 32  # requests in one replica, and so in one batch
TIMEOUT_SECONDS = 30


class ServeSettings(Freshness):
    policy: str = Field(min_length=1)
    """A policy folder, a run or a sweep: a local path, or a URI such as `s3://bucket/run`."""
    allow_imports: bool = False
    """Let the policy's mask function and network class be imported and run."""
    allow_anonymous: bool = False
    """Answer other machines without a token."""
    replicas: int = Field(1, ge=1, le=1000)
    """Copies of the policy; with `max_replicas`, the fewest."""
    max_replicas: int | None = Field(None, ge=1, le=1000)
    """Add replicas under load, up to this many."""
    cpus_per_replica: float = Field(1, ge=0)
    """What each replica reserves in the cluster."""
    max_queued: int = Field(256, ge=1)
    """Requests that may wait for a replica, at each proxy. The next gets a 503."""
    log: str | None = Field(None, min_length=1)
    """A folder, on the machine of each replica, in which to log every request and its answer."""

    @field_validator("log", mode="before")
    @classmethod
    def _absolute(cls, log: object) -> object:
        """A replica has a working directory of its own."""
        if not (log and isinstance(log, str | os.PathLike)):
            return log
        if is_remote(os.fspath(log)):
            raise ValueError("give a folder on a disk, and not a URI")
        return str(local_path(os.fspath(log)).absolute())

    @property
    def freshness(self) -> Freshness:
        return Freshness.parse(self.model_dump(include=set(Freshness.model_fields)))

    @model_validator(mode="after")
    def _room_to_scale(self) -> Self:
        if self.max_replicas and self.max_replicas < self.replicas:
            raise ValueError("max_replicas is below replicas; raise it, or leave it out")
        return self


def digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()


def token_digest() -> bytes | None:
    """Of the environment's token. Ray stores and shows a replica's arguments, so it gets this."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()  # a secret from a file ends in a newline
    if token and (len(token) < MIN_TOKEN_LENGTH or not token.isascii()):
        raise UserError(
            f"{TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} ASCII characters; make one "
            "with `openssl rand -hex 32`"
        )
    return digest(token.encode()) if token else None
