"""The elementwise product x ⊙ sigmoid(gate) of two arrays of the same shape."""

import mlx.core as mx

from mlx_kimi.kernels import gpu


def reference(x: mx.array, gate: mx.array) -> mx.array:
    return x * mx.sigmoid(gate)


def metal(x: mx.array, gate: mx.array) -> mx.array:
    if x.size < gpu.MIN_DEVICE_SIZE:
        return reference(x, gate)
    return _dispatch(x.shape, x.dtype)(x, gate.astype(x.dtype))[0]


@gpu.prepared
def _dispatch(shape: tuple[int, ...], dtype: mx.Dtype) -> gpu.Dispatch:
    return gpu.elementwise("sigmoid_gate", ["x", "gate"], {}, gpu.Output(shape, dtype))
