"""Takes in a request's whole body before the request may wait for a replica.

Serve gives a request one of a replica's places as soon as its headers arrive, so a few dozen
stalled uploads would hold them all. This runs in Serve's proxy, where waiting costs only a socket.
A replica runs it too, for a Serve that was started without `PROXY_VARIABLES`.
"""

import asyncio

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rllib_masked_trading.workflows.serve.settings import (
    BODY_SECONDS,
    MAX_BODY_BYTES,
    MAX_HELD_BYTES,
    SLOWEST_BYTES_A_SECOND,
    SMALL_BODY_BYTES,
)

PROXY_VARIABLES = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.proxy_middleware"}
_TAKEN = "masked_trading.taken"  # in the scope, which no client can write to

TOO_LARGE = f"the body is over {MAX_BODY_BYTES >> 20} MiB; send less at once"
TOO_SLOW = (
    f"the body came too slowly: it may take {BODY_SECONDS} s, and 1 s more for each "
    f"{SLOWEST_BYTES_A_SECOND >> 10} KiB"
)
TOO_MANY = "the server holds too many large bodies; ask again"


def proxy_middleware() -> list[Middleware]:
    return [Middleware(Intake)]


class Intake:
    """ASGI middleware. It passes over all but a POST under /v1/, since a proxy may be shared."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held = 0  # bytes, of the requests that are not answered yet

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or "/v1/" not in scope["path"] or _TAKEN in scope:
            await self._app(scope, receive, send)
            return
        body = bytearray()
        try:
            if refusal := await self._fill(body, scope, receive):
                await refusal(scope, receive, send)
                return
            whole: list[Message] = [{"type": "http.request", "body": bytes(body)}]

            async def replay() -> Message:
                return whole.pop() if whole else await receive()

            await self._app({**scope, _TAKEN: True}, replay, send)
        finally:
            self._held -= len(body)

    async def _fill(self, body: bytearray, scope: Scope, receive: Receive) -> JSONResponse | None:
        """Returns the answer to a request that goes no further."""
        if int(Headers(scope=scope).get("content-length", 0)) > MAX_BODY_BYTES:
            return _refusal(413, TOO_LARGE)
        deadline, more = asyncio.get_running_loop().time() + BODY_SECONDS, True
        while more:
            try:
                async with asyncio.timeout_at(deadline + len(body) / SLOWEST_BYTES_A_SECOND):
                    message = await receive()
            except TimeoutError:
                return _refusal(408, TOO_SLOW, {"Connection": "close"})
            if message["type"] == "http.disconnect":
                return _refusal(400, "the body ended early")
            chunk, more = message.get("body", b""), message.get("more_body", False)
            body += chunk
            self._held += len(chunk)
            if len(body) > MAX_BODY_BYTES:  # a chunked body declares no length
                return _refusal(413, TOO_LARGE)
            if self._held > MAX_HELD_BYTES and len(body) > SMALL_BODY_BYTES:
                return _refusal(503, TOO_MANY, {"Retry-After": "1"})
        return None


def _refusal(status: int, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": detail}, status, headers)
