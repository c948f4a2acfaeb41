"""Computes a layer's experts on the other ranks: rank 0 sends its activations and routes, and they send back outputs.

The outputs travel unsummed, so that they are added in the same order as on one machine and give identical bits.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.errors import Error, RankError
from mlx_kimi.experts import ExpertCache, Stats, StreamedExperts
from mlx_kimi.kernels import native
from mlx_kimi.ranks.link import EMPTY_MESSAGE, EndedError, Link
from mlx_kimi.utils.memory import from_numpy


def _pack(*arrays: np.ndarray) -> np.ndarray:
    """Joins arrays into one message: the size of each in bytes, as int64, and then the bytes of each."""
    parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    header = np.array([len(part) for part in parts], np.int64)
    return np.concatenate([header.view(np.uint8), *parts])


def _unpack(message: np.ndarray, *dtypes: type) -> list[np.ndarray]:
    """Splits a message from `_pack` into flat arrays of the given types."""
    header_bytes = 8 * len(dtypes)
    sizes = message[:header_bytes].view(np.int64)
    _, *parts = np.split(message, np.cumsum([header_bytes, *sizes[:-1]]))
    return [part.view(dtype) for part, dtype in zip(parts, dtypes, strict=True)]


def _output_rows(rank: int, link: Link, num_experts: int, routes: np.ndarray) -> np.ndarray:
    """Returns the rows of a layer's output [tokens · top_k, width] whose experts are on `rank`."""
    experts = Share(rank, link.count).experts(num_experts)
    return np.flatnonzero((experts.start <= routes) & (routes < experts.stop))


class Helpers:
    """Rank 0's client for the other ranks. It implements the expert cache's `RemoteExperts` protocol."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.stats = [Stats() for _ in range(1, link.count)]

    def submit(
        self, layer: StreamedExperts, x: mx.array, routes: np.ndarray, predicted: Sequence[int]
    ) -> Callable[[mx.array], mx.array]:
        """Sends a layer's inputs to the other ranks. Returns a function that waits for them and fills in their rows."""
        request = _pack(np.array([layer.layer, *predicted], np.int64), routes.astype(np.int64), native.floats(x))
        answer = self._link.post(request, EMPTY_MESSAGE)  # The second exchange brings the replies.

        def fill_rows(out: mx.array) -> mx.array:
            for rank, message in enumerate(self._link.wait(answer)[1:], 1):
                counts, outputs, failure = _unpack(message, np.int64, np.float32, np.uint8)
                self.stats[rank - 1] = Stats(*counts.tolist())
                if len(failure):
                    raise RankError(f"Rank {rank}: {failure.tobytes().decode(errors='replace')}")
                rows = _output_rows(rank, self._link, layer.count, routes)
                if len(rows):
                    out[from_numpy(rows)] = from_numpy(outputs.reshape(len(rows), -1))
            return out

        return fill_rows

    def close(self) -> None:
        self._link.close()


def serve(link: Link, cache: ExpertCache, layers: Mapping[int, StreamedExperts]) -> None:
    """Answers rank 0's requests until it ends. This is the main loop of every other rank.

    A failed read is sent to rank 0 to report, and the loop goes on, since the next read may succeed.
    """
    with suppress(EndedError):
        answer = link.post(EMPTY_MESSAGE)
        while True:
            header, routes, x = _unpack(link.wait(answer)[0], np.int64, np.int64, np.float32)
            layer = layers[int(header[0])]
            predicted = header[None, 1:]
            x = x.reshape(-1, layer.width)
            routes = routes.reshape(len(x), -1)
            outputs = failure = EMPTY_MESSAGE
            try:
                with cache.one_pass():
                    layer.request(routes, predicted)
                    outputs = np.asarray(layer.outputs(from_numpy(x), routes))
                    outputs = outputs[_output_rows(link.rank, link, layer.count, routes)]
            except Error as error:
                failure = np.frombuffer(str(error).encode(errors="replace"), np.uint8)
            counts = np.array(astuple(cache.stats), np.int64)
            # The first exchange sends the reply, and the second brings the next request.
            answer = link.post(_pack(counts, outputs, failure), EMPTY_MESSAGE)
