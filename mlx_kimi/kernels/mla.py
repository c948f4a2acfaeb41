"""All of multi-head latent attention between its projections, as `model/mla.py` states it.

q is [tokens, heads, width], for the newest tokens of the latent cache `pages`. The result is [tokens, heads, values].
With `chosen` [tokens, top], a token attends only to those of its positions that it sees.

There are two ways to compute it. *Absorbed*, kv_b_proj is applied to the queries and the outputs, and K3 takes 1,088
products for each head, token and position. *Expanded*, it is applied to every latent first, and they take 512.
That would be 320, but MLX's fused attention needs both keys and values padded to one of its widths.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import attention, latent_attention, latent_pages, per_head
from mlx_kimi.quants import Matrix
from mlx_kimi.utils.units import MiB, ceil_div

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels

QUERY_BLOCK = 64  # tokens that attend at a time: an absorbed query is three times as wide as a plain one
SPARSE_RUN = 8  # tokens whose chosen latents are gathered at a time
MIN_EXPANDED_TOKENS = 192  # about from which expanding K3's latents is faster than absorbing
_MAX_DISPATCH_SCORES = 2**30  # of one head
_GROUP_KEY_BYTES = 64 * MiB  # of the heads that are expanded at a time
# Positions for each token, up to which they are expanded. Beyond, a group of heads would have too few queries to fill a
# GPU, and the keys would take more memory than the rest of the pass.
_MAX_EXPANDED_RATIO = 64


class Projections(NamedTuple):
    """Where the two halves of kv_b_proj lie, as `per_head` takes them."""

    keys: Matrix
    key_rows: range
    keys_transposed: bool  # whether a head's block maps latents to keys, so that absorbing takes its transpose
    values: Matrix
    value_rows: range

    @property
    def rank(self) -> int:
        return self.values.cols

    @property
    def key_width(self) -> int:
        """Of the part of a key that comes from the latent."""
        return len(self.key_rows) if self.keys_transposed else self.keys.cols


def query_blocks(offset: int, tokens: int, page_rows: int) -> list[slice]:
    """Cuts the tokens that follow `offset` into the blocks that attend at a time. Each lies within one page."""
    crosses = offset % page_rows + tokens > page_rows
    first = -offset % QUERY_BLOCK if crosses else 0
    return [slice(*ends) for ends in pairwise([0, *range(first or QUERY_BLOCK, tokens, QUERY_BLOCK), tokens])]


def absorb(kernels: "Kernels", q: mx.array, projections: Projections) -> mx.array:
    """The queries in the latents' space."""
    width = projections.key_width
    return mx.concatenate([kernels.per_head(q[..., :width], *projections[:3]), q[..., width:]], axis=-1)


def composed(
    kernels: "Kernels", q: mx.array, pages: Sequence[Matrix], projections: Projections, chosen: mx.array | None
) -> mx.array:
    """Absorbed, a block of tokens at a time."""
    offset, rank, scale = sum(page.rows for page in pages) - len(q), projections.rank, q.shape[-1] ** -0.5
    outputs: list[mx.array] = []
    for block in query_blocks(offset, len(q), pages[0].rows):
        if outputs:
            mx.eval(outputs[-1])  # so that only one block's temporaries are alive
        absorbed, visible = absorb(kernels, q[block], projections), offset + block.start + 1
        if chosen is None:
            out = _attend_to_all(kernels, absorbed, pages, rank, visible, scale)
        else:
            out = _attend_to_chosen(kernels, absorbed, pages, rank, visible, scale, np.array(chosen)[block])
        outputs.append(kernels.per_head(out.astype(q.dtype), *projections[3:], False))
    return mx.concatenate(outputs)


def _attend_to_all(
    kernels: "Kernels", q: mx.array, pages: Sequence[Matrix], rank: int, visible: int, scale: float
) -> mx.array:
    def by_page() -> Iterator[tuple[mx.array, mx.array]]:
        end = visible + len(q) - 1
        for first, page in zip(range(0, end, pages[0].rows), pages, strict=False):
            seen = page.take(slice(end - first)) if end - first < page.rows else page
            yield kernels.latent_attention(q, latent_pages.dequantize(kernels, seen), rank, visible - first, scale)

    results = by_page()
    out, log_sum = next(results)
    for page_out, page_log_sum in results:  # each page counts by its share of the softmax's denominator
        out = out + mx.sigmoid(page_log_sum - log_sum) * (page_out - out)
        log_sum = mx.logaddexp(log_sum, page_log_sum)
        mx.async_eval(out, log_sum)
    return out


def _attend_to_chosen(
    kernels: "Kernels", q: mx.array, pages: Sequence[Matrix], rank: int, visible: int, scale: float, chosen: np.ndarray
) -> mx.array:
    seen, outputs = [row[row < visible + i] for i, row in enumerate(chosen)], []
    for start in range(0, len(q), SPARSE_RUN):
        gathered = latent_pages.gather(kernels, pages, seen[start : start + SPARSE_RUN], q.shape[-1])
        for i, latents in enumerate(gathered, start):
            outputs.append(kernels.latent_attention(q[i : i + 1], latents, rank, len(latents), scale)[0])
        mx.eval(outputs[start:])
    return mx.concatenate(outputs)


