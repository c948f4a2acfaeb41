"""x [..., cols] times the transpose of a packed matrix."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu, gpu_products, native
from mlx_kimi.kernels.gpu_products import Job, Location, Operands
from mlx_kimi.quants import VQ, Affine, Dense, Matrix, Mxfp4

BLOCK_WEIGHTS = 2**22  # of a trunk matrix that are widened to float32 at a time
_PLAIN_PRODUCTS = 10**8  # what MLX does in a moment on a CPU
_PRODUCTS_A_CALL = 3 * 10**10  # C cannot be interrupted, so no call to it takes more than a moment
_MAX_TOKENS = 512  # beyond these, the inputs of one call no longer stay in cache


def plain(x: mx.array, matrix: Matrix) -> mx.array:
    """In blocks of rows, which bound the memory for widened weights and the time until an interrupt is seen."""
    if isinstance(matrix.encoding, VQ):
        matrix = Dense(mx.float32).encode(matrix.decode())
    wide, encoding = x.astype(mx.float32), matrix.encoding

    def product(block: Matrix) -> mx.array:
        if isinstance(encoding, Affine):
            operands = encoding.operands(block.parts, mx.float32)
            return mx.quantized_matmul(wide, *operands, True, encoding.group, encoding.bits).astype(x.dtype)
        return (wide @ block.decode().T).astype(x.dtype)

    step = matrix.rows if isinstance(encoding, Affine) else max(1, BLOCK_WEIGHTS // matrix.cols)
    if mx.default_device() == mx.cpu:
        step = min(step, max(1, _PLAIN_PRODUCTS // x.size))
    if matrix.rows <= step:
        return product(matrix)
    blocks = []
    for start in range(0, matrix.rows, step):
        blocks.append(product(matrix.take(slice(start, start + step))))
        mx.eval(blocks[-1])
    return mx.concatenate(blocks, axis=-1)


def multiply(library: native.Library, matrix_struct: bytes, parts: bytes, x: np.ndarray, y: np.ndarray) -> None:
    """y[tokens, rows] = x[tokens, cols] · matrixᵀ"""
    if len(x) == 1 and x.size <= native.WIDEST:
        library.call("matvecs", matrix_struct, parts, 1, x, 0, y)
        return
    most = min(max(1, _PRODUCTS_A_CALL // (x.shape[1] * y.shape[1])), _MAX_TOKENS)
    step = -(-len(x) // -(-len(x) // most))
    for start in range(0, len(x), step):
        library.call("matmul", matrix_struct, parts, x[start:], min(step, len(x) - start), y[start:])


def cpu(library: native.Library, x: mx.array, matrix: Matrix) -> mx.array:
    if x.shape[-1] != matrix.cols:
        raise ValueError(f"an input of width {x.shape[-1]} cannot meet a matrix of {matrix.cols} columns")
    y, into = native.output(*x.shape[:-1], matrix.rows)
    packed = native.Packed(matrix)
    multiply(
        library,
        packed.matrix_struct,
        packed.parts,
        native.floats(x).reshape(-1, matrix.cols),
        into.reshape(-1, matrix.rows),
    )
    return native.as_type(y, x.dtype)


def is_matvec(x: mx.array) -> bool:
    """Whether x has few enough tokens for the matrix-vector kernels."""
    return x.size // x.shape[-1] <= gpu_products.MATVEC_BATCH.vectors and gpu_products.covers(x.shape[-1])


def uses_packed_products(x: mx.array, matrix: Matrix) -> bool:
    """Our kernels take a few tokens in any encoding, and many where MLX would first have to unpack the weights."""
    suits_mlx = isinstance(matrix.encoding, Affine | Mxfp4) or matrix.encoding == Dense(x.dtype)
    return is_matvec(x) or (not suits_mlx and gpu_products.covers(matrix.cols))


def packed_products(x: mx.array, matrices: Sequence[Matrix]) -> list[mx.array]:
    """x times each of some matrices of one encoding, in one dispatch."""
    tokens = x.size // x.shape[-1]
    *starts, size = accumulate((tokens * matrix.rows for matrix in matrices), initial=0)
    jobs = [
        Job(tokens, matrix.rows, 0, start, matrix.rows, [Location(source)])
        for source, (matrix, start) in enumerate(zip(matrices, starts, strict=True))
    ]
    y = gpu_products.multiply(x, Operands.of(*matrices), jobs, gpu.Output((tokens, size // tokens), x.dtype))
    pieces = mx.split(y.flatten(), starts[1:]) if len(matrices) > 1 else [y]
    return [piece.reshape(*x.shape[:-1], -1) for piece in pieces]


def metal(x: mx.array, matrix: Matrix) -> mx.array:
    if uses_packed_products(x, matrix):
        return packed_products(x, [matrix])[0]
    match encoding := matrix.encoding:
        case Affine(bits, group):  # beside a product of many tokens, casting the scales costs nothing
            return mx.quantized_matmul(x, *encoding.operands(matrix.parts, x.dtype), True, group, bits).astype(x.dtype)
        case Mxfp4():
            return mx.quantized_matmul(x, matrix.parts[0], matrix.parts[1], mode="mxfp4")
        case Dense(dtype) if dtype == x.dtype:
            return x @ matrix.parts[0].T
    return plain(x, matrix)
