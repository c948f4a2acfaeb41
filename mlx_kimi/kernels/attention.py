"""Scaled dot-product attention for mlx-lm's models, in memory that does not grow with tokens times context length.

The arguments are those of `mx.fast.scaled_dot_product_attention`.
"""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu, native

BLOCK_SCORES = 2**22  # The number of attention scores that the reference implementation holds at a time.
MAX_PRODUCTS_PER_CALL = 10**10  # Multiplications in one call to C, which Ctrl-C cannot interrupt.
_MAX_KEY_WIDTH = 4096
FUSED_WIDTHS = (64, 72, 80, 96, 128, 192, 256)  # The head widths that MLX's fused kernel for many queries accepts.
MIN_FUSED_QUERIES = 9  # With fewer queries, MLX chooses among other kernels.
_FUSED = "MLX's fused attention"
_fused_signatures: set[object] = set()  # The (head width, dtype) pairs that the fused kernel has already run with.


def reference(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    mask: mx.array | str | None,
    sinks: mx.array | None = None,
) -> mx.array:
    """Attends a block of queries at a time, which bounds the memory for scores."""
    tokens, keys = q.shape[2], k.shape[2]
    step = max(1, BLOCK_SCORES // (q.shape[1] * keys))
    blocks = []
    for start in range(0, tokens, step):
        end = min(start + step, tokens)
        seen = keys
        block_mask = mask
        if isinstance(mask, str):  # The "causal" mask aligns the last query with the last key.
            seen = keys - tokens + end
        elif isinstance(mask, mx.array) and mask.ndim > 1 and mask.shape[-2] > 1:
            block_mask = mask[..., start:end, :]
        blocks.append(
            mx.fast.scaled_dot_product_attention(
                q[:, :, start:end], k[:, :, :seen], v[:, :, :seen], scale=scale, mask=block_mask, sinks=sinks
            )
        )
        if tokens > step:
            mx.eval(blocks[-1])
    return mx.concatenate(blocks, axis=2)


def cpu_supports(key_width: int, value_width: int) -> bool:
    """Whether the C attention kernel accepts keys and values of these widths."""
    return key_width % native.LANES == value_width % native.LANES == 0 and key_width <= _MAX_KEY_WIDTH


def float32_rows(array: mx.array) -> np.ndarray:
    """Returns the array as float32 with contiguous rows, without copying a cache that is a slice of a longer array."""
    strided = np.asarray(array.astype(mx.float32))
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
    """Runs the C attention kernel, which fills `out` and `log_sums` (the log of each softmax's denominator).

    q is [groups, rows, width]. Each row attends to the first `visible[row]` keys of its group.
    """
    groups, rows, key_width = q.shape
    strides = [stride // 4 for array in (k, v) for stride in (array.strides[1], array.strides[0])]
    step = max(96, MAX_PRODUCTS_PER_CALL // (k.shape[1] * (key_width + v.shape[2])))
    calls = [(0, groups, 0, rows)]
    if groups * rows > step:
        calls = [(group, 1, row, min(step, rows - row)) for group in range(groups) for row in range(0, rows, step)]
    for group, group_count, row, row_count in calls:
        arrays = q[group, row:], k[group], v[group], visible[row:], out[group, row:], log_sums[group, row:]
        sizes = group_count, row_count, key_width, v.shape[2]
        library.call_with_struct("attention", arrays, *sizes, *strides, float(scale))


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
    if batch > 1 or isinstance(mask, mx.array) or sinks is not None or not cpu_supports(width, v.shape[3]):
        return reference(q, k, v, scale, mask, sinks)
    mx.eval(q, k, v)  # Evaluate them together, in one trip through the scheduler.
    groups, keys = k.shape[1:3]
    visible = np.arange(keys - tokens + 1, keys + 1) if mask else np.full(tokens, keys)
    visible = np.tile(visible.astype(np.int32), heads // groups)
    y, y_view = native.output(1, heads, tokens, v.shape[3])
    queries = native.floats(q).reshape(groups, -1, width)
    out = y_view.reshape(groups, len(visible), -1)
    log_sums = np.empty(out.shape[:2], np.float32)
    attend(library, queries, float32_rows(k)[0], float32_rows(v)[0], visible, scale, out, log_sums)
    return y.astype(q.dtype)


def fused_width(width: int, dtype: mx.Dtype = mx.float32) -> int | None:
    """Returns the smallest head width, at least `width`, for which MLX has a fused kernel that loads, or None.

    MLX's kernel for width 192 in float32 does not load: it needs 40 KB of threadgroup memory, and a GPU has 32.
    """
    usable = (fused for fused in FUSED_WIDTHS if (fused, dtype) != (192, mx.float32))
    return next((fused for fused in usable if fused >= width), None)


def _zero_padded(heads: mx.array, width: int) -> mx.array:
    if heads.shape[-1] == width:
        return heads
    return mx.pad(heads, [(0, 0), (0, 0), (0, 0), (0, width - heads.shape[-1])])


def metal(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: mx.array | str | None, sinks: mx.array | None = None
) -> mx.array:
    """Runs MLX's fused kernel, with the heads padded with zeros to a width that the kernel accepts.

    That kernel stores no scores, so the queries need not be split into blocks.
    """
    dtype = mx.result_type(q, k, v)
    width = fused_width(max(q.shape[-1], v.shape[-1]), dtype)
    if width is None or q.shape[2] < MIN_FUSED_QUERIES:
        return reference(q, k, v, scale, mask, sinks)
    padded = [_zero_padded(array, width) for array in (q, k, v)]
    with gpu.reporting_failure(_FUSED):
        out = mx.fast.scaled_dot_product_attention(*padded, scale=scale, mask=mask, sinks=sinks, force_fused=True)
    gpu.evaluate_first_use(_FUSED, (width, dtype), _fused_signatures, padded, [out])
    return out[..., : v.shape[-1]]
