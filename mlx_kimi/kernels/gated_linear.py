"""The first half of a gated feed-forward: activation(gate · x, up · x), for x [tokens, cols]."""

from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import gpu, gpu_products, linear
from mlx_kimi.kernels.gpu_products import Job, Operands, Product
from mlx_kimi.quants import Matrix, MatrixLayout

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels


def composed(kernels: "Kernels", x: mx.array, gate: Matrix, up: Matrix, activation: Activation) -> mx.array:
    return kernels.activate(*kernels.linears(x, [gate, up]), activation)


def metal(kernels: "Kernels", x: mx.array, gate: Matrix, up: Matrix, activation: Activation) -> mx.array:
    """Computes both products and the activation in one dispatch, where the packed-weight kernels apply."""
    if "linear" not in kernels.fast or gate.layout is not up.layout or not linear.uses_packed_products(x, gate):
        return composed(kernels, x, gate, up, activation)
    weights = gpu_products.bind(gate.encoding, [gate.parts, up.parts], [gate.codebook])
    return _product(gate.layout, len(x), x.dtype, activation)(x, weights)


@gpu.prepared
def _product(layout: MatrixLayout, tokens: int, dtype: mx.Dtype, activation: Activation) -> Product:
    job = Job(tokens, layout.rows, x_start=0, y_start=0, y_stride=layout.rows, matrices=[(0, ()), (1, ())])
    return Product(Operands.of(layout), [job], dtype, gpu.Output((tokens, layout.rows), dtype), activation)
