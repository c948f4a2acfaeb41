"""Access control: the API key, and the checks that keep web pages out.

Any page can make a browser send requests to 127.0.0.1, even under the page's own host name (DNS rebinding).
"""

import hmac
import ipaddress
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_kimi.errors import InputError
from mlx_kimi.server.errors import ApiError

_DEFAULT_PORTS = {"http": 80, "https": 443}  # which a browser leaves out of an origin


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


def _split(address: str, flag: str) -> tuple[str, str, int | None]:
    """Returns the scheme, the host as a browser would send it, and the port of an address as people type it."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host = (url.hostname or "").encode("idna").decode()
        if not re.fullmatch(r"[\w.:-]+", host) or url.path.strip("/") not in ("", "v1"):
            raise ValueError
        return url.scheme, f"[{host}]" if ":" in host else host, url.port
    except ValueError as error:
        raise InputError(
            f"{flag} {address!r} could never match. Give one name, such as example.com, with no wildcard or path."
        ) from error


def allowed_hosts(values: Iterable[str]) -> set[str]:
    """Reads the values of --allow-host. A name is allowed on any port."""
    return {_split(address, "--allow-host")[1] for address in _items(values)}


def allowed_origins(values: Iterable[str]) -> set[str]:
    """Reads the values of --allow-origin. One without a scheme stands for both http and https."""
    origins = set()
    for address in _items(values):
        scheme, has_scheme, _ = address.lower().partition("://")
        if address in ("*", "null") or (has_scheme and scheme not in _DEFAULT_PORTS):  # An app's may have capitals.
            origins |= {address, address.rstrip("/"), address.rstrip("/").lower()}
            continue
        given_scheme, host, port = _split(address, "--allow-origin")
        for scheme in [given_scheme] if given_scheme else _DEFAULT_PORTS:
            origins.add(f"{scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS[scheme]) else f":{port}"))
    return origins


def _items(values: Iterable[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


@dataclass(frozen=True)
class Access:
    """Who may use the server."""

    api_key: str | None
    local: bool  # whether it listens on this machine alone. Otherwise the key protects it, under any host name
    hosts: Collection[str]  # host names that are allowed beside the loopback ones
    origins: Collection[str]  # of the web pages that are allowed


class Guard:
    """ASGI middleware that refuses the requests that an `Access` does not allow."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        access, headers = self._access, Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        name = re.sub(r":\d+$", "", host).lower()
        if access.local and not is_loopback(name) and name not in access.hosts:
            return ApiError(f"The Host {name!r} is not allowed. Use 127.0.0.1, or give --allow-host.", status=403)
        is_same_origin = access.local and origin == f"http://{host}"
        if origin is not None and not (is_same_origin or origin in access.origins or "*" in access.origins):
            return ApiError(f"The Origin {origin!r} is not allowed. Give the server --allow-origin.", status=403)
        if access.api_key is None or scope["path"] == "/health":
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if any(hmac.compare_digest(key.strip().encode("latin-1"), access.api_key.encode()) for key in keys):
            return None
        message = "The API key is missing or wrong. Send the server's --api-key as a Bearer token, or as x-api-key."
        return ApiError(message, status=401, code="invalid_api_key")
