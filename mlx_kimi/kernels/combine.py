"""The weighted sum of each token's expert outputs, added in the order in which the router chose the experts.

`outputs` is [tokens · top_k, width] and `weights` is [tokens, top_k]. Both are float32, and so is the result.
"""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import native
from mlx_kimi.utils.memory import from_numpy


def reference(outputs: mx.array, weights: mx.array) -> mx.array:
    return (weights[:, None] @ outputs.reshape(*weights.shape, -1))[:, 0]


def cpu(library: native.Library, outputs: mx.array, weights: mx.array) -> mx.array:
    """Sums in NumPy, which for one token is faster than a trip through MLX's scheduler."""
    by_token = native.floats(outputs).reshape(*weights.shape, -1)
    return from_numpy(np.einsum("tk,tkw->tw", native.floats(weights), by_token))
