"""Several sequences in one forward pass. Their tokens are concatenated, with no padding and no batch axis.

Only attention has to tell the sequences apart, so it splits the batch, attends for each, and joins the results.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx


def consecutive_rows(counts: Sequence[int], first: int = 0) -> list[slice]:
    """Returns the rows of groups of tokens that are laid end to end, starting at row `first`."""
    return [slice(*ends) for ends in pairwise(accumulate(counts, initial=first))]


class BatchedCache:
    """One layer's caches for all the sequences of a forward pass, with each sequence's number of new tokens."""

    def __init__(self, caches: Sequence[Any], counts: Sequence[int]) -> None:
        self.caches = caches
        self.counts = counts
        self.rows = consecutive_rows(counts)


def split_batch(caches: Sequence[Any], *arrays: mx.array) -> list[tuple[Sequence[Any], Sequence[mx.array]]]:
    """Splits a layer's caches and arrays by sequence. Returns (its caches, its rows of each array) for each one."""
    if not isinstance(caches[0], BatchedCache):
        return [(caches, arrays)]
    return [
        ([cache.caches[i] for cache in caches], [array[rows] for array in arrays])
        for i, rows in enumerate(caches[0].rows)
    ]


def join_batch(arrays: list[mx.array]) -> mx.array:
    """Concatenates the sequences' outputs. A single one is not copied."""
    return mx.concatenate(arrays) if len(arrays) > 1 else arrays[0]
