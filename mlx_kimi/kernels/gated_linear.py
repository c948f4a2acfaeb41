"""The first half of a gated feed-forward: activation(gate · x, up · x), for x [tokens, cols]."""

from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import gpu, gpu_products, linear
from mlx_kimi.kernels.gpu_products import Job, Location, Operands
from mlx_kimi.quants import Matrix

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels


def composed(kernels: "Kernels", x: mx.array, gate: Matrix, up: Matrix, activation: Activation) -> mx.array:
    return kernels.activate(kernels.linear(x, gate), kernels.linear(x, up), activation)


def metal(kernels: "Kernels", x: mx.array, gate: Matrix, up: Matrix, activation: Activation) -> mx.array:
    """Computes both products and the activation in one dispatch, where the packed-weight kernels apply."""
    if "linear" not in kernels.fast or gate.encoding != up.encoding or not linear.uses_packed_products(x, gate):
        return composed(kernels, x, gate, up, activation)
    job = Job(len(x), gate.rows, x_start=0, y_start=0, y_stride=gate.rows, matrices=[Location(0), Location(1)])
    return gpu_products.multiply(x, Operands.of(gate, up), [job], gpu.Output((len(x), gate.rows), x.dtype), activation)
