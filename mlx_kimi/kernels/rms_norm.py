"""RMS normalization of each row of x [tokens, width]: weight ⊙ x / sqrt(mean(x²) + ε)."""

import math

import mlx.core as mx

from mlx_kimi.kernels import gpu, native


def reference(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    return mx.fast.rms_norm(x.astype(mx.float32), weight, eps).astype(x.dtype)


def cpu(library: native.Library, x: mx.array, weight: mx.array, eps: float) -> mx.array:
    y = native.allocate(*x.shape)
    library.call("rms_norm", x, weight, *x.shape, eps, y)
    return y.astype(x.dtype)


def metal(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    """Normalizes 16-bit activations in one dispatch, where MLX needs two more for casts. Float32 goes to MLX."""
    width = x.shape[-1]
    if x.dtype == mx.float32 or width < gpu.MIN_DEVICE_SIZE:
        return reference(x, weight, eps)
    return _dispatch(x.shape, x.dtype, eps)(x, weight)[0]


@gpu.prepared
def _dispatch(shape: tuple[int, ...], dtype: mx.Dtype, eps: float) -> gpu.Dispatch:
    constants = {"width": shape[-1], "eps": float(eps)}
    outputs = {"y": gpu.Output(shape, dtype)}
    groups = math.prod(shape[:-1]), 1
    return gpu.Dispatch("rms_norm", gpu.dtype_defines(dtype), ["x", "weight"], constants, outputs, groups)
