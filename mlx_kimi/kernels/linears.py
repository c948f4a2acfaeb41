"""Several projections of one input: x [tokens, cols] times the transpose of each matrix."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_kimi.kernels import gpu, linear
from mlx_kimi.quants import Encoding, Matrix

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels


def composed(kernels: "Kernels", x: mx.array, matrices: Sequence[Matrix]) -> list[mx.array]:
    return [kernels.linear(x, matrix) for matrix in matrices]


def metal(kernels: "Kernels", x: mx.array, matrices: Sequence[Matrix]) -> list[mx.array]:
    """Multiplies all matrices of the same encoding in one dispatch, if x has only a few tokens."""
    if "linear" not in kernels.fast or len(matrices) > gpu.MAX_SOURCES or not linear.is_matvec(x):
        return composed(kernels, x, matrices)
    by_encoding: dict[Encoding, list[Matrix]] = {}
    for matrix in matrices:
        by_encoding.setdefault(matrix.encoding, []).append(matrix)
    results = {encoding: iter(linear.packed_products(x, group)) for encoding, group in by_encoding.items()}
    return [next(results[matrix.encoding]) for matrix in matrices]
