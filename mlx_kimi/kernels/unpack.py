"""Dequantization of a whole packed matrix to float32."""

import mlx.core as mx

from mlx_kimi.kernels import gpu_products, native
from mlx_kimi.quants import Affine, Dense, Matrix


def reference(matrix: Matrix) -> mx.array:
    return matrix.decode()


def cpu(library: native.Library, matrix: Matrix) -> mx.array:
    y = native.allocate(matrix.rows, matrix.cols)
    packed = native.pack(matrix)
    library.call("unpack", packed.matrix_struct, packed.parts, y)
    return y


def metal(matrix: Matrix) -> mx.array:
    if isinstance(matrix.encoding, Dense | Affine):  # MLX has tuned ops for these
        return reference(matrix)
    weights = gpu_products.bind(matrix.encoding, [matrix.parts], [matrix.codebook])
    return gpu_products.unpack(gpu_products.Operands.of(matrix.layout), weights, (0, ()), matrix.rows, mx.float32)
