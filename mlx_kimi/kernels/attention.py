"""Attention as mlx-lm's models call it, in memory that does not grow with tokens times context.

The arguments are those of `mx.fast.scaled_dot_product_attention`.
"""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu, native

BLOCK_SCORES = 2**22  # held at a time
_PRODUCTS_A_CALL = 10**10  # C cannot be interrupted
_WIDEST_KEY = 4096
FUSED_WIDTHS = (64, 72, 80, 96, 128, 192, 256)  # of the heads that MLX's kernel for many queries takes
MIN_FUSED_QUERIES = 9  # with fewer, MLX chooses among other kernels
_FUSED = "MLX's fused attention"
_fused_signatures: set[object] = set()


def plain(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    mask: mx.array | str | None,
    sinks: mx.array | None = None,
) -> mx.array:
    tokens, keys = q.shape[2], k.shape[2]
    step = max(1, BLOCK_SCORES // (q.shape[1] * keys))
    blocks = []
    for start in range(0, tokens, step):
        end = min(start + step, tokens)
        seen = keys - tokens + end if isinstance(mask, str) else keys  # "causal" aligns the last query and key
        part = mask[..., start:end, :] if isinstance(mask, mx.array) and mask.ndim > 1 and mask.shape[-2] > 1 else mask
        blocks.append(
            mx.fast.scaled_dot_product_attention(
                q[:, :, start:end], k[:, :, :seen], v[:, :, :seen], scale=scale, mask=part, sinks=sinks
            )
        )
        if tokens > step:
            mx.eval(blocks[-1])
    return mx.concatenate(blocks, axis=2)


def covers(key_width: int, value_width: int) -> bool:
    return key_width % native.LANES == value_width % native.LANES == 0 and key_width <= _WIDEST_KEY


def rows_of(array: mx.array) -> np.ndarray:
    """Float32 with contiguous rows. A cache is a slice of a longer array, and is not copied."""
    strided = np.asarray(native.as_type(array, mx.float32))
    return strided if strided.strides[-1] == 4 else np.ascontiguousarray(strided)


def attend(
    library: native.Library,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    visible: np.ndarray,
    scale: float,
    out: np.ndarray,
    log_sums: np.ndarray,
) -> None:
    """Each row of q [groups, rows, ·] attends to the first `visible[row]` keys of its group."""
    groups, rows, key_width = q.shape
    strides = [stride // 4 for array in (k, v) for stride in (array.strides[1], array.strides[0])]
    step = max(96, _PRODUCTS_A_CALL // (k.shape[1] * (key_width + v.shape[2])))
    calls = [(0, groups, 0, rows)]
    if groups * rows > step:
        calls = [(group, 1, row, min(step, rows - row)) for group in range(groups) for row in range(0, rows, step)]
    for group, group_count, row, row_count in calls:
        arrays = q[group, row:], k[group], v[group], visible[row:], out[group, row:], log_sums[group, row:]
        sizes = group_count, row_count, key_width, v.shape[2]
        library.call_with_struct("attention", *arrays, *sizes, *strides, float(scale))


def cpu(
    library: native.Library,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    mask: mx.array | str | None,
    sinks: mx.array | None = None,
) -> mx.array:
    batch, heads, tokens, width = q.shape
    if batch > 1 or isinstance(mask, mx.array) or sinks is not None or not covers(width, v.shape[3]):
        return plain(q, k, v, scale, mask, sinks)
    mx.eval(q, k, v)  # in one trip through the scheduler
    groups, keys = k.shape[1:3]
    visible = np.arange(keys - tokens + 1, keys + 1) if mask else np.full(tokens, keys)
    visible = np.tile(visible.astype(np.int32), heads // groups)
    y, into = native.output(1, heads, tokens, v.shape[3])
    queries, out = native.floats(q).reshape(groups, -1, width), into.reshape(groups, len(visible), -1)
    attend(library, queries, rows_of(k)[0], rows_of(v)[0], visible, scale, out, np.empty(out.shape[:2], np.float32))
    return native.as_type(y, q.dtype)


def fused_width(width: int, dtype: mx.Dtype = mx.float32) -> int | None:
    """The narrowest head that holds `width` and for which MLX has a fused kernel that loads.

    Its kernel for 192 in float32 needs 40 KB of threadgroup memory, and a GPU has 32.
    """
    return next((fused for fused in FUSED_WIDTHS if fused >= width and (fused, dtype) != (192, mx.float32)), None)


def metal(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: mx.array | str | None, sinks: mx.array | None = None
) -> mx.array:
    """MLX's fused kernel stores no scores, so many queries need no blocks. Heads are padded with zeros to suit it."""
    dtype = mx.result_type(q, k, v)
    width = fused_width(max(q.shape[-1], v.shape[-1]), dtype)
    if width is None or q.shape[2] < MIN_FUSED_QUERIES:
        return plain(q, k, v, scale, mask, sinks)
    padded = [a if a.shape[-1] == width else mx.pad(a, [*[(0, 0)] * 3, (0, width - a.shape[-1])]) for a in (q, k, v)]
    with gpu.reporting_failure(_FUSED):
        out = mx.fast.scaled_dot_product_attention(*padded, scale=scale, mask=mask, sinks=sinks, force_fused=True)
    gpu.evaluate_first_use(_FUSED, (width, dtype), _fused_signatures, padded, [out])
    return out[..., : v.shape[-1]]
