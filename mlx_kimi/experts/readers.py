"""The threads that fill slots.

An interrupt can land anywhere in the thread that owns the model, so that thread takes no lock that it
could leave held: it uses only `SimpleQueue` and `with` on a plain lock, which are atomic.
"""

import threading
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import numpy as np

from mlx_kimi.experts.store import ExpertStore

THREADS = 4


@dataclass(eq=False)
class Read:
    layer: int
    expert: int
    slot: int
    into: np.ndarray | None
    wanted: bool = True  # cleared to skip it, if no reader has begun it
    # The outcome. A read that was skipped has neither offsets nor an error.
    offsets: list[int] | None = None
    size: int = 0
    error: BaseException | None = None


class Readers:
    """Reads are begun in the order of their submission."""

    def __init__(self, store: ExpertStore) -> None:
        self._store = store
        self._waiting: SimpleQueue[tuple[Read, SimpleQueue[Read]] | None] = SimpleQueue()
        self._finished: SimpleQueue[Read] = SimpleQueue()
        self._busy = [threading.Lock() for _ in range(THREADS)]
        self._threads = [
            threading.Thread(target=self._serve, args=(busy,), name="mlx_kimi reader", daemon=True)
            for busy in self._busy
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, read: Read) -> None:
        self._waiting.put((read, self._finished))

    def finished(self, wait: bool) -> list[Read]:
        reads = [self._finished.get()] if wait else []
        try:
            while True:
                reads.append(self._finished.get_nowait())
        except Empty:
            return reads

    def abandon(self) -> None:
        """Forgets every read. When this returns, none is writing to its slot, and none will."""
        self._finished = SimpleQueue()
        for busy in self._busy:
            with busy:
                pass

    def close(self) -> None:
        self._finished = SimpleQueue()
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the collector can run in any thread
                thread.join()
        self._store.close()

    def _serve(self, busy: threading.Lock) -> None:
        while request := self._waiting.get():
            read, finished = request
            with busy:
                if read.wanted and finished is self._finished and read.into is not None:
                    try:
                        read.offsets, read.size = self._store.read(read.layer, read.expert, read.into)
                    except BaseException as error:  # the owner raises it; dying here would leave it waiting
                        read.error = error
                read.into = None
            finished.put(read)
