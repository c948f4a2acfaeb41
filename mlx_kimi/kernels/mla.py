"""Multi-head latent attention (MLA) from its queries up to its output projection, as `model/kimi/mla.py` states it.

q is [tokens, heads, width], and belongs to the newest tokens of the latent cache `pages`. The result is
[tokens, heads, value width]. With `chosen` [tokens, top], a token attends only to its chosen positions that are also
visible to it.

There are two ways to compute MLA. The *absorbed* way applies kv_b_proj to the queries and the outputs, and in K3 takes
1,088 multiplications for each head, token and position. The *expanded* way first applies kv_b_proj to every latent, and
takes 512. It would take 320, but MLX's fused attention needs both keys and values padded to one of its head widths.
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

QUERY_BLOCK = 64  # Tokens that attend at a time, because an absorbed query is three times as wide as an ordinary one.
SPARSE_BLOCK = 8  # Tokens whose chosen latents are gathered at a time.
MIN_EXPANDED_TOKENS = 192  # From about this many tokens, expanding K3's latents is faster than absorbing.
MAX_DISPATCH_SCORES = 2**30  # Attention scores of one head in one dispatch.
GROUP_KEY_BYTES = 64 * MiB  # The size of the keys of the group of heads that is expanded at a time.
# Latents are expanded only up to this many cached positions per new token. Beyond that, a group of heads would have too
# few queries to fill a GPU, and the keys would take more memory than the rest of the forward pass.
_MAX_EXPANDED_RATIO = 64


class Projections(NamedTuple):
    """The key and value halves of kv_b_proj, each as a matrix and the rows of a head's block, as in `per_head`."""

    keys: Matrix
    key_rows: range
    keys_transposed: bool  # Whether a head's block maps latents to keys, so that absorbing needs its transpose.
    values: Matrix
    value_rows: range

    @property
    def rank(self) -> int:
        return self.values.cols

    @property
    def key_width(self) -> int:
        """The width of the part of a key that is computed from the latent."""
        return len(self.key_rows) if self.keys_transposed else self.keys.cols


def query_blocks(offset: int, tokens: int, page_rows: int) -> list[slice]:
    """Splits `tokens` new tokens, which follow `offset` cached ones, into blocks that each lie within one page."""
    crosses_page = offset % page_rows + tokens > page_rows
    first_end = QUERY_BLOCK - offset % QUERY_BLOCK if crosses_page else QUERY_BLOCK
    boundaries = [0, *range(first_end, tokens, QUERY_BLOCK), tokens]
    return [slice(start, end) for start, end in pairwise(boundaries)]


def absorb(kernels: "Kernels", q: mx.array, projections: Projections) -> mx.array:
    """Projects the queries into the space of the latents, so that they can be scored against the cache directly."""
    from_latent, shared = kernels.split(q, projections.key_width)
    return kernels.join(kernels.per_head(from_latent, *projections[:3]), shared)


def composed(
    kernels: "Kernels", q: mx.array, pages: Sequence[Matrix], projections: Projections, chosen: mx.array | None
) -> mx.array:
    """Computes MLA the absorbed way, a block of tokens at a time."""
    offset = sum(page.rows for page in pages) - len(q)
    rank = projections.rank
    scale = q.shape[-1] ** -0.5
    outputs: list[mx.array] = []
    for block in query_blocks(offset, len(q), pages[0].rows):
        queries = q[block]
        # The previous block's output is evaluated now, so that only one block's temporaries are alive at a time. The
        # inputs share that trip through MLX's scheduler.
        mx.eval(outputs[-1:], queries, pages[-1].parts)
        absorbed = absorb(kernels, queries, projections)
        visible = offset + block.start + 1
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
    for page_out, page_log_sum in results:  # Each page is weighted by its share of the softmax's denominator.
        out = out + mx.sigmoid(page_log_sum - log_sum) * (page_out - out)
        log_sum = mx.logaddexp(log_sum, page_log_sum)
        mx.async_eval(out, log_sum)
    return out


def _attend_to_chosen(
    kernels: "Kernels", q: mx.array, pages: Sequence[Matrix], rank: int, visible: int, scale: float, chosen: np.ndarray
) -> mx.array:
    seen = [row[row < visible + i] for i, row in enumerate(chosen)]
    outputs = []
    for start in range(0, len(q), SPARSE_BLOCK):
        gathered = latent_pages.gather(kernels, pages, seen[start : start + SPARSE_BLOCK], q.shape[-1])
        for i, latents in enumerate(gathered, start):
            outputs.append(kernels.latent_attention(q[i : i + 1], latents, rank, len(latents), scale)[0])
        mx.eval(outputs[start:])
    return mx.concatenate(outputs)