def metal(
    kernels: "Kernels", q: mx.array, pages: Sequence[Matrix], projections: Projections, chosen: mx.array | None
) -> mx.array:
    """Stores no scores and never waits: expanded for many tokens, and absorbed for few."""
    (tokens, _, width), positions = q.shape, sum(page.rows for page in pages)
    if "per_head" not in kernels.fast or not latent_attention.metal_covers(pages[0].cols, projections.rank):
        return composed(kernels, q, pages, projections, chosen)
    head_width = attention.fused_width(max(width, len(projections.value_rows)), q.dtype)
    if head_width and chosen is None and positions <= max_expanded_positions(tokens):
        return _expanded(kernels, q, pages, projections, max(1, _GROUP_KEY_BYTES // (4 * positions * head_width)))
    outputs = []
    for start in range(0, tokens, QUERY_BLOCK):
        block = slice(start, start + QUERY_BLOCK)
        latent_part = per_head.metal(q[block], *projections[:3])
        visible, listed = positions - tokens + start + 1, None if chosen is None else chosen[block]
        out, _ = latent_attention.over_pages(
            latent_part, q[block], pages, projections.rank, visible, width**-0.5, listed
        )
        outputs.append(per_head.metal(out, *projections[3:], False))
        if tokens > QUERY_BLOCK:
            mx.async_eval(outputs[-1])  # in order, so that one block's temporaries are freed before the next's are made
    return mx.concatenate(outputs)


def max_expanded_positions(tokens: int) -> int:
    """The longest context that a pass of so many tokens expands."""
    return _MAX_EXPANDED_RATIO * tokens if tokens >= MIN_EXPANDED_TOKENS else 0


def _expanded(
    kernels: "Kernels", q: mx.array, pages: Sequence[Matrix], projections: Projections, group: int
) -> mx.array:
    """With MLX's fused attention, for `group` heads at a time."""
    heads, rank = q.shape[1], projections.rank
    latents = mx.concatenate([kernels.unpack(page) for page in pages]).astype(q.dtype)
    compressed, shared_keys = mx.split(latents, [rank], axis=1)

    def head_weights(matrix: Matrix, rows: range, group_heads: range) -> mx.array:
        each = matrix.rows // heads
        weights = kernels.unpack(matrix.take(slice(each * group_heads.start, each * group_heads.stop)))
        return weights.reshape(len(group_heads), each, -1)[:, rows.start : rows.stop].astype(q.dtype)

    outputs = []
    for first in range(0, heads, group):
        group_heads = range(first, min(first + group, heads))
        key_weights = head_weights(projections.keys, projections.key_rows, group_heads)
        k = compressed @ (key_weights.swapaxes(1, 2) if projections.keys_transposed else key_weights)
        k = mx.concatenate([k, mx.broadcast_to(shared_keys, (len(group_heads), *shared_keys.shape))], axis=-1)
        v = compressed @ head_weights(projections.values, projections.value_rows, group_heads).swapaxes(1, 2)
        queries = q[:, first : first + group].swapaxes(0, 1)
        outputs.append(_causal_attention(kernels, queries[None], k[None], v[None])[0].swapaxes(0, 1))
        mx.async_eval(outputs[-1])  # in order, so that one group's keys are freed before the next's are made
    return mx.concatenate(outputs, axis=1)


def _causal_attention(kernels: "Kernels", q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """In blocks of queries, so that no dispatch runs for long enough to alarm the display's watchdog."""
    tokens, positions = q.shape[2], k.shape[2]
    count, blocks = ceil_div(tokens * positions, _MAX_DISPATCH_SCORES), []
    for start, end in pairwise(tokens * i // count for i in range(count + 1)):
        seen = slice(positions - tokens + end)
        blocks.append(
            kernels.attention(q[:, :, start:end], k[:, :, seen], v[:, :, seen], q.shape[-1] ** -0.5, "causal")
        )
    return mx.concatenate(blocks, axis=2)


class Shape(NamedTuple):
    """The sizes of a model's latent attention."""

    heads: int
    rank: int
    key_width: int  # from the latent
    shared_width: int  # of the rest of a key, which all heads share
    value_width: int

    def expansion_bytes(self, tokens: int, context: int) -> int:
        """The most that expanding holds: two copies of the latents, and a group's weights, keys and values."""
        positions = min(context, max_expanded_positions(tokens))
        head_bytes = 4 * positions * (attention.fused_width(self.key_width + self.shared_width) or 0)
        group_bytes = min(self.heads * head_bytes, max(_GROUP_KEY_BYTES, head_bytes))
        weights = 8 * self.heads * self.rank * (self.key_width + self.value_width) if positions else 0
        return 8 * positions * (self.rank + self.shared_width) + weights + 4 * group_bytes
