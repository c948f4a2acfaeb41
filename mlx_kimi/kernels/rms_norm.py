"""RMS(x; w, ε) = w ⊙ x / sqrt(mean(x²) + ε), for each row of [tokens, width]. MLX's own is tuned for Metal."""

import mlx.core as mx

from mlx_kimi.kernels import native


def plain(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    return mx.fast.rms_norm(x.astype(mx.float32), weight, eps).astype(x.dtype)


def cpu(library: native.Library, x: mx.array, weight: mx.array, eps: float) -> mx.array:
    y, into = native.output(*x.shape)
    library.call("rms_norm", native.floats(x), native.floats(weight), *x.shape, eps, into)
    return native.as_type(y, x.dtype)
