"""Concatenates two arrays of the same dtype along their last axis."""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import native
from mlx_kimi.utils.memory import from_numpy


def reference(a: mx.array, b: mx.array) -> mx.array:
    return mx.concatenate([a, b], axis=-1)


def cpu(library: native.Library, a: mx.array, b: mx.array) -> mx.array:
    """Joins one token's parts in NumPy, which is faster than a trip through MLX's scheduler."""
    if len(a) > 1 or a.dtype != mx.float32:
        return reference(a, b)
    return from_numpy(np.concatenate([native.floats(a), native.floats(b)], axis=-1))
