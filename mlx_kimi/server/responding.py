"""Sending a job's replies to its client, streamed or whole."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from mlx_kimi.server.events import Token
from mlx_kimi.server.jobs import Job, Message
from mlx_kimi.server.requests import ApiRequest
from mlx_kimi.server.validation import Json
from mlx_kimi.server.worker import Worker

HEARTBEAT_SECONDS = 1.0  # a stream that has been silent for this long gets a chunk that says nothing
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Json) -> Response:
    """Unlike Starlette's, this escapes non-ASCII text, so it can send back a request's lone surrogates."""
    return Response(json.dumps(body), media_type="application/json")


class QueuedResponse(Response):
    """Queues a request with the worker, sends its tokens as they come, and notices at once if the client leaves."""

    def __init__(self, worker: Worker, request: ApiRequest, digest: bytes, on_end: Callable[[], None]) -> None:
        super().__init__()
        self._worker = worker
        self._writer = request.writer
        self._on_end = on_end
        self._messages = asyncio.Queue[Message]()
        loop, put = asyncio.get_running_loop(), self._messages.put_nowait
        self._job = Job(request, digest, lambda message: loop.call_soon_threadsafe(put, message))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._worker.submit(self._job)
        sending = self._send_stream(send) if self._job.api_request.stream else self._send_whole(scope, receive, send)
        tasks = [asyncio.create_task(sending), asyncio.create_task(wait_for_disconnect())]
        try:
            finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in finished:
                with suppress(OSError):  # the connection broke
                    task.result()
        finally:
            self._job.client_left = True
            self._on_end()
            for task in tasks:
                task.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while isinstance(message := await self._messages.get(), Token):
            self._writer.add(message)
        response = message.response(scope["path"]) if message else json_response(self._writer.whole())
        await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        writer = self._writer

        async def send_chunks(chunks: Sequence[Json], is_last: bool = False) -> None:
            text = "".join(map(writer.frame, chunks)) + (writer.trailer if is_last else "")
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        chunks = writer.start()
        while True:
            if chunks:
                await send_chunks(chunks)
                heartbeat_due = asyncio.get_running_loop().time() + HEARTBEAT_SECONDS
            try:
                async with asyncio.timeout_at(heartbeat_due):
                    message = await self._messages.get()
            except TimeoutError:
                chunks = [writer.keep_alive()]
                continue
            if not isinstance(message, Token):
                break
            chunks = writer.add(message)
        await send_chunks([writer.fail(message)] if message else writer.end(), is_last=True)
