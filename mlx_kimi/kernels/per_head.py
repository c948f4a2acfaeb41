"""x [tokens, heads, ·] times a part of each head's own block of a matrix.

The matrix is `heads` blocks of rows, and `rows` selects the same ones in each. With W that
selection, a head gets W x, or Wᵀ x if `transposed`. This is how MLA absorbs `kv_b_proj`.
"""

import mlx.core as mx

from mlx_kimi.kernels import gpu, gpu_products, native
from mlx_kimi.kernels.gpu_products import Job, Location, Operands
from mlx_kimi.quants import Affine, Matrix


def plain(x: mx.array, matrix: Matrix, rows: range, transposed: bool) -> mx.array:
    def select(array: mx.array) -> mx.array:
        return array.reshape(x.shape[1], -1, array.shape[-1])[:, rows.start : rows.stop]

    by_head, encoding = x.astype(mx.float32).swapaxes(0, 1), matrix.encoding
    if isinstance(encoding, Affine):
        operands = encoding.operands([select(part) for part in matrix.parts], mx.float32)
        y = mx.quantized_matmul(by_head, *operands, not transposed, encoding.group, encoding.bits)
    else:
        weights = select(matrix.decode())
        y = by_head @ (weights if transposed else weights.swapaxes(1, 2))
    return y.swapaxes(0, 1).astype(x.dtype)


def cpu(library: native.Library, x: mx.array, matrix: Matrix, rows: range, transposed: bool) -> mx.array:
    if matrix.cols % native.LANES:
        return plain(x, matrix, rows, transposed)
    tokens, heads, _ = x.shape
    y, into = native.output(tokens, heads, matrix.cols if transposed else len(rows))
    packed = native.Packed(matrix)
    sizes = tokens, heads, rows.start, len(rows), int(transposed)
    library.call("per_head", packed.matrix_struct, packed.parts, native.floats(x), *sizes, into)
    return native.as_type(y, x.dtype)


def metal(x: mx.array, matrix: Matrix, rows: range, transposed: bool) -> mx.array:
    """A job for each head. A head's input may be followed by other columns, which spares a dispatch to slice it."""
    tokens, heads, stride = x.shape
    in_width, out_width = (len(rows), matrix.cols) if transposed else (matrix.cols, len(rows))
    if not gpu_products.covers(matrix.cols) or x.size < gpu.MIN_DEVICE_SIZE:
        return plain(x[..., :in_width], matrix, rows, transposed)
    row_bytes, jobs = [part.nbytes // matrix.rows for part in matrix.parts], []
    for head in range(heads):
        first_row = head * (matrix.rows // heads) + rows.start
        location = Location(0, [first_row * size for size in row_bytes])
        jobs.append(Job(tokens, len(rows), head * stride, head * out_width, heads * out_width, [location]))
    multiply = gpu_products.multiply_transposed if transposed else gpu_products.multiply
    output = gpu.Output((tokens, heads, out_width), x.dtype)
    return multiply(x, Operands.of(matrix), jobs, output, x_stride=heads * stride)
