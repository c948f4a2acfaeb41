"""A packed matrix as float32."""

from itertools import accumulate

import mlx.core as mx

from mlx_kimi.kernels import gpu, native
from mlx_kimi.quants import Affine, Dense, Matrix


def plain(matrix: Matrix) -> mx.array:
    return matrix.decode()


def cpu(library: native.Library, matrix: Matrix) -> mx.array:
    y, into = native.output(matrix.rows, matrix.cols)
    packed = native.Packed(matrix)
    library.call("unpack", packed.form, packed.parts, into)
    return y


def metal(matrix: Matrix) -> mx.array:
    if isinstance(matrix.encoding, Dense | Affine):  # MLX has tuned ops for these
        return plain(matrix)
    pool = mx.concatenate([part.view(mx.uint8).flatten() for part in matrix.parts])
    offsets = list(accumulate((part.nbytes for part in matrix.parts[:-1]), initial=0))
    return gpu.unpack((matrix.encoding, matrix.rows, matrix.cols), pool, offsets, matrix.codebook)
