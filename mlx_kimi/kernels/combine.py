"""The weighted sum of each token's expert outputs, in the order of its choices.

`outputs` is [tokens · top_k, width] and `weights` is [tokens, top_k]. All is float32.
"""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import native


def plain(outputs: mx.array, weights: mx.array) -> mx.array:
    return (weights[:, None] @ outputs.reshape(*weights.shape, -1))[:, 0]


def cpu(library: native.Library, outputs: mx.array, weights: mx.array) -> mx.array:
    """In NumPy, to spare a token a trip through MLX's scheduler."""
    y, into = native.output(len(weights), outputs.shape[1])
    np.einsum("tk,tkw->tw", native.floats(weights), native.floats(outputs).reshape(*weights.shape, -1), out=into)
    return y
