"""Sending a reply to its client, streamed or whole."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from mlx_kimi.server.openai_format import ResponseBuilder, TokenEvent
from mlx_kimi.server.parsing import ApiRequest
from mlx_kimi.server.worker import Event, Job, Worker

HEARTBEAT_SECONDS = 1.0  # a stream that has been silent for this long gets an empty chunk
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class QueuedResponse(Response):
    """Queues a request with the worker, sends its tokens as they come, and notices at once if the client leaves."""

    def __init__(
        self, worker: Worker, request: ApiRequest, digest: bytes, model_name: str, on_end: Callable[[], None]
    ) -> None:
        super().__init__()
        self._worker = worker
        self._builder = ResponseBuilder(request, model_name)
        self._on_end = on_end
        self._events = asyncio.Queue[Event]()
        loop, put = asyncio.get_running_loop(), self._events.put_nowait
        self._job = Job(request, digest, lambda event: loop.call_soon_threadsafe(put, event))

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
            self._worker.withdraw(self._job)
            self._on_end()
            for task in tasks:
                task.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while isinstance(event := await self._events.get(), TokenEvent):
            self._builder.add(event)
        if event:
            await event.response()(scope, receive, send)
        else:
            body = json.dumps(self._builder.whole_response())
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        async def send_chunk(chunk: object, more: bool = True) -> None:
            text = chunk if isinstance(chunk, str) else json.dumps(chunk)
            await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        chunk: object = self._builder.first_chunk()
        while True:
            if chunk:
                await send_chunk(chunk)
                heartbeat_due = asyncio.get_running_loop().time() + HEARTBEAT_SECONDS
            try:
                async with asyncio.timeout_at(heartbeat_due):
                    event = await self._events.get()
            except TimeoutError:
                chunk = self._builder.empty_chunk()  # some clients do not count an SSE comment as a sign of life
                continue
            if not isinstance(event, TokenEvent):
                break
            chunk = self._builder.add(event)
        for chunk in [event.body()] if event else self._builder.last_chunks():
            await send_chunk(chunk)
        await send_chunk("[DONE]", more=False)