def metal(
    kernels: "Kernels", q: mx.array, pages: Sequence[Matrix], projections: Projections, chosen: mx.array | None
) -> mx.array:
    """Computes MLA the expanded way for many tokens and the absorbed way for few, with no stored scores or waits."""
    tokens, _, width = q.shape
    positions = sum(page.rows for page in pages)
    if "per_head" not in kernels.fast or not latent_attention.metal_supports(pages[0].cols, projections.rank):
        return composed(kernels, q, pages, projections, chosen)
    head_width = attention.fused_width(max(width, len(projections.value_rows)), q.dtype)
    if head_width and chosen is None and positions <= max_expanded_positions(tokens):
        return _expanded(kernels, q, pages, projections, max(1, GROUP_KEY_BYTES // (4 * positions * head_width)))
    outputs = []
    for start in range(0, tokens, QUERY_BLOCK):
        block = slice(start, start + QUERY_BLOCK)
        queries = q[block]
        latent_part = per_head.metal(queries, *projections[:3])
        visible = positions - tokens + start + 1
        block_chosen = None if chosen is None else chosen[block]
        out, _ = latent_attention.over_pages(
            latent_part, queries, pages, projections.rank, visible, width**-0.5, block_chosen
        )
        outputs.append(per_head.metal(out, *projections[3:], False))
        if tokens > QUERY_BLOCK:
            # Start now, so that this block's temporaries are freed before the next block runs.
            mx.async_eval(outputs[-1])
    return mx.concatenate(outputs)


def max_expanded_positions(tokens: int) -> int:
    """Returns the longest context for which a forward pass of `tokens` tokens expands the latents."""
    return _MAX_EXPANDED_RATIO * tokens if tokens >= MIN_EXPANDED_TOKENS else 0


def _expanded(
    kernels: "Kernels", q: mx.array, pages: Sequence[Matrix], projections: Projections, group: int
) -> mx.array:
    """Computes MLA the expanded way with MLX's fused attention, for `group` heads at a time."""
    heads, rank = q.shape[1], projections.rank
    latents = mx.concatenate([kernels.unpack(page) for page in pages]).astype(q.dtype)
    compressed, shared_keys = mx.split(latents, [rank], axis=1)

    def head_weights(matrix: Matrix, rows: range, group_heads: range) -> mx.array:
        head_rows = matrix.rows // heads
        weights = kernels.unpack(matrix.take(slice(head_rows * group_heads.start, head_rows * group_heads.stop)))
        return weights.reshape(len(group_heads), head_rows, -1)[:, rows.start : rows.stop].astype(q.dtype)

    outputs = []
    for first in range(0, heads, group):
        group_heads = range(first, min(first + group, heads))
        key_weights = head_weights(projections.keys, projections.key_rows, group_heads)
        k = compressed @ (key_weights.swapaxes(1, 2) if projections.keys_transposed else key_weights)
        k = mx.concatenate([k, mx.broadcast_to(shared_keys, (len(group_heads), *shared_keys.shape))], axis=-1)
        v = compressed @ head_weights(projections.values, projections.value_rows, group_heads).swapaxes(1, 2)
        queries = q[:, first : first + group].swapaxes(0, 1)
        outputs.append(_causal_attention(kernels, queries[None], k[None], v[None])[0].swapaxes(0, 1))
        mx.async_eval(outputs[-1])  # Start now, so that this group's keys are freed before the next group's are made.
    return mx.concatenate(outputs, axis=1)


def _causal_attention(kernels: "Kernels", q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """Attends a block of queries at a time, so that no dispatch runs long enough to trigger macOS's GPU watchdog."""
    tokens, positions = q.shape[2], k.shape[2]
    count = ceil_div(tokens * positions, MAX_DISPATCH_SCORES)
    blocks = []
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
    key_width: int  # The width of the part of a key that is computed from the latent.
    shared_width: int  # The width of the rest of a key, which all heads share.
    value_width: int

    def expansion_bytes(self, tokens: int, context: int) -> int:
        """Returns the expanded way's peak memory: two copies of the latents, and a group's weights, keys and values."""
        positions = min(context, max_expanded_positions(tokens))
        head_bytes = 4 * positions * (attention.fused_width(self.key_width + self.shared_width) or 0)
        group_bytes = min(self.heads * head_bytes, max(GROUP_KEY_BYTES, head_bytes))
        weights = 8 * self.heads * self.rank * (self.key_width + self.value_width) if positions else 0
        return 8 * positions * (self.rank + self.shared_width) + weights + 4 * group_bytes
