"""Several projections of one input: x [tokens, cols] times the transpose of each matrix."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx

from mlx_kimi.kernels import gpu, gpu_products, linear, native
from mlx_kimi.kernels.gpu_products import Product
from mlx_kimi.quants import Encoding, Matrix, MatrixLayout

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels


def composed(kernels: "Kernels", x: mx.array, matrices: Sequence[Matrix]) -> list[mx.array]:
    return [kernels.linear(x, matrix) for matrix in matrices]


def cpu(library: native.Library, kernels: "Kernels", x: mx.array, matrices: Sequence[Matrix]) -> list[mx.array]:
    """Converts a single token for C only once."""
    width = x.shape[-1]
    is_one_token = x.size == width <= native.SCRATCH_FLOATS
    if "linear" in kernels.fast and is_one_token and {matrix.cols for matrix in matrices} == {width}:
        return library.matvecs(x, matrices)
    return composed(kernels, x, matrices)


def metal(kernels: "Kernels", x: mx.array, matrices: Sequence[Matrix]) -> list[mx.array]:
    """Multiplies all matrices of the same encoding in one dispatch, if x has only a few tokens."""
    if "linear" not in kernels.fast or len(matrices) > gpu.MAX_SOURCES or not linear.is_matvec(x):
        return composed(kernels, x, matrices)
    results = [x] * len(matrices)
    for product, indices, splits in _groups(tuple([matrix.layout for matrix in matrices]), x.shape, x.dtype):
        first = matrices[indices[0]]
        y = product(x, gpu_products.bind(first.encoding, [matrices[i].parts for i in indices], [first.codebook]))
        for i, piece in zip(indices, _split(y, splits), strict=True):
            results[i] = piece
    return results


class _Group(NamedTuple):
    """The matrices that share one dispatch."""

    product: Product
    indices: list[int]  # Their positions among all the matrices.
    splits: list[int]  # For each but the first, the total number of rows of those before it.


@gpu.prepared
def _groups(layouts: tuple[MatrixLayout, ...], x_shape: tuple[int, ...], dtype: mx.Dtype) -> list[_Group]:
    by_encoding: dict[Encoding, list[int]] = {}
    for i, layout in enumerate(layouts):
        by_encoding.setdefault(layout.encoding, []).append(i)
    groups = []
    for indices in by_encoding.values():
        product = linear.packed_product(tuple(layouts[i] for i in indices), x_shape, dtype)
        groups.append(_Group(product, indices, list(accumulate(layouts[i].rows for i in indices[:-1]))))
    return groups


def _split(y: mx.array, splits: list[int]) -> list[mx.array]:
    """Returns each matrix's result from the output of a group's dispatch, without copying."""
    if not splits:
        return [y]
    tokens = y.size // y.shape[-1]
    if tokens == 1:
        return list(mx.split(y, splits, axis=-1))
    pieces = mx.split(y.flatten(), [tokens * rows for rows in splits])
    return [piece.reshape(*y.shape[:-1], -1) for piece in pieces]
