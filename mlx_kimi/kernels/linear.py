"""A linear layer without bias: x [..., cols] times the transpose of a packed matrix."""

import math
from itertools import accumulate

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu, gpu_products, native
from mlx_kimi.kernels.gpu_products import Job, Operands, Product
from mlx_kimi.quants import VQ, Affine, Dense, Matrix, MatrixLayout, Mxfp4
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
    max_tokens = min(max(1, MAX_PRODUCTS_PER_CALL // (x.shape[1] * y.shape[1])), _MAX_TOKENS)
    calls = ceil_div(len(x), max_tokens)
    step = ceil_div(len(x), calls)
    for start in range(0, len(x), step):
        library.call("matmul", matrix_struct, parts, x[start:], min(step, len(x) - start), y[start:])


def cpu(library: native.Library, x: mx.array, matrix: Matrix) -> mx.array:
    if x.shape[-1] != matrix.cols:
        raise ValueError(f"an input of width {x.shape[-1]} cannot meet a matrix of {matrix.cols} columns")
    if x.size == matrix.cols <= native.SCRATCH_FLOATS:
        return library.matvecs(x, [matrix])[0]
    y, y_view = native.output(*x.shape[:-1], matrix.rows)
    packed = native.pack(matrix)
    inputs = native.floats(x).reshape(-1, matrix.cols)
    multiply(library, packed.matrix_struct, packed.parts, inputs, y_view.reshape(-1, matrix.rows))
    return y.astype(x.dtype)


def is_matvec(x: mx.array) -> bool:
    """Whether Metal's matrix-vector kernels accept x, which needs few enough tokens and a supported width."""
    width = x.shape[-1]
    return x.size // width <= gpu_products.MATVEC_BATCH.vectors and gpu_products.supports_width(width)


def uses_packed_products(x: mx.array, matrix: Matrix) -> bool:
    """Whether this package's Metal kernels compute the product, and not MLX's.

    They handle a few tokens in any encoding, and many tokens where MLX would first have to dequantize the weights.
    """
    if is_matvec(x):
        return True
    suits_mlx = isinstance(matrix.encoding, Affine | Mxfp4) or matrix.encoding == Dense(x.dtype)
    return not suits_mlx and gpu_products.supports_width(matrix.cols)


@gpu.prepared
def packed_product(layouts: tuple[MatrixLayout, ...], x_shape: tuple[int, ...], dtype: mx.Dtype) -> Product:
    """Prepares one dispatch that multiplies x by several matrices of the same encoding.

    The results lie one after another in its output. That has the shape of x, with all the matrices' rows as its width.
    """
    tokens = math.prod(x_shape[:-1])
    *starts, size = accumulate((tokens * layout.rows for layout in layouts), initial=0)
    jobs = [
        Job(tokens, layout.rows, 0, start, layout.rows, [(source, ())])
        for source, (layout, start) in enumerate(zip(layouts, starts, strict=True))
    ]
    return Product(Operands.of(layouts[0]), jobs, dtype, gpu.Output((*x_shape[:-1], size // tokens), dtype))


def metal(x: mx.array, matrix: Matrix) -> mx.array:
    if uses_packed_products(x, matrix):
        weights = gpu_products.bind(matrix.encoding, [matrix.parts], [matrix.codebook])
        return packed_product((matrix.layout,), x.shape, x.dtype)(x, weights)
    match encoding := matrix.encoding:
        case Affine(bits, group):  # Casting the scales costs nothing compared with a product of many tokens.
            return mx.quantized_matmul(x, *encoding.operands(matrix.parts, x.dtype), True, group, bits).astype(x.dtype)
        case Mxfp4():
            return mx.quantized_matmul(x, matrix.parts[0], matrix.parts[1], mode="mxfp4")
        case Dense(dtype) if dtype == x.dtype:
            return x @ matrix.parts[0].T
    return reference(x, matrix)
