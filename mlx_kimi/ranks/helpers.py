"""Computes a layer's experts on the other ranks: rank 0 sends its activations and routes, and they send back outputs.

The outputs travel unsummed, so that they are added in the same order as on one machine and give identical bits. In a
sweep that would take too much memory, so each rank sends its experts' weighted sums, which changes only the rounding.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.errors import Error, RankError
from mlx_kimi.experts import ExpertCache, RoutedBlock, Stats, StreamedExperts
from mlx_kimi.experts.prefetch import MAX_PREFETCH_TOKENS
from mlx_kimi.kernels import native
from mlx_kimi.ranks.link import EMPTY_MESSAGE, Answer, EndedError, Link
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
        answer = self._post(layer, x, routes, EMPTY_MESSAGE, predicted)

        def fill_rows(out: mx.array) -> mx.array:
            for rank, outputs in self._replies(answer):
                rows = _output_rows(rank, self._link, layer.count, routes)
                if len(rows):
                    out[from_numpy(rows)] = from_numpy(outputs.reshape(len(rows), -1))
            return out

        return fill_rows

    def submit_sums(
        self, layer: StreamedExperts, x: mx.array, routes: np.ndarray, weights: np.ndarray
    ) -> Callable[[mx.array], mx.array]:
        """Sends a sweep's inputs to the other ranks. Returns a function that waits for their sums and adds them."""
        answer = self._post(layer, x, routes, weights, ())

        def add_sums(sums: mx.array) -> mx.array:
            for _, remote_sums in self._replies(answer):
                sums = sums + from_numpy(remote_sums.reshape(sums.shape))
                mx.eval(sums)
            return sums

        return add_sums

    def close(self) -> None:
        self._link.close()

    def _post(
        self, layer: StreamedExperts, x: mx.array, routes: np.ndarray, weights: np.ndarray, predicted: Sequence[int]
    ) -> Answer:
        header = np.array([layer.layer, *predicted], np.int64)
        request = _pack(header, routes.astype(np.int64), weights, native.floats(x))
        return self._link.post(request, EMPTY_MESSAGE)  # The second exchange brings the replies.

    def _replies(self, answer: Answer) -> Iterator[tuple[int, np.ndarray]]:
        """Waits for the other ranks, and yields each one's number and flat results. Raises if one has failed."""
        for rank, message in enumerate(self._link.wait(answer)[1:], 1):
            counts, results, failure = _unpack(message, np.int64, np.float32, np.uint8)
            self.stats[rank - 1] = Stats(*counts.tolist())
            if len(failure):
                raise RankError(f"Rank {rank}: {failure.tobytes().decode(errors='replace')}")
            yield rank, results


def serve(
    link: Link, cache: ExpertCache, layers: Mapping[int, StreamedExperts], slots_during: Callable[[int], int]
) -> None:
    """Answers rank 0's requests until it ends. This is the main loop of every other rank.

    `slots_during` gives the expert cache's size for a pass of so many rows. A failed read is sent to rank 0 to report,
    and the loop goes on, since the next read may succeed.
    """
    with suppress(EndedError):
        answer = link.post(EMPTY_MESSAGE)
        while True:
            header, routes, weights, x = _unpack(link.wait(answer)[0], np.int64, np.int64, np.float32, np.float32)
            layer = layers[int(header[0])]
            x = x.reshape(-1, layer.width)
            routes = routes.reshape(len(x), -1)
            results = failure = EMPTY_MESSAGE
            try:
                cache.resize(slots_during(len(x)))
                with cache.one_pass():
                    if len(x) <= MAX_PREFETCH_TOKENS:
                        cache.warm()
                    if len(weights):
                        block = RoutedBlock(from_numpy(x), routes, from_numpy(weights.reshape(routes.shape)))
                        results = np.asarray(layer.weighted_sums([block], lambda _: None)[0])
                    else:
                        layer.request(routes, header[None, 1:])
                        results = np.asarray(layer.outputs(from_numpy(x), routes))
                        results = results[_output_rows(link.rank, link, layer.count, routes)]
            except Error as error:
                failure = np.frombuffer(str(error).encode(errors="replace"), np.uint8)
            counts = np.array(astuple(cache.stats), np.int64)
            # The first exchange sends the reply, and the second brings the next request.
            answer = link.post(_pack(counts, results, failure), EMPTY_MESSAGE)
