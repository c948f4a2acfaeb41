"""RMS normalization of each row of x [tokens, width]: weight ⊙ x / sqrt(mean(x²) + ε)."""

import mlx.core as mx

from mlx_kimi.kernels import gpu, native


def reference(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    return mx.fast.rms_norm(x.astype(mx.float32), weight, eps).astype(x.dtype)


def cpu(library: native.Library, x: mx.array, weight: mx.array, eps: float) -> mx.array:
    y, y_view = native.output(*x.shape)
    library.call("rms_norm", native.floats(x), native.floats(weight), *x.shape, eps, y_view)
    return native.as_type(y, x.dtype)


def metal(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    """Normalizes 16-bit activations in one dispatch, where MLX needs two more for casts. Float32 goes to MLX."""
    width = x.shape[-1]
    if x.dtype == mx.float32 or width < gpu.MIN_DEVICE_SIZE:
        return reference(x, weight, eps)
    inputs: gpu.Inputs = {"x": x, "weight": weight, "width": width, "eps": float(eps)}
    outputs = {"y": gpu.Output(x.shape, x.dtype)}
    return gpu.launch("rms_norm", gpu.dtype_defines(x.dtype), inputs, outputs, (x.size // width, 1))[0]
