"""x [..., cols] times the transpose of a packed matrix."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu, native, unpack
from mlx_kimi.quants import VQ, Affine, Dense, Ggml, Matrix, Mxfp4

BLOCK_WEIGHTS = 2**22  # of a trunk matrix that are widened to float32 at a time
_PLAIN_PRODUCTS = 10**8  # what MLX does in a moment on a CPU
_PRODUCTS_A_CALL = 3 * 10**10  # C cannot be interrupted, so no call to it takes more than a moment
_MOST_TOKENS = 512  # beyond these, the inputs of one call no longer stay in cache


def plain(x: mx.array, matrix: Matrix, decode: Callable[[Matrix], mx.array] = Matrix.decode) -> mx.array:
    """In blocks of rows, which bound the memory for widened weights and the time until an interrupt is seen."""
    if isinstance(matrix.encoding, VQ):
        matrix = Dense(mx.float32).encode(matrix.decode())
    wide, encoding = x.astype(mx.float32), matrix.encoding

    def product(block: Matrix) -> mx.array:
        if isinstance(encoding, Affine):
            operands = encoding.operands(block.parts, mx.float32)
            return mx.quantized_matmul(wide, *operands, True, encoding.group, encoding.bits).astype(x.dtype)
        return (wide @ decode(block).T).astype(x.dtype)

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


def multiply(library: native.Library, form: bytes, parts: bytes, x: np.ndarray, y: np.ndarray) -> None:
    """y[tokens, rows] = x[tokens, cols] · matrixᵀ"""
    if len(x) == 1 and x.size <= native.WIDEST:
        library.call("matvecs", form, parts, 1, x, 0, y)
        return
    most = min(max(1, _PRODUCTS_A_CALL // (x.shape[1] * y.shape[1])), _MOST_TOKENS)
    step = -(-len(x) // -(-len(x) // most))
    for start in range(0, len(x), step):
        library.call("matmul", form, parts, x[start:], min(step, len(x) - start), y[start:])


def cpu(library: native.Library, x: mx.array, matrix: Matrix) -> mx.array:
    if x.shape[-1] != matrix.cols:
        raise ValueError(f"an input of width {x.shape[-1]} cannot meet a matrix of {matrix.cols} columns")
    y, into = native.output(*x.shape[:-1], matrix.rows)
    packed = native.Packed(matrix)
    multiply(
        library,
        packed.form,
        packed.parts,
        native.floats(x).reshape(-1, matrix.cols),
        into.reshape(-1, matrix.rows),
    )
    return native.as_type(y, x.dtype)


def metal(x: mx.array, matrix: Matrix, fused: bool = False) -> mx.array:
    """MLX's products, where the types agree. Where they do not, MLX first copies the weights or their scales to the
    type of x; so for a few tokens our own kernel takes dense weights, and if `fused`, affine ones too.
    """
    encoding, tokens = matrix.encoding, x.size // matrix.cols
    ours = isinstance(encoding, Dense | Affine if fused else Dense) and matrix.parts[-1].dtype != x.dtype
    ours |= isinstance(encoding, Ggml)
    if ours and tokens <= 2 * gpu.JOB_TOKENS and matrix.cols % 8 == 0 and matrix.rows >= 8:
        shape, jobs = (encoding, matrix.rows, matrix.cols), [(0, [[0]], range(tokens))]
        y = gpu.matvec(x, shape, matrix.parts, [None], jobs, 1 if tokens == 1 else gpu.JOB_TOKENS, in_trunk=True)
        return y.reshape(*x.shape[:-1], matrix.rows).astype(x.dtype)
    match encoding:
        case Affine(bits, group):
            return mx.quantized_matmul(x, *encoding.operands(matrix.parts, x.dtype), True, group, bits).astype(x.dtype)
        case Mxfp4():
            return mx.quantized_matmul(x, matrix.parts[0], matrix.parts[1], mode="mxfp4")
        case Dense(dtype) if dtype == x.dtype:
            return x @ matrix.parts[0].T
    return plain(x, matrix, unpack.metal)
