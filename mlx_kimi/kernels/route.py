"""The router's choice from logits [tokens, experts]: the best `top_k` by σ(logit) + bias, and their weights.

Both results are [tokens, top_k], best first. The bias chooses but does not weigh.
"""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu, native
from mlx_kimi.utils.memory import from_numpy

Choice = tuple[mx.array, mx.array]
_MAX_METAL_EXPERTS = 4096  # whose keys must fit in a threadgroup's registers


def plain(logits: mx.array, bias: mx.array, top_k: int, renormalize: bool, factor: float) -> Choice:
    scores = mx.sigmoid(logits)
    chosen = mx.argsort(mx.stop_gradient(-(scores + bias)), axis=-1)[:, :top_k]  # the demo is trained through this
    weights = mx.take_along_axis(scores, chosen, axis=-1)
    return chosen, weights / (weights.sum(axis=-1, keepdims=True) + 1e-20 if renormalize else 1) * factor


def cpu(
    library: native.Library, logits: mx.array, bias: mx.array, top_k: int, renormalize: bool, factor: float
) -> Choice:
    """In NumPy, to spare a token a trip through MLX's scheduler."""
    scores = 1 / (1 + np.exp(np.minimum(-native.floats(logits), 80)))
    chosen = np.argsort(-(scores + native.floats(bias)), axis=-1, kind="stable")[:, :top_k]
    weights = scores[np.arange(len(scores))[:, None], chosen]
    total = weights.sum(axis=-1, keepdims=True) + 1e-20 if renormalize else 1
    return from_numpy(chosen.astype(np.uint32)), from_numpy(weights / total * factor)


def metal(logits: mx.array, bias: mx.array, top_k: int, renormalize: bool, factor: float) -> Choice:
    tokens, experts = logits.shape
    if experts > _MAX_METAL_EXPERTS or top_k > gpu.SIMD_LANES:
        return plain(logits, bias, top_k, renormalize, factor)
    inputs: gpu.Inputs = {"logits": logits, "bias": bias, "renormalize": int(renormalize), "factor": float(factor)}
    outputs = {"chosen": gpu.Output((tokens, top_k), mx.uint32), "weights": gpu.Output((tokens, top_k))}
    defines = {"EXPERTS": experts, "TOP_K": top_k}
    chosen, weights = gpu.launch("route", defines, inputs, outputs, (tokens, 1), headers=["top_k.h"])
    return chosen, weights
