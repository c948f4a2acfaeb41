"""Causal attention of q [tokens, heads, width] to one page of latents [keys, width] that all heads share.

A latent is its own key, and its first `rank` numbers are its value. The first token sees the first
`visible` latents, and each later token one more. Also gives the log of each softmax's
denominator, [tokens, heads, 1], by which the results of several pages are combined. Both are float32.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import attention, gpu, native
from mlx_kimi.quants import Affine, Dense, Matrix
from mlx_kimi.utils.memory import from_numpy
from mlx_kimi.utils.units import ceil_div

_GROUP_HEADS = 8  # that a threadgroup of latent_attention.metal takes
_MIN_GROUPS, _MAX_SPLITS, _MIN_SPLIT_POSITIONS = 384, 32, 32  # positions are split until a large GPU has enough work
_MAX_METAL_WIDTH = 640  # whose columns fit in a threadgroup's registers


def plain(q: mx.array, latents: mx.array, rank: int, visible: int, scale: float) -> tuple[mx.array, mx.array]:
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
    if not attention.covers(width, rank):
        return plain(q, latents, rank, visible, scale)
    mx.eval(q, latents)  # in one trip through the scheduler
    keys = attention.rows_of(latents)[None]
    seen = np.arange(visible, visible + tokens, dtype=np.int32).clip(max=len(latents)).repeat(heads)
    (y, into), (log_sums, logs_into) = native.output(tokens, heads, rank), native.output(tokens, heads, 1)
    queries = native.floats(q).reshape(1, -1, width)
    attention.attend(
        library,
        queries,
        keys,
        keys[..., :rank],
        seen,
        scale,
        into.reshape(1, -1, rank),
        logs_into.reshape(1, -1),
    )
    return y, log_sums


def metal(q: mx.array, latents: mx.array, rank: int, visible: int, scale: float) -> tuple[mx.array, mx.array]:
    if not metal_covers(latents.shape[1], rank):
        return plain(q, latents, rank, visible, scale)
    q = q.astype(mx.float32)
    return over_pages(q, q, [Dense(mx.float32).encode(latents)], rank, visible, scale)


def metal_covers(width: int, rank: int) -> bool:
    """Whether `over_pages` takes such latents."""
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
    """On Metal, over a whole cache in its own encoding. The output has the type of the queries.

    A query is the first `rank` numbers of `q_latent`, and then the last of `q_rest`, so that nothing is concatenated.
    With `chosen` [tokens, top], a token attends only to those of its positions that it sees. A `first_page` goes before
    the others, and may differ from them in its rows and its encoding.
    """
    dispatches = [pages[first : first + gpu.MAX_SOURCES] for first in range(0, len(pages), gpu.MAX_SOURCES)]
    dispatches = [[first_page], *dispatches] if first_page else dispatches
    (tokens, heads, _), width = q_latent.shape, dispatches[0][0].cols
    chosen_count, groups = 0 if chosen is None else chosen.shape[1], tokens * ceil_div(heads, _GROUP_HEADS)
    positions = chosen_count or visible + tokens - 1
    splits = min(ceil_div(_MIN_GROUPS, groups), ceil_div(positions, _MIN_SPLIT_POSITIONS), _MAX_SPLITS)
    strides = q_latent.shape[2], q_rest.shape[2], q_rest.shape[2] - (width - rank)

    partial, end = gpu.unused(mx.float32), 0
    for bound in dispatches:
        if end >= visible + tokens - 1:
            break
        first, end = end, end + sum(page.rows for page in bound)
        sizes = tokens, heads, splits, first, end, bound[0].rows, visible, chosen_count, *strides  # AttentionSizes
        defines = {"WIDTH": width, "RANK": rank, **_page_defines(bound[0]), **gpu.kinds(q_latent.dtype)}
        inputs: gpu.Inputs = {
            "q_latent": q_latent,
            "q_rest": q_rest,
            "size_table": from_numpy(np.array(sizes, np.uint32)),
            "chosen": gpu.unused(mx.uint32) if chosen is None else gpu.in_device_memory(chosen),
            "previous": partial,
            "scale": float(scale),
            **gpu.bind_sources([page.parts for page in bound]),
        }
        outputs = {"partial": gpu.Output((splits, tokens * heads, rank + 2))}
        headers = "packed.h", "fragments.h", "latents.h"
        (partial,) = gpu.launch("latent_attention", defines, inputs, outputs, (groups, splits), headers=headers)

    outputs = {"y": gpu.Output((tokens, heads, rank), q_latent.dtype), "log_sums": gpu.Output((tokens, heads, 1))}
    grid = ceil_div(rank, 64), tokens * heads
    y, log_sums = gpu.launch(
        "latent_attention_merge", gpu.kinds(q_latent.dtype), {"partial": partial}, outputs, grid, 64
    )
    return y, log_sums


def _page_defines(page: Matrix) -> gpu.Defines:
    """For latents.h."""
    group = {"GROUP": page.encoding.group} if isinstance(page.encoding, Affine) else {}
    return {**group, "KIND": native.FLOAT_KINDS[page.parts[-1].dtype], "PARTS": len(page.parts)}
