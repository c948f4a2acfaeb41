"""The HTTP routes, and the uvicorn server that runs them."""

import asyncio
import hashlib
import socket
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from mlx_kimi.errors import Error
from mlx_kimi.server import parsing
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.guard import Access, Guard
from mlx_kimi.server.responding import QueuedResponse
from mlx_kimi.server.worker import Worker, log

MAX_BODY_BYTES = 32 * 2**20
_RETRY_AFTER_SECONDS = 10


def make_app(worker: Worker, access: Access, queue: int, defaults: Mapping[str, Any]) -> FastAPI:
    """Builds the application. Up to `queue` requests may wait, and `defaults` fill in what a request leaves out."""
    name = parsing.public_name(worker.model)
    started = int(time.time())
    # One thread parses, so that images are decoded for one request at a time, and never in the event loop.
    parser = ThreadPoolExecutor(1, "mlx_kimi parser")
    num_accepted = 0  # requests that are being parsed, are waiting or are running

    app = FastAPI(openapi_url=None)

    def model_card() -> dict[str, Any]:
        lengths = dict.fromkeys(("context_length", "max_model_len"), worker.model.plan.context)
        return {"id": name, "object": "model", "created": started, "owned_by": "mlx_kimi", **lengths}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "busy": worker.current is not None, "waiting": len(worker.waiting)}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card()]}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> dict[str, Any]:
        parsing.check_name(worker.model, wanted)
        return model_card()

    async def complete(request: Request) -> Response:
        nonlocal num_accepted
        data = await _read_body(request)
        is_chat = "chat" in request.url.path
        if num_accepted > queue:
            problem = ApiError(f"{queue} requests are waiting already. Try again later.", status=429, code="queue_full")
            return problem.response({"Retry-After": str(_RETRY_AFTER_SECONDS)})

        def on_end() -> None:
            nonlocal num_accepted
            num_accepted -= 1

        num_accepted += 1
        try:
            arguments = data, is_chat, worker.model, worker.tokenizer, defaults
            api_request = await asyncio.get_running_loop().run_in_executor(parser, parsing.parse, *arguments)
        except BaseException:
            on_end()
            raise
        return QueuedResponse(worker, api_request, hashlib.sha256(b"%d" % is_chat + data).digest(), name, on_end)

    for path in ("/v1/chat/completions", "/v1/completions"):
        app.post(path)(complete)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(f"{error.detail}: {request.method} {request.url.path}.", status=error.status_code)
        elif isinstance(error, ClientDisconnect):
            error = ApiError("The client left.", status=499)
        api_error = ApiError.from_exception(error)
        cause = f", because of its field {api_error.param!r}" if api_error.param else ""
        log.info("Refused a request with status %d%s.", api_error.status, cause)
        return api_error.response()

    for kind in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, access=access)
    allowed: Any = {"allow_origins": list(access.origins), "allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
    app.add_middleware(CORSMiddleware, **allowed, expose_headers=["Retry-After"])
    return app


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes.", status=413)
    data = bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return bytes(data)


class Server(uvicorn.Server):
    """A uvicorn server that, when it stops, tells its clients and saves the running request's state."""

    def __init__(self, app: FastAPI, worker: Worker) -> None:
        super().__init__(
            uvicorn.Config(
                app, log_level="warning", ws="none", lifespan="off", proxy_headers=False, timeout_graceful_shutdown=2
            )
        )
        self._worker = worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop()
        await super().shutdown(sockets)
        self._worker.close()
