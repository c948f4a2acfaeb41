"""Causal attention of q [tokens, heads, width] to one page of cached latents [keys, width] that all heads share.

A latent serves as the key, and its first `rank` elements as the value. The first token sees the first `visible`
latents, and each later token sees one more. The operation returns the output and the log of each softmax's denominator,
[tokens, heads, 1], which is needed to combine the results of several pages. Both are float32.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import attention, gpu, native
from mlx_kimi.quants import Affine, Dense, Encoding, Matrix
from mlx_kimi.utils.memory import from_numpy
from mlx_kimi.utils.units import ceil_div

_GROUP_HEADS = 8  # The number of heads that one threadgroup of latent_attention.metal computes.
_MAX_METAL_WIDTH = 640  # The widest latent that fits in a threadgroup's registers.

# The positions are split among threadgroups until there are _MIN_GROUPS of those, which keep a large GPU busy.
_MIN_GROUPS = 384
_MAX_SPLITS = 32
_MIN_SPLIT_POSITIONS = 32


def reference(q: mx.array, latents: mx.array, rank: int, visible: int, scale: float) -> tuple[mx.array, mx.array]:
    tokens, heads, _ = q.shape
    step = max(1, attention.BLOCK_SCORES // (heads * len(latents)))
    latents = latents.astype(mx.float32)
    outs, log_sums = [], []
    for start in range(0, tokens, step):
        block = q[start : start + step].astype(mx.float32)
        keys = latents[: visible + start + len(block) - 1]
        scores = (block * scale) @ keys.T
        if visible + start < len(keys):
            seen = mx.arange(len(keys)) < mx.arange(len(block))[:, None, None] + (visible + start)
            scores = mx.where(seen, scores, -mx.inf)
        outs.append(mx.softmax(scores, axis=-1) @ keys[:, :rank])
        log_sums.append(mx.logsumexp(scores, axis=-1, keepdims=True))
        if tokens > step:
            mx.eval(outs[-1], log_sums[-1])
    return mx.concatenate(outs), mx.concatenate(log_sums)


def cpu(
    library: native.Library, q: mx.array, latents: mx.array, rank: int, visible: int, scale: float
) -> tuple[mx.array, mx.array]:
    tokens, heads, width = q.shape
    if not attention.cpu_supports(width, rank):
        return reference(q, latents, rank, visible, scale)
    mx.eval(q, latents)  # Evaluate them together, in one trip through the scheduler.
    keys = attention.float32_rows(latents)[None]
    seen = np.arange(visible, visible + tokens, dtype=np.int32).clip(max=len(latents)).repeat(heads)
    y, y_view = native.output(tokens, heads, rank)
    log_sums, log_sums_view = native.output(tokens, heads, 1)
    queries = native.floats(q).reshape(1, -1, width)
    outputs = y_view.reshape(1, -1, rank), log_sums_view.reshape(1, -1)
    attention.attend(library, queries, keys, keys[..., :rank], seen, scale, *outputs)
    return y, log_sums


def metal(q: mx.array, latents: mx.array, rank: int, visible: int, scale: float) -> tuple[mx.array, mx.array]:
    if not metal_supports(latents.shape[1], rank):
        return reference(q, latents, rank, visible, scale)
    q = q.astype(mx.float32)
    return over_pages(q, q, [Dense(mx.float32).encode(latents)], rank, visible, scale)


def metal_supports(width: int, rank: int) -> bool:
    """Whether the Metal kernel of `over_pages` accepts latents of this width and rank."""
    return width % 2 == rank % 2 == 0 and gpu.MIN_DEVICE_SIZE <= rank <= width <= _MAX_METAL_WIDTH


def over_pages(
    q_latent: mx.array,
    q_rest: mx.array,
    pages: Sequence[Matrix],
    rank: int,
    visible: int,
    scale: float,
    chosen: mx.array | None = None,
    first_page: Matrix | None = None,
) -> tuple[mx.array, mx.array]:
    """Attends on Metal to all pages of a cache, in their stored encoding. The output has the queries' dtype.

    A query is the first `rank` elements of `q_latent` followed by the last elements of `q_rest`, which saves the caller
    a concatenation. With `chosen` [tokens, top], a token attends only to its chosen positions that are also visible to
    it. A `first_page` precedes the other pages, and may have another number of rows and another encoding.
    """
    dispatches = [pages[first : first + gpu.MAX_SOURCES] for first in range(0, len(pages), gpu.MAX_SOURCES)]
    if first_page:
        dispatches.insert(0, [first_page])
    tokens, heads, _ = q_latent.shape
    width = dispatches[0][0].cols
    chosen_count = 0 if chosen is None else chosen.shape[1]
    groups = tokens * ceil_div(heads, _GROUP_HEADS)
    positions = chosen_count or visible + tokens - 1
    splits = min(ceil_div(_MIN_GROUPS, groups), ceil_div(positions, _MIN_SPLIT_POSITIONS), _MAX_SPLITS)
    strides = q_latent.shape[2], q_rest.shape[2], q_rest.shape[2] - (width - rank)

    chosen = gpu.unused(mx.uint32) if chosen is None else gpu.in_device_memory(chosen)
    partial = gpu.unused(mx.float32)
    end = 0
    for bound in dispatches:
        if end >= visible + tokens - 1:
            break
        first, end = end, end + sum(page.rows for page in bound)
        # These are the members of the struct AttentionSizes in latents.h.
        sizes = tokens, heads, splits, first, end, bound[0].rows, visible, chosen_count, *strides
        attend = _attention_dispatch(bound[0].encoding, width, rank, tokens, heads, splits, scale, q_latent.dtype)
        size_table = from_numpy(np.array(sizes, np.uint32))
        sources = gpu.bind_sources([page.parts for page in bound])
        (partial,) = attend(q_latent, q_rest, size_table, chosen, partial, *sources)
    y, log_sums = _merge_dispatch(rank, tokens, heads, q_latent.dtype)(partial)
    return y, log_sums


@gpu.prepared
def _attention_dispatch(
    encoding: Encoding, width: int, rank: int, tokens: int, heads: int, splits: int, scale: float, dtype: mx.Dtype
) -> gpu.Dispatch:
    parts = encoding.parts(1, width)
    defines = {"WIDTH": width, "RANK": rank, "KIND": native.FLOAT_KINDS[parts[-1].dtype], "PARTS": len(parts)}
    defines |= gpu.dtype_defines(dtype)
    if isinstance(encoding, Affine):
        defines["GROUP"] = encoding.group
    variables = "q_latent", "q_rest", "size_table", "chosen", "previous", *gpu.source_names(len(parts))
    constants = {"scale": float(scale)}
    outputs = {"partial": gpu.Output((splits, tokens * heads, rank + 2))}
    groups = tokens * ceil_div(heads, _GROUP_HEADS), splits
    headers = "packed.h", "fragments.h", "latents.h"
    return gpu.Dispatch("latent_attention", defines, variables, constants, outputs, groups, headers=headers)


@gpu.prepared
def _merge_dispatch(rank: int, tokens: int, heads: int, dtype: mx.Dtype) -> gpu.Dispatch:
    outputs = {"y": gpu.Output((tokens, heads, rank), dtype), "log_sums": gpu.Output((tokens, heads, 1))}
    groups = ceil_div(rank, 64), tokens * heads
    return gpu.Dispatch("latent_attention_merge", gpu.dtype_defines(dtype), ["partial"], {}, outputs, groups, 64)
