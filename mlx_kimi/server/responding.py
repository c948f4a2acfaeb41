"""A reply on its way to the client, streamed or whole."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from mlx_kimi.server import parsing
from mlx_kimi.server.answers import Answer, Piece
from mlx_kimi.server.worker import Event, Job, Worker

HEARTBEAT = 1.0  # seconds
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class QueuedResponse(Response):
    """Waits in line, passes on what the model says, and notices at once if the client leaves."""

    def __init__(
        self, worker: Worker, asked: parsing.Asked, digest: bytes, name: str, leave: Callable[[], None]
    ) -> None:
        super().__init__()
        self._worker, self._answer, self._leave, self._events = (
            worker,
            Answer(asked, name),
            leave,
            asyncio.Queue[Event](),
        )
        loop, put = asyncio.get_running_loop(), self._events.put_nowait
        self._job = Job(asked, digest, lambda event: loop.call_soon_threadsafe(put, event))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_it_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._worker.submit(self._job)
        answering = self._stream(send) if self._job.asked.stream else self._whole(scope, receive, send)
        tasks = [asyncio.create_task(own) for own in (answering, until_it_leaves())]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                with suppress(OSError):  # the connection
                    task.result()
        finally:
            self._worker.withdraw(self._job)
            self._leave()
            for task in tasks:
                task.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while isinstance(event := await self._events.get(), Piece):
            self._answer.add(event)
        response = (
            event.response() if event else Response(json.dumps(self._answer.whole()), media_type="application/json")
        )
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def say(chunk: object, more: bool = True) -> None:
            text = chunk if isinstance(chunk, str) else json.dumps(chunk)
            await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        chunk: object = self._answer.opening()
        while True:
            if chunk:
                await say(chunk)
                due = asyncio.get_running_loop().time() + HEARTBEAT
            try:
                async with asyncio.timeout_at(due):
                    event = await self._events.get()
            except TimeoutError:
                chunk = self._answer.empty()  # data, since some clients do not count a comment as a sign of life
                continue
            if not isinstance(event, Piece):
                break
            chunk = self._answer.add(event)
        for chunk in [event.body()] if event else self._answer.closing():
            await say(chunk)
        await say("[DONE]", more=False)
