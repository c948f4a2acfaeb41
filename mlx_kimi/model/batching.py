"""Several sequences in one pass. Their rows are stacked, and only attention has to tell them apart."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx


class BatchedCache:
    """Stands for one layer's cache, where each sequence has its own. `counts` are their rows in the pass."""

    def __init__(self, caches: Sequence[Any], counts: Sequence[int]) -> None:
        self.caches, self.counts = caches, counts
        self.rows = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    # mlx-lm's models ask a cache for its parts, and for the mask.

    def __getitem__(self, part: int) -> "BatchedCache":
        return BatchedCache([cache[part] for cache in self.caches], self.counts)

    def make_mask(self, _: int, **options: Any) -> list[Any]:
        return [cache.make_mask(count, **options) for cache, count in zip(self.caches, self.counts, strict=True)]


def split_batch(caches: Sequence[Any], *arrays: mx.array) -> list[tuple[Sequence[Any], Sequence[mx.array]]]:
    """For each sequence, its own of a layer's caches, and its rows of the arrays."""
    if not isinstance(caches[0], BatchedCache):
        return [(caches, arrays)]
    return [
        ([cache.caches[i] for cache in caches], [array[rows] for array in arrays])
        for i, rows in enumerate(caches[0].rows)
    ]


def join_batch(arrays: list[mx.array]) -> mx.array:
    return mx.concatenate(arrays) if len(arrays) > 1 else arrays[0]
