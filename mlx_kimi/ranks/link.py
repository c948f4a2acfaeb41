"""Exchanging bytes among the ranks, over `mx.distributed`.

A collective cannot be interrupted and has no timeout, so a thread of its own runs them, and callers wait for that.
It goes in rounds, in which every rank says whether it has its next message yet. So a rank that is busy still answers,
and one that is silent is gone.
"""

import atexit
import functools
import json
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.errors import RankError
from mlx_kimi.utils import memory
from mlx_kimi.utils.launcher import launched_rank

BEAT = 0.2  # seconds between rounds, at most
SILENCE = 30.0  # seconds without one, after which a rank is taken for dead
_IDLE = 3.0  # seconds of waiting, after which a rank sleeps between rounds: MLX spins a core while it waits
_NOT_YET, _ENDED = -1, -2
_WIDTH = 4096  # bytes in a row of a message, since MLX's dimensions are 32-bit
NOTHING = np.empty(0, np.uint8)
Answer = SimpleQueue[list[np.ndarray]]


class EndedError(RankError):
    """Rank 0 has closed its model."""


class Link:
    def __init__(self, group: mx.distributed.Group) -> None:
        self._group, self.rank, self.count = group, group.rank(), group.size()
        self._outbox: SimpleQueue[tuple[tuple[np.ndarray, ...], Answer] | None] = SimpleQueue()
        self._heard, self._closing = time.monotonic(), False
        self._error: RankError | None = None
        self._thread = threading.Thread(target=self._run, name="mlx_kimi link", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def post(self, *messages: np.ndarray) -> Answer:
        """They are exchanged in turn, whether or not the caller stays to `wait` for what the last one brought."""
        self._outbox.put((messages, answer := Answer()))
        return answer

    def wait(self, answer: Answer) -> list[np.ndarray]:
        """Every rank's message."""
        silent = 0.0  # counted, and not read from a clock, which a sleeping Mac would pass
        while silent < SILENCE:
            heard, error = self._heard, self._error
            with suppress(Empty):
                return answer.get(timeout=0 if error else BEAT)
            if error:
                raise error
            silent = silent + BEAT if self._heard == heard else 0.0
        self._error = self._lost(f"no answer for {SILENCE:g} seconds")
        raise self._error

    def gather(self, value: object) -> list[Any]:
        """Every rank's JSON."""
        said = self.wait(self.post(np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)))
        return [json.loads(own.tobytes()) for own in said]

    def require_same(self, settings: Mapping[str, object]) -> None:
        first, *others = self.gather(settings)
        for rank, own in enumerate(others, 1):
            for name in (name for name in first | own if own.get(name) != first.get(name)):
                values = "" if name == "model" else f": {first.get(name)!r:.60} and {own.get(name)!r:.60}"
                raise RankError(f"Ranks 0 and {rank} differ in their {name}{values}. Give every rank the same.")

    def close(self) -> None:
        """The other ranks are told. No link can be made again."""
        self._closing = True
        self._outbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(0 if self._error else 10 * BEAT)

    def _lost(self, how: object) -> RankError:
        return RankError(f"Rank {self.rank} has lost another rank ({how}). Check each Mac, and launch them again.")

    def _run(self) -> None:
        try:
            while True:
                while (item := self._next()) is None:
                    self._round(_NOT_YET)
                for message in item[0]:
                    said = self._exchange(message)
                item[1].put(said)
                del item, message, said
        except Exception as error:
            self._error = self._error or (error if isinstance(error, RankError) else self._lost(error))

    def _next(self) -> tuple[tuple[np.ndarray, ...], Answer] | None:
        with suppress(Empty):
            return self._outbox.get(timeout=BEAT)
        return None

    def _round(self, size: int) -> list[int]:
        sizes: list[int] = self._all_gather(np.array([_ENDED if self._closing else size], np.int64)).tolist()
        if _ENDED in sizes:
            rank = sizes.index(_ENDED)
            raise (RankError if rank else EndedError)(f"Rank {rank} has ended. Launch the ranks again.")
        return sizes

    def _exchange(self, message: np.ndarray) -> list[np.ndarray]:
        began = time.monotonic()
        while _NOT_YET in (sizes := self._round(len(message))):
            if time.monotonic() - began > _IDLE:
                time.sleep(0.9 * BEAT)
        padded = np.empty((max(sizes) // _WIDTH + 1, _WIDTH), np.uint8)
        padded.ravel()[: len(message)], padded.ravel()[len(message) :] = message, 0
        return [own[:size] for own, size in zip(self._all_gather(padded).reshape(self.count, -1), sizes, strict=True)]

    def _all_gather(self, own: np.ndarray) -> np.ndarray:
        with memory.in_collective:
            mx.eval(gathered := mx.distributed.all_gather(mx.array(own), group=self._group, stream=mx.cpu))
        self._heard = time.monotonic()
        return np.asarray(gathered)


@functools.cache
def join() -> Link | None:
    """None unless `mlx.launch` started this process as one of several."""
    if launched_rank() is None:
        return None
    joined: SimpleQueue[mx.distributed.Group | Exception] = SimpleQueue()

    def connect() -> None:
        try:
            joined.put(mx.distributed.init())
        except Exception as error:
            joined.put(error)

    threading.Thread(target=connect, daemon=True).start()  # it waits for ever for a rank that never starts
    try:
        group = joined.get(timeout=4 * SILENCE)
    except Empty:
        group = TimeoutError(f"no answer for {4 * SILENCE:g} seconds")
    if isinstance(group, Exception):
        raise RankError(f"Cannot reach the other ranks ({group}). Check mlx.launch's hosts.") from group
    return Link(group) if group.size() > 1 else None
