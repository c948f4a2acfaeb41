"""Splits an array in two along its last axis. The first part has `width` channels."""

import mlx.core as mx

from mlx_kimi.kernels import native
from mlx_kimi.utils.memory import from_numpy


def reference(x: mx.array, width: int) -> list[mx.array]:
    return list(mx.split(x, [width], axis=-1))


def cpu(library: native.Library, x: mx.array, width: int) -> list[mx.array]:
    """Copies one token's parts in NumPy, which is faster than a trip through MLX's scheduler."""
    if len(x) > 1 or x.dtype != mx.float32 or width == x.shape[-1]:
        return reference(x, width)
    values = native.floats(x)
    return [from_numpy(values[..., :width].copy()), from_numpy(values[..., width:].copy())]
