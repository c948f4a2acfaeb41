"""Parsing requests off the event loop, within the memory that the plan has for that."""

import asyncio
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from mlx_kimi.errors import Error
from mlx_kimi.server.body_costs import parsing_bytes
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.requests import ApiRequest, Served
from mlx_kimi.server.validation import Json

Parse = Callable[[bytearray, Served], ApiRequest | Json]  # JSON is an answer that needs no generation


class Parser:
    """One thread does the work that fits in `max_bytes`, a piece at a time.

    Larger work must wait for the running forward pass, to borrow its memory. A second thread does that, so that it
    holds up no small request.
    """

    def __init__(self, served: Served, max_bytes: int) -> None:
        self._served = served
        self._max_bytes = max_bytes
        self._small = ThreadPoolExecutor(1, "mlx_kimi parser")
        self._large = ThreadPoolExecutor(1, "mlx_kimi borrowing parser")

    async def parse(self, parse: Parse, body: bytearray, extra_bytes: int) -> tuple[ApiRequest | Json, bytes]:
        """Returns a request with its images checked and hashed, and a hash of its body."""
        size = await self._run(partial(parsing_bytes, body, self._served.model.plan.context))
        digest = await self._run(lambda: hashlib.sha256(body).digest())
        parsed = await self._run(partial(parse, body, self._served), size + extra_bytes, "The request")
        body.clear()
        for choice in parsed.choices if isinstance(parsed, ApiRequest) else ():
            for image in choice.prompt.images.values():
                if not image.has_key:
                    await self._run(partial(getattr, image, "key"), image.decoding_bytes, image.description)
        return parsed, digest

    async def _run(self, work: Callable[[], Any], size: int = 0, need: str = "") -> Any:
        def borrowing() -> Any:
            with self._served.model.governor.lending(size, need):
                return _without_traceback(work)

        loop = asyncio.get_running_loop()
        if size > self._max_bytes:
            return await loop.run_in_executor(self._large, borrowing)
        return await loop.run_in_executor(self._small, _without_traceback, work)


def _without_traceback(work: Callable[[], Any]) -> Any:
    """A refusal's traceback and its cause would keep all that was parsed alive."""
    try:
        return work()
    except Error as error:
        refusal = ApiError.from_exception(error).with_traceback(None)
        refusal.__cause__ = refusal.__context__ = None
    raise refusal
