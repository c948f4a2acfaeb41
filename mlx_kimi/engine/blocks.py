"""Lays the sequences of a forward pass end to end, and cuts those rows into the blocks that a network takes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.model.batching import BatchedCache
from mlx_kimi.model.cache import LayerCache
from mlx_kimi.model.network import Block, ImageEmbeddings
from mlx_kimi.utils.routing_options import EXACT, Routing
from mlx_kimi.utils.units import ceil_div


class BatchEntry(NamedTuple):
    """One sequence's part of a forward pass."""

    ids: Sequence[int]
    cache: Sequence[LayerCache]
    num_logits: int = 1  # logits are computed for this many of its last tokens
    images: ImageEmbeddings = ()
    routing: Routing = EXACT
    is_decoding: bool = False  # whether the tokens are a reply's, and not a prompt's


def even_ends(total: int, limit: int) -> list[int]:
    """Divides `total` rows into as few equal parts of at most `limit` as possible. Returns where each part ends."""
    num_parts = ceil_div(total, limit)
    return [total * (i + 1) // num_parts for i in range(num_parts)]


def make_blocks(batch: Sequence[BatchEntry], max_rows: int) -> list[Block]:
    """Returns the rows of a forward pass, in equal blocks of at most `max_rows`."""
    spans = list(pairwise(accumulate((len(entry.ids) for entry in batch), initial=0)))
    blocks = []
    for start, end in pairwise([0, *even_ends(spans[-1][1], max_rows)]):
        parts = [
            _cut(entry, max(start, first) - first, min(end, last) - first)
            for entry, (first, last) in zip(batch, spans, strict=True)
            if first < end and start < last
        ]
        blocks.append(_join(parts))
    return blocks


def _cut(entry: BatchEntry, start: int, end: int) -> BatchEntry:
    """Returns an entry for the tokens [start, end) of `entry`."""
    first_logit = len(entry.ids) - entry.num_logits
    images = [
        (max(0, position - start), embeddings[max(0, start - position) : end - position])
        for position, embeddings in entry.images
        if position < end and start < position + len(embeddings)
    ]
    return BatchEntry(entry.ids[start:end], entry.cache, max(0, end - max(start, first_logit)), images)


def _join(entries: Sequence[BatchEntry]) -> Block:
    ids: list[int] = []
    logit_rows: list[int] = []
    images = []
    for entry in entries:
        images += [(len(ids) + position, embeddings) for position, embeddings in entry.images]
        ids += entry.ids
        logit_rows += range(len(ids) - entry.num_logits, len(ids))

    cache: list[Any] = list(entries[0].cache)
    if len(entries) > 1:
        counts = [len(entry.ids) for entry in entries]
        cache = [BatchedCache(layers, counts) for layers in zip(*(entry.cache for entry in entries), strict=True)]
    return Block(mx.array(ids), cache, np.array(logit_rows, int) if len(logit_rows) < len(ids) else None, images)
