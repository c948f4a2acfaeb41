"""A linear layer without bias: x [..., cols] times the transpose of a packed matrix."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu, gpu_products, native
from mlx_kimi.kernels.gpu_products import Job, Location, Operands
from mlx_kimi.quants import VQ, Affine, Dense, Matrix, Mxfp4
from mlx_kimi.utils.units import ceil_div

BLOCK_WEIGHTS = 2**22  # The number of weights that the reference implementation dequantizes at a time.
MAX_REFERENCE_PRODUCTS = 10**8  # Multiplications in one block, which MLX finishes in a moment on a CPU.
MAX_PRODUCTS_PER_CALL = 3 * 10**10  # Multiplications in one call to C, which Ctrl-C cannot interrupt.
_MAX_TOKENS = 512  # With more tokens, the inputs of one call to C no longer stay in the processor's cache.


def reference(x: mx.array, matrix: Matrix) -> mx.array:
    """Multiplies a block of rows at a time, which bounds the memory for dequantized weights and the delay of Ctrl-C."""
    if isinstance(matrix.encoding, VQ):
        matrix = Dense(mx.float32).encode(matrix.decode())
    inputs = x.astype(mx.float32)
    encoding = matrix.encoding

    def product(block: Matrix) -> mx.array:
        if isinstance(encoding, Affine):
            operands = encoding.operands(block.parts, mx.float32)
            return mx.quantized_matmul(inputs, *operands, True, encoding.group, encoding.bits).astype(x.dtype)
        return (inputs @ block.decode().T).astype(x.dtype)

    step = matrix.rows if isinstance(encoding, Affine) else max(1, BLOCK_WEIGHTS // matrix.cols)
    if mx.default_device() == mx.cpu:
        step = min(step, max(1, MAX_REFERENCE_PRODUCTS // x.size))
    if matrix.rows <= step:
        return product(matrix)
    blocks = []
    for start in range(0, matrix.rows, step):
        blocks.append(product(matrix.take(slice(start, start + step))))
        mx.eval(blocks[-1])
    return mx.concatenate(blocks, axis=-1)


def multiply(library: native.Library, matrix_struct: bytes, parts: bytes, x: np.ndarray, y: np.ndarray) -> None:
    """Computes y[tokens, rows] = x[tokens, cols] · matrixᵀ in C, in calls of about equal numbers of tokens."""
    if len(x) == 1 and x.size <= native.SCRATCH_FLOATS:
        library.call("matvecs", matrix_struct, parts, 1, x, 0, y)
        return
    max_tokens = min(max(1, MAX_PRODUCTS_PER_CALL // (x.shape[1] * y.shape[1])), _MAX_TOKENS)
    calls = ceil_div(len(x), max_tokens)
    step = ceil_div(len(x), calls)
    for start in range(0, len(x), step):
        library.call("matmul", matrix_struct, parts, x[start:], min(step, len(x) - start), y[start:])


def cpu(library: native.Library, x: mx.array, matrix: Matrix) -> mx.array:
    if x.shape[-1] != matrix.cols:
        raise ValueError(f"an input of width {x.shape[-1]} cannot meet a matrix of {matrix.cols} columns")
    y, y_view = native.output(*x.shape[:-1], matrix.rows)
    packed = native.Packed(matrix)
    inputs = native.floats(x).reshape(-1, matrix.cols)
    multiply(library, packed.matrix_struct, packed.parts, inputs, y_view.reshape(-1, matrix.rows))
    return native.as_type(y, x.dtype)


def is_matvec(x: mx.array) -> bool:
    """Whether Metal's matrix-vector kernels accept x, which needs few enough tokens and a supported width."""
    return x.size // x.shape[-1] <= gpu_products.MATVEC_BATCH.vectors and gpu_products.supports_width(x.shape[-1])


def uses_packed_products(x: mx.array, matrix: Matrix) -> bool:
    """Whether this package's Metal kernels compute the product, and not MLX's.

    They handle a few tokens in any encoding, and many tokens where MLX would first have to dequantize the weights.
    """
    suits_mlx = isinstance(matrix.encoding, Affine | Mxfp4) or matrix.encoding == Dense(x.dtype)
    return is_matvec(x) or (not suits_mlx and gpu_products.supports_width(matrix.cols))


def packed_products(x: mx.array, matrices: Sequence[Matrix]) -> list[mx.array]:
    """Returns x times the transpose of each matrix, in one dispatch. The matrices must have the same encoding."""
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
        case Affine(bits, group):  # Casting the scales costs nothing compared with a product of many tokens.
            return mx.quantized_matmul(x, *encoding.operands(matrix.parts, x.dtype), True, group, bits).astype(x.dtype)
        case Mxfp4():
            return mx.quantized_matmul(x, matrix.parts[0], matrix.parts[1], mode="mxfp4")
        case Dense(dtype) if dtype == x.dtype:
            return x @ matrix.parts[0].T
    return reference(x, matrix)
