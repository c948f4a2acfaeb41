"""Who may use the server. Any web page can make a browser send requests to 127.0.0.1, even under a name of its own."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_kimi.server.errors import Problem


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    api_key: str | None
    local: bool  # whether it listens on this machine alone. Otherwise the key protects it, under any name
    hosts: Collection[str]
    origins: Collection[str]


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._refusal(scope) if scope["type"] == "http" else None
        await (problem.response() if problem else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Problem | None:
        access, headers = self._access, Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        name = re.sub(r":\d+$", "", host).lower()
        if access.local and not is_loopback(name) and name not in access.hosts:
            return Problem(f"The Host {name!r} is not allowed. Use 127.0.0.1, or give --allow-host.", status=403)
        own = access.local and origin == f"http://{host}"
        if origin is not None and not own and origin not in access.origins and "*" not in access.origins:
            return Problem(f"The Origin {origin!r} is not allowed. Give the server --allow-origin.", status=403)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if access.api_key is None or scope["path"] == "/health":
            return None
        if scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), access.api_key.encode()):
            return None
        message = "The API key is missing or wrong. Send the server's --api-key as a Bearer token."
        return Problem(message, status=401, code="invalid_api_key")
