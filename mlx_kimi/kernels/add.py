"""The sum of two arrays of one shape and type."""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import native


def plain(a: mx.array, b: mx.array) -> mx.array:
    return a + b


def cpu(library: native.Library, a: mx.array, b: mx.array) -> mx.array:
    """In NumPy, to spare a token a trip through MLX's scheduler, which takes ten times as long as the sum."""
    if a.dtype != mx.float32:
        return plain(a, b)
    y, into = native.output(*a.shape)
    np.add(np.asarray(a), np.asarray(b), out=into)
    return y
