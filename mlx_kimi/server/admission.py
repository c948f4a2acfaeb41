"""Admitting a request before its body is read, so that the requests in flight stay within their line of the plan."""

import asyncio
from contextlib import suppress

from starlette.requests import Request

from mlx_kimi.server.body_costs import usual_waiting_bytes
from mlx_kimi.server.errors import ApiError

MAX_BODY_BYTES = 32 * 2**20
_WAIT_SECONDS = 10  # for other requests to free memory. A refused client is told to wait as long before it retries.
_SILENCE_SECONDS = 30  # after which a client that has not finished its body loses its place


class Admission:
    """Counts the requests that are being read or parsed, are waiting or are running, and the bytes that they hold."""

    def __init__(self, max_requests: int, max_bytes: int, context: int) -> None:
        self._context = context
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._held: dict[Request, int] = {}
        self._freed = asyncio.Event()

    async def read(self, request: Request) -> bytearray:
        """Admits a request and returns its body. Call `release` afterwards, even if this raises."""
        declared = int(request.headers.get("content-length", 0))
        _require_within_limit(declared)
        refusal = None
        if len(self._held) >= self._max_requests:
            refusal = _busy(f"The server has {self._max_requests} requests already.")
        else:
            self._held[request] = 0
            refusal = await self._wait_for_room(request, self._room_for(declared))
        data = bytearray(0 if refusal else declared)
        size = 0
        try:
            async with asyncio.timeout(_SILENCE_SECONDS) as silence:
                # A refused body is read too, and dropped. Otherwise its client may see only a broken connection.
                async for chunk in request.stream():
                    size += len(chunk)
                    _require_within_limit(size)
                    refusal = refusal or await self._wait_for_room(request, self._room_for(max(size, declared)))
                    if refusal:
                        data.clear()
                        self.release(request)
                    else:
                        data[size - len(chunk) : size] = chunk
                    silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_SECONDS)
        except TimeoutError as error:
            raise ApiError(f"The body stopped arriving for {_SILENCE_SECONDS} seconds.", status=408) from error
        if refusal:
            raise refusal
        return data

    async def keep(self, request: Request, size: int) -> None:
        """Has a request hold what its parsed prompts take, in place of its body."""
        if refusal := await self._wait_for_room(request, size):
            raise refusal
        self._freed.set()

    def release(self, request: Request) -> None:
        self._held.pop(request, None)
        self._freed.set()

    def _room_for(self, body_size: int) -> int:
        """Allows for what the parsed request will hold, or bodies could fill the memory so that none can start."""
        return max(body_size, min(self._max_bytes, usual_waiting_bytes(body_size, self._context)))

    async def _wait_for_room(self, request: Request, size: int) -> ApiError | None:
        """Has a request hold `size` bytes, or returns the reason why it cannot."""
        if size > self._max_bytes:
            return ApiError(
                f"The request needs {size:,} bytes of memory, and the plan has {self._max_bytes:,} for all requests. "
                "Send less, or start the server with a larger --budget.",
                status=413,
            )
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                while sum(self._held.values()) - self._held[request] + size > self._max_bytes:
                    self._freed.clear()
                    await self._freed.wait()
                self._held[request] = size
                return None
        return _busy("Other requests hold the memory that this one needs.")


def _require_within_limit(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes.", status=413)


def _busy(reason: str) -> ApiError:
    error = ApiError(f"{reason} Try again later.", status=429, code="queue_full")
    error.headers["Retry-After"] = str(_WAIT_SECONDS)
    return error
