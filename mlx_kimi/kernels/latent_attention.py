"""Causal attention of q [tokens, heads, width] to one page of latents [keys, width] that all heads share.

A latent is its own key, and its first `rank` numbers are its value. The first token sees the first
`visible` latents, and each later token one more. Also gives the log of each softmax's
denominator, [tokens, heads, 1], by which the results of several pages are combined. Both are float32.
"""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import attention, native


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
