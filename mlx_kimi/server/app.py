"""The routes, and the server that runs them."""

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
from mlx_kimi.server.errors import Problem
from mlx_kimi.server.guard import Access, Guard
from mlx_kimi.server.responding import QueuedResponse
from mlx_kimi.server.worker import Worker, log

LARGEST_BODY = 32 * 2**20
_RETRY_AFTER = 10


def make_app(worker: Worker, access: Access, queue: int, defaults: Mapping[str, Any]) -> FastAPI:
    name, started = parsing.public_name(worker.model), int(time.time())
    parser = ThreadPoolExecutor(1, "mlx_kimi parser")  # one request's images at a time, and never in the event loop
    in_hand = 0

    app = FastAPI(openapi_url=None)

    def described() -> dict[str, Any]:
        lengths = dict.fromkeys(("context_length", "max_model_len"), worker.model.plan.context)
        return {"id": name, "object": "model", "created": started, "owned_by": "mlx_kimi", **lengths}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "busy": worker.current is not None, "waiting": len(worker.waiting)}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [described()]}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> dict[str, Any]:
        parsing.check_name(worker.model, wanted)
        return described()

    async def complete(request: Request) -> Response:
        nonlocal in_hand
        data, chat = await _body(request), "chat" in request.url.path
        if in_hand > queue:
            problem = Problem(f"{queue} requests are waiting already. Try again later.", status=429, code="queue_full")
            return problem.response({"Retry-After": str(_RETRY_AFTER)})

        def leave() -> None:
            nonlocal in_hand
            in_hand -= 1

        in_hand += 1
        try:
            arguments = data, chat, worker.model, worker.tokenizer, defaults
            asked = await asyncio.get_running_loop().run_in_executor(parser, parsing.parse, *arguments)
        except BaseException:
            leave()
            raise
        return QueuedResponse(worker, asked, hashlib.sha256(b"%d" % chat + data).digest(), name, leave)

    for path in ("/v1/chat/completions", "/v1/completions"):
        app.post(path)(complete)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Problem(f"{error.detail}: {request.method} {request.url.path}.", status=error.status_code)
        problem = Problem("The client left.", status=499) if isinstance(error, ClientDisconnect) else Problem.of(error)
        log.info("Refused a request with %d%s.", problem.status, f", for {problem.param!r}" * bool(problem.param))
        return problem.response()

    for kind in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, access=access)
    allowed: Any = {"allow_origins": list(access.origins), "allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
    app.add_middleware(CORSMiddleware, **allowed, expose_headers=["Retry-After"])
    return app


async def _body(request: Request) -> bytes:
    too_large, data = Problem(f"The body is larger than the limit of {LARGEST_BODY:,} bytes.", status=413), bytearray()
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    async for chunk in request.stream():
        data += chunk
        if len(data) > LARGEST_BODY:
            raise too_large
    return bytes(data)


class Server(uvicorn.Server):
    """Its clients are told when it stops, and the state of the reply in hand is saved."""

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
