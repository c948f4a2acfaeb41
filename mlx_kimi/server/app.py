"""The HTTP routes, and the uvicorn server that runs them."""

import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from mlx_kimi.errors import Error
from mlx_kimi.server.admission import Admission
from mlx_kimi.server.anthropic.request import count_tokens, parse_message
from mlx_kimi.server.body_costs import waiting_bytes
from mlx_kimi.server.errors import ApiError, PromptTooLongError
from mlx_kimi.server.guard import Access, Guard
from mlx_kimi.server.openai.request import parse_chat, parse_text
from mlx_kimi.server.parsing import Parse, Parser
from mlx_kimi.server.requests import ApiRequest, Served
from mlx_kimi.server.responding import QueuedResponse, json_response
from mlx_kimi.server.responses.request import parse_response
from mlx_kimi.server.responses.store import ResponseStore
from mlx_kimi.server.validation import Json
from mlx_kimi.server.worker import Worker, log


def make_app(worker: Worker, access: Access, queue: int, defaults: Mapping[str, Any]) -> FastAPI:
    """Builds the application. Up to `queue` requests may wait, and `defaults` fill in what a request leaves out."""
    served = Served(worker.model, worker.tokenizer, defaults)
    # The plan's line for requests is shared by those that are admitted, the one being parsed, and the stored responses.
    eighth = worker.model.plan.request_bytes // 8
    admission = Admission(worker.max_batch + queue, 4 * eighth, worker.model.plan.context)
    parser = Parser(served, 3 * eighth)
    store = ResponseStore(eighth)
    started = int(time.time())

    app = FastAPI(openapi_url=None)

    def model_card() -> Json:
        """The fields of OpenAI's API, and then those of Anthropic's."""
        lengths = dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), worker.model.plan.context)
        card = {"id": served.name, "object": "model", "created": started, "owned_by": "mlx_kimi", **lengths}
        created_at = datetime.fromtimestamp(started, UTC).isoformat()
        return card | {"type": "model", "display_name": served.name, "created_at": created_at, "lifecycle": "active"}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        waiting = sum(not (job.has_started or job.client_left) for job in worker.jobs)
        return {"status": "ok", "busy": worker.is_busy, "waiting": waiting}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        page = {"has_more": False, "first_id": served.name, "last_id": served.name}
        return {"object": "list", "data": [model_card()], **page}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> dict[str, Any]:
        served.check_name(wanted)
        return model_card()

    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str) -> Response:
        return json_response(store.get(response_id).response)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> dict[str, Any]:
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    parsers: dict[str, Parse] = {
        "/v1/chat/completions": parse_chat,
        "/v1/completions": parse_text,
        "/v1/responses": partial(parse_response, store=store),
        "/v1/messages": parse_message,
        "/v1/messages/count_tokens": count_tokens,
    }

    async def answer(request: Request) -> Response:
        with ExitStack() as until_end:
            until_end.callback(admission.release, request)
            data = await admission.read(request)
            size, path = len(data), request.scope["path"]
            stored_bytes = store.loading_bytes if path == "/v1/responses" else 0
            worker.num_parsing += 1
            try:
                parsed, digest = await parser.parse(parsers[path], data, stored_bytes)
            finally:
                worker.num_parsing -= 1
                data.clear()
            if not isinstance(parsed, ApiRequest):
                return json_response(parsed)
            await admission.keep(request, waiting_bytes(parsed, size))
            return QueuedResponse(worker, parsed, path.encode() + digest, until_end.pop_all().close)

    for path in parsers:
        app.post(path)(answer)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(f"{error.detail}: {request.method} {request.url.path}.", status=error.status_code)
        elif isinstance(error, ClientDisconnect):
            error = ApiError("The client left.", status=499)
        api_error = ApiError.from_exception(error)
        cause = f", because of its field {api_error.param!r}" if api_error.param else ""
        if isinstance(error, PromptTooLongError):
            cause = f": its prompt has {error.tokens:,} tokens, and the context is {error.context:,}. Raise --context"
        log.info("Refused a request with status %d%s.", api_error.status, cause)
        return api_error.response(request.scope["path"])

    for kind in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, access=access)
    methods = ["GET", "POST", "DELETE"]
    allowed: Any = {"allow_origins": list(access.origins), "allow_methods": methods, "allow_headers": ["*"]}
    app.add_middleware(CORSMiddleware, **allowed, expose_headers=["Retry-After"])
    return app


class Server(uvicorn.Server):
    """A uvicorn server that, when it stops, tells its clients and saves the running requests' states."""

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
