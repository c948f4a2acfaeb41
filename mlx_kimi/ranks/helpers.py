"""A layer's experts on the other ranks: rank 0 sends them its rows and routes, and they send back their outputs.

Outputs travel unsummed, so that they are added in the same order as on one machine, and give the same bits.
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
from mlx_kimi.ranks.link import NOTHING, EndedError, Link
from mlx_kimi.utils.memory import from_numpy


def _pack(*arrays: np.ndarray) -> np.ndarray:
    parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    return np.concatenate([np.array([len(part) for part in parts], np.int64).view(np.uint8), *parts])


def _unpack(message: np.ndarray, *types: type) -> list[np.ndarray]:
    _, *parts = np.split(message, np.cumsum([8 * len(types), *message[: 8 * len(types)].view(np.int64)[:-1]]))
    return [part.view(kind) for part, kind in zip(parts, types, strict=True)]


def _rows_of(rank: int, link: Link, experts: int, routes: np.ndarray) -> np.ndarray:
    own = Share(rank, link.count).experts(experts)
    return np.flatnonzero((own.start <= routes) & (routes < own.stop))


class Helpers:
    """The other ranks, as rank 0 sees them."""

    def __init__(self, link: Link) -> None:
        self._link, self.close = link, link.close
        self.stats = [Stats() for _ in range(1, link.count)]

    def ask(
        self, layer: StreamedExperts, x: mx.array, routes: np.ndarray, guess: Sequence[int]
    ) -> Callable[[mx.array], mx.array]:
        """Gives a function that waits for their outputs, and puts them in their rows."""
        request = _pack(np.array([layer.layer, *guess], np.int64), routes.astype(np.int64), native.floats(x))
        answer = self._link.post(request, NOTHING)

        def collect(out: mx.array) -> mx.array:
            for rank, message in enumerate(self._link.wait(answer)[1:], 1):
                counts, outputs, failure = _unpack(message, np.int64, np.float32, np.uint8)
                self.stats[rank - 1] = Stats(*counts.tolist())
                if len(failure):
                    raise RankError(f"Rank {rank}: {failure.tobytes().decode(errors='replace')}")
                if len(rows := _rows_of(rank, self._link, layer.count, routes)):
                    out[from_numpy(rows)] = from_numpy(outputs.reshape(len(rows), -1))
            return out

        return collect


def serve(link: Link, cache: ExpertCache, layers: Mapping[int, StreamedExperts]) -> None:
    """Until rank 0 ends. A read that fails is rank 0's to report, and the next may succeed."""
    with suppress(EndedError):
        answer = link.post(NOTHING)
        while True:
            head, routes, x = _unpack(link.wait(answer)[0], np.int64, np.int64, np.float32)
            layer, outputs, failure = layers[int(head[0])], NOTHING, NOTHING
            x = x.reshape(-1, layer.width)
            routes = routes.reshape(len(x), -1)
            try:
                with cache.one_pass():
                    layer.request(routes, head[None, 1:])
                    outputs = np.asarray(layer.outputs(from_numpy(x), routes))
                    outputs = outputs[_rows_of(link.rank, link, layer.count, routes)]
            except Error as error:
                failure = np.frombuffer(str(error).encode(errors="replace"), np.uint8)
            answer = link.post(_pack(np.array(astuple(cache.stats), np.int64), outputs, failure), NOTHING)
