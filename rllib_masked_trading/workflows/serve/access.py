"""Who may ask."""

import hmac
import ipaddress
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rllib_masked_trading.workflows.serve.settings import TOKEN_VARIABLE, digest

TOKEN = "masked_trading.token"  # in the scope, once it has matched: the log must leave it out
PUBLIC = ("/health", "/docs", "/openapi.json")  # a probe or a browser sends no token


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Access(NamedTuple):
    token_digest: bytes | None
    allow_anonymous: bool


class Guard:
    """ASGI middleware. It judges each connection, since a Serve config, which the application
    never sees, chooses the address to listen on, and by default that is every one."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        public = scope["path"].removeprefix(scope.get("root_path", "")) in PUBLIC
        if expected := self._access.token_digest:
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = hmac.compare_digest(digest(token.strip().encode()), expected)
            if matches:
                scope[TOKEN] = token.strip()
            if public or (matches and scheme.lower() == "bearer"):
                return None
            detail = f"send the server's {TOKEN_VARIABLE} as `Authorization: Bearer TOKEN`"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        # The connection's own end, which unlike the client's no header can change.
        host, _ = scope.get("server") or ("", None)
        if public or self._access.allow_anonymous or is_loopback(host):
            return None
        detail = (
            f"this server answers only its own machine; deploy it with {TOKEN_VARIABLE} set, or "
            "with allow_anonymous"
        )
        return JSONResponse({"detail": detail}, 403)
