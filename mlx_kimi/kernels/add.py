"""The elementwise sum of two arrays that have the same shape and dtype."""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import native


def reference(a: mx.array, b: mx.array) -> mx.array:
    return a + b


def cpu(library: native.Library, a: mx.array, b: mx.array) -> mx.array:
    """Adds in NumPy, because for one token a trip through MLX's scheduler takes ten times as long as the sum."""
    if a.dtype != mx.float32:
        return reference(a, b)
    y, y_view = native.output(*a.shape)
    np.add(np.asarray(a), np.asarray(b), out=y_view)
    return y
