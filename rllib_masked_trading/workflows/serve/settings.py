"""How a policy is served, and the limits that a server keeps."""

import hashlib
import os
from typing import Self

from pydantic import Field, model_validator

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.settings import Section

TOKEN_VARIABLE = "MASKED_TRADING_TOKEN"
MIN_TOKEN_LENGTH = 16

MAX_BODY_BYTES = 8 << 20
BODY_SECONDS = 5  # for a body to arrive, and more as it does:
SLOWEST_BYTES_A_SECOND = 256 << 10
MAX_HELD_BYTES = 256 << 20  # of all open requests at one proxy; beyond it, only small ones get in
SMALL_BODY_BYTES = 64 << 10
MAX_REQUESTS = 1000  # in one body of the many-symbol route
MAX_ONGOING = 32  # requests in one replica, and so in one batch
TIMEOUT_SECONDS = 30


class ServeSettings(Section):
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
