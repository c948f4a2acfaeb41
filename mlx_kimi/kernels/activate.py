"""The activation of a gated feed-forward, SwiGLU or K3's soft-capped SiTU. `gate` and `up` are [tokens, width]."""

import mlx.core as mx

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import gpu, native


def reference(gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
    def capped(x: mx.array, cap: float) -> mx.array:
        return cap * mx.tanh(x / cap) if cap else x

    a, b = gate.astype(mx.float32), up.astype(mx.float32)
    if activation.limit:
        a, b = mx.minimum(a, activation.limit), mx.clip(b, -activation.limit, activation.limit)
    return (capped(a, activation.gate_cap) * mx.sigmoid(a) * capped(b, activation.up_cap)).astype(gate.dtype)


def cpu(library: native.Library, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
    if 2 * gate.shape[1] > native.SCRATCH_FLOATS:
        return reference(gate, up, activation)
    y = native.allocate(*gate.shape)
    library.call("activate", gate, up, *gate.shape, *activation, y)
    return y.astype(gate.dtype)


def metal(gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
    if gate.size < gpu.MIN_DEVICE_SIZE:
        return reference(gate, up, activation)
    return _dispatch(gate.shape, gate.dtype, activation)(gate, up.astype(gate.dtype))[0]


@gpu.prepared
def _dispatch(shape: tuple[int, ...], dtype: mx.Dtype, activation: Activation) -> gpu.Dispatch:
    constants = {"caps": gpu.activation_constants(activation)}
    return gpu.elementwise("activate", ["gate", "up"], constants, gpu.Output(shape, dtype))
