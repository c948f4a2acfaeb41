"""RMS(x; w, ε) = w ⊙ x / sqrt(mean(x²) + ε), for each row of [tokens, width]."""

import mlx.core as mx

from mlx_kimi.kernels import gpu, native


def plain(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    return mx.fast.rms_norm(x.astype(mx.float32), weight, eps).astype(x.dtype)


def cpu(library: native.Library, x: mx.array, weight: mx.array, eps: float) -> mx.array:
    y, into = native.output(*x.shape)
    library.call("rms_norm", native.floats(x), native.floats(weight), *x.shape, eps, into)
    return native.as_type(y, x.dtype)


def metal(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    """MLX's own is tuned for float32, but it takes two more dispatches to cast 16-bit activations."""
    width = x.shape[-1]
    if x.dtype == mx.float32 or width < gpu.MIN_DEVICE_SIZE:
        return plain(x, weight, eps)
    inputs: gpu.Inputs = {"x": x, "weight": weight, "width": width, "eps": float(eps)}
    outputs = {"y": gpu.Output(x.shape, x.dtype)}
    return gpu.launch("rms_norm", gpu.kinds(x.dtype), inputs, outputs, (x.size // width, 1))[0]
