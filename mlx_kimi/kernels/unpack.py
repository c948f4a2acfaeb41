"""A packed matrix as float32."""

import mlx.core as mx

from mlx_kimi.kernels import gpu_products, native
from mlx_kimi.quants import Affine, Dense, Matrix


def plain(matrix: Matrix) -> mx.array:
    return matrix.decode()


def cpu(library: native.Library, matrix: Matrix) -> mx.array:
    y, into = native.output(matrix.rows, matrix.cols)
    packed = native.Packed(matrix)
    library.call("unpack", packed.matrix_struct, packed.parts, into)
    return y


def metal(matrix: Matrix) -> mx.array:
    if isinstance(matrix.encoding, Dense | Affine):  # MLX has tuned ops for these
        return plain(matrix)
    return gpu_products.unpack(gpu_products.Operands.of(matrix), gpu_products.Location(0), matrix.rows, mx.float32)
