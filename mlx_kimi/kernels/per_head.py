"""A separate matrix product for each head of x [tokens, heads, ·]. This is how MLA absorbs `kv_b_proj`.

The matrix has one block of rows per head, and `rows` selects the same range within every block. If W is a head's
selected rows, that head's result is W x, or Wᵀ x if `transposed`.
"""

import mlx.core as mx

from mlx_kimi.kernels import gpu, gpu_products, native
from mlx_kimi.kernels.gpu_products import Job, Location, Operands
from mlx_kimi.quants import Affine, Matrix


def reference(x: mx.array, matrix: Matrix, rows: range, transposed: bool) -> mx.array:
    def select(array: mx.array) -> mx.array:
        return array.reshape(x.shape[1], -1, array.shape[-1])[:, rows.start : rows.stop]

    by_head = x.astype(mx.float32).swapaxes(0, 1)
    encoding = matrix.encoding
    if isinstance(encoding, Affine):
        operands = encoding.operands([select(part) for part in matrix.parts], mx.float32)
        y = mx.quantized_matmul(by_head, *operands, not transposed, encoding.group, encoding.bits)
    else:
        weights = select(matrix.decode())
        y = by_head @ (weights if transposed else weights.swapaxes(1, 2))
    return y.swapaxes(0, 1).astype(x.dtype)


def cpu(library: native.Library, x: mx.array, matrix: Matrix, rows: range, transposed: bool) -> mx.array:
    if matrix.cols % native.LANES:
        return reference(x, matrix, rows, transposed)
    tokens, heads, _ = x.shape
    y, y_view = native.output(tokens, heads, matrix.cols if transposed else len(rows))
    packed = native.Packed(matrix)
    sizes = tokens, heads, rows.start, len(rows), int(transposed)
    library.call("per_head", packed.matrix_struct, packed.parts, native.floats(x), *sizes, y_view)
    return native.as_type(y, x.dtype)


def metal(x: mx.array, matrix: Matrix, rows: range, transposed: bool) -> mx.array:
    """Runs one job per head. Extra columns after a head's input are ignored, which saves a dispatch to slice x."""
    tokens, heads, stride = x.shape
    in_width, out_width = (len(rows), matrix.cols) if transposed else (matrix.cols, len(rows))
    if not gpu_products.supports_width(matrix.cols) or x.size < gpu.MIN_DEVICE_SIZE:
        return reference(x[..., :in_width], matrix, rows, transposed)
    row_bytes = [part.nbytes // matrix.rows for part in matrix.parts]
    jobs = []
    for head in range(heads):
        first_row = head * (matrix.rows // heads) + rows.start
        location = Location(0, [first_row * size for size in row_bytes])
        jobs.append(Job(tokens, len(rows), head * stride, head * out_width, heads * out_width, [location]))
    multiply = gpu_products.multiply_transposed if transposed else gpu_products.multiply
    output = gpu.Output((tokens, heads, out_width), x.dtype)
    return multiply(x, Operands.of(matrix), jobs, output, x_stride=heads * stride)
