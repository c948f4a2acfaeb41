"""Exchanges messages of bytes among the ranks, over `mx.distributed`.

An exchange is an all-gather: every rank gives one message and receives everyone's. Such a collective cannot be
interrupted and has no timeout, so a background thread runs them all, and callers wait for that thread.

The thread works in rounds. In each round, every rank says whether its next message is ready, and how long it is. The
rounds double as heartbeats: a rank that is busy still takes part in them, so a rank that is silent must be gone.
"""

import atexit
import functools
import json
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, final

import mlx.core as mx
import numpy as np

from mlx_kimi.errors import RankError
from mlx_kimi.utils import memory
from mlx_kimi.utils.launcher import launched_rank

HEARTBEAT_SECONDS = 0.2  # the longest time between rounds
TIMEOUT_SECONDS = 30.0  # After this long without a round, another rank is taken for dead.
_IDLE_SECONDS = 3.0  # After waiting this long a rank sleeps between rounds, since MLX spins a core within a round.
# What a rank can say in a round instead of its message's size.
_NOT_READY = -1
_ENDED = -2
_ROW_BYTES = 4096  # A message is sent as rows of this size, since MLX's dimensions are 32-bit.
EMPTY_MESSAGE = np.empty(0, np.uint8)
Answer = SimpleQueue[list[np.ndarray]]  # a queue that will receive one exchange's messages, in the order of the ranks
_Posted = tuple[tuple[np.ndarray, ...], Answer]  # the messages of one call of `post`, and the queue that it returned


class EndedError(RankError):
    """Rank 0 has closed its model, which is the normal way for the other ranks to end."""


@final
class Link:
    """This process's connection to the other ranks. `rank` is its number, and `count` is the number of ranks."""

    def __init__(self, group: mx.distributed.Group) -> None:
        self._group = group
        self.rank = group.rank()
        self.count = group.size()
        self._outbox: SimpleQueue[_Posted | None] = SimpleQueue()  # None only wakes the thread.
        self._last_heard = time.monotonic()
        self._closing = False
        self._error: RankError | None = None
        self._thread = threading.Thread(target=self._run, name="mlx_kimi link", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def post(self, *messages: np.ndarray) -> Answer:
        """Queues one exchange for each message, in order. Returns the handle to `wait` on for the last exchange.

        The exchanges happen whether or not the caller waits, so an interrupted caller leaves the ranks in step.
        """
        answer = Answer()
        self._outbox.put((messages, answer))
        return answer

    def wait(self, answer: Answer) -> list[np.ndarray]:
        """Waits for a posted exchange, and returns every rank's message. Raises if a rank has ended or is lost."""
        silent_seconds = 0.0  # This is added up instead of read from a clock, which would count a Mac's time asleep.
        while silent_seconds < TIMEOUT_SECONDS:
            last_heard = self._last_heard
            error = self._error
            with suppress(Empty):
                return answer.get(timeout=0 if error else HEARTBEAT_SECONDS)
            if error:
                raise error
            if self._last_heard == last_heard:
                silent_seconds += HEARTBEAT_SECONDS
            else:
                silent_seconds = 0.0
        self._error = self._lost_rank_error(f"no answer for {TIMEOUT_SECONDS:g} seconds")
        raise self._error

    def gather(self, value: object) -> list[Any]:
        """Sends `value` to all ranks as JSON, and returns every rank's value."""
        messages = self.wait(self.post(np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)))
        return [json.loads(message.tobytes()) for message in messages]

    def require_same(self, settings: Mapping[str, object]) -> None:
        """Raises on every rank unless they all pass the same settings."""
        first, *others = self.gather(settings)
        for rank, other in enumerate(others, 1):
            for name in first | other:
                if other.get(name) != first.get(name):
                    # The model's value is a hash, which would tell the user nothing.
                    values = "" if name == "model" else f": {first.get(name)!r:.60} and {other.get(name)!r:.60}"
                    raise RankError(f"Ranks 0 and {rank} differ in their {name}{values}. Give every rank the same.")

    def close(self) -> None:
        """Tells the other ranks that this one has ended. The process cannot connect to them again."""
        self._closing = True
        self._outbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(0 if self._error else 10 * HEARTBEAT_SECONDS)

    def _lost_rank_error(self, cause: object) -> RankError:
        return RankError(f"Rank {self.rank} has lost another rank ({cause}). Check each Mac, and launch them again.")

    def _run(self) -> None:
        """The background thread's loop. It ends only by an error, which it leaves for `wait` to raise."""
        try:
            while True:
                while (posted := self._next_posted()) is None:
                    self._round(_NOT_READY)
                messages, answer = posted
                for message in messages:
                    received = self._exchange(message)
                answer.put(received)
                del posted, messages, answer, message, received  # Free the buffers before waiting for the next.
        except Exception as error:
            if self._error is None:
                self._error = error if isinstance(error, RankError) else self._lost_rank_error(error)

    def _next_posted(self) -> _Posted | None:
        with suppress(Empty):
            return self._outbox.get(timeout=HEARTBEAT_SECONDS)
        return None

    def _round(self, size: int) -> list[int]:
        """Announces the size of this rank's next message, and returns every rank's. Raises if a rank has ended."""
        sizes: list[int] = self._all_gather(np.array([_ENDED if self._closing else size], np.int64)).tolist()
        if _ENDED in sizes:
            rank = sizes.index(_ENDED)
            error_type = EndedError if rank == 0 else RankError
            raise error_type(f"Rank {rank} has ended. Launch the ranks again.")
        return sizes

    def _exchange(self, message: np.ndarray) -> list[np.ndarray]:
        """Waits until every rank has a message ready, and returns them all. They travel padded to the same size."""
        began = time.monotonic()
        while _NOT_READY in (sizes := self._round(len(message))):
            if time.monotonic() - began > _IDLE_SECONDS:
                time.sleep(0.9 * HEARTBEAT_SECONDS)
        padded = np.empty((max(sizes) // _ROW_BYTES + 1, _ROW_BYTES), np.uint8)
        padded.ravel()[: len(message)] = message
        padded.ravel()[len(message) :] = 0
        by_rank = self._all_gather(padded).reshape(self.count, -1)
        return [data[:size] for data, size in zip(by_rank, sizes, strict=True)]

    def _all_gather(self, array: np.ndarray) -> np.ndarray:
        with memory.in_collective:
            gathered = mx.distributed.all_gather(mx.array(array), group=self._group, stream=mx.cpu)
            mx.eval(gathered)
        self._last_heard = time.monotonic()
        return np.asarray(gathered)


@functools.cache
def join() -> Link | None:
    """Connects to the other ranks, once. Returns None unless `mlx.launch` started this process as one of several."""
    if launched_rank() is None:
        return None
    joined: SimpleQueue[mx.distributed.Group | Exception] = SimpleQueue()

    def connect() -> None:
        try:
            joined.put(mx.distributed.init())
        except Exception as error:
            joined.put(error)

    # Connect in a thread, because `mx.distributed.init` waits for ever for a rank that never starts.
    threading.Thread(target=connect, daemon=True).start()
    timeout = 4 * TIMEOUT_SECONDS
    try:
        group = joined.get(timeout=timeout)
    except Empty:
        group = TimeoutError(f"no answer for {timeout:g} seconds")
    if isinstance(group, Exception):
        raise RankError(f"Cannot reach the other ranks ({group}). Check mlx.launch's hosts.") from group
    return Link(group) if group.size() > 1 else None
