"""The MoE router's choice from logits [tokens, experts]: the `top_k` experts by σ(logit) + bias, and their weights.

Both results are [tokens, top_k], best first. The bias affects which experts are chosen, but not their weights.
"""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu, native
from mlx_kimi.utils.memory import from_numpy

Choice = tuple[mx.array, mx.array]
_MAX_METAL_EXPERTS = 4096  # All experts' scores must fit in one threadgroup's registers.


def reference(logits: mx.array, bias: mx.array, top_k: int, renormalize: bool, factor: float) -> Choice:
    scores = mx.sigmoid(logits)
    # The demo model is trained through this function, and sorting has no gradient.
    chosen = mx.argsort(mx.stop_gradient(-(scores + bias)), axis=-1)[:, :top_k]
    weights = mx.take_along_axis(scores, chosen, axis=-1)
    total = weights.sum(axis=-1, keepdims=True) + 1e-20 if renormalize else 1
    return chosen, weights / total * factor


def cpu(
    library: native.Library, logits: mx.array, bias: mx.array, top_k: int, renormalize: bool, factor: float
) -> Choice:
    """Routes in NumPy, which for one token is faster than a trip through MLX's scheduler."""
    scores = 1 / (1 + np.exp(np.minimum(-native.floats(logits), 80)))
    keys = -(scores + native.floats(bias))
    row_starts = np.arange(0, keys.size, keys.shape[1])[:, None]
    order = keys.argsort()[:, : top_k + 1]
    # Only a tie among the best needs the stable sort, which is much slower.
    if any(len(set(best)) < len(best) for best in keys.take(order + row_starts).tolist()):
        order = keys.argsort(kind="stable")
    chosen = order[:, :top_k]
    weights = scores.take(chosen + row_starts)
    total = weights.sum(axis=-1, keepdims=True) + 1e-20 if renormalize else 1
    return from_numpy(chosen.astype(np.uint32)), from_numpy(weights / total * factor)


def metal(logits: mx.array, bias: mx.array, top_k: int, renormalize: bool, factor: float) -> Choice:
    tokens, experts = logits.shape
    if experts > _MAX_METAL_EXPERTS or top_k > gpu.SIMD_LANES:
        return reference(logits, bias, top_k, renormalize, factor)
    chosen, weights = _dispatch(tokens, experts, top_k, renormalize, factor)(logits, bias)
    return chosen, weights


@gpu.prepared
def _dispatch(tokens: int, experts: int, top_k: int, renormalize: bool, factor: float) -> gpu.Dispatch:
    defines = {"EXPERTS": experts, "TOP_K": top_k}
    constants = {"renormalize": int(renormalize), "factor": float(factor)}
    outputs = {"chosen": gpu.Output((tokens, top_k), mx.uint32), "weights": gpu.Output((tokens, top_k))}
    return gpu.Dispatch("route", defines, ["logits", "bias"], constants, outputs, (tokens, 1), headers=["top_k.h"])
