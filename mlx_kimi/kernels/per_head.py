"""A separate matrix product for each head of x [tokens, heads, ·]. This is how MLA absorbs `kv_b_proj`.

The matrix has one block of rows per head, and `rows` selects the same range within every block. If W is a head's
selected rows, that head's result is W x, or Wᵀ x if `transposed`.
"""

import mlx.core as mx

from mlx_kimi.kernels import gpu, gpu_products, native
from mlx_kimi.kernels.gpu_products import Job, Operands, Product, TransposedProduct
from mlx_kimi.quants import Affine, Matrix, MatrixLayout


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
    y = native.allocate(tokens, heads, matrix.cols if transposed else len(rows))
    packed = native.pack(matrix)
    sizes = tokens, heads, rows.start, len(rows), int(transposed)
    library.call("per_head", packed.matrix_struct, packed.parts, x, *sizes, y)
    return y.astype(x.dtype)


def metal(x: mx.array, matrix: Matrix, rows: range, transposed: bool) -> mx.array:
    """Runs one job per head. Extra columns after a head's input are ignored, which saves a dispatch to slice x."""
    if not gpu_products.supports_width(matrix.cols) or x.size < gpu.MIN_DEVICE_SIZE:
        return reference(x[..., : len(rows) if transposed else matrix.cols], matrix, rows, transposed)
    product = _product(matrix.layout, rows, transposed, x.shape, x.dtype)
    return product(x, gpu_products.bind(matrix.encoding, [matrix.parts], [matrix.codebook]))


@gpu.prepared
def _product(
    layout: MatrixLayout, rows: range, transposed: bool, x_shape: tuple[int, ...], dtype: mx.Dtype
) -> Product | TransposedProduct:
    tokens, heads, stride = x_shape
    out_width = layout.cols if transposed else len(rows)
    row_bytes = [part.nbytes // layout.rows for part in layout.encoding.parts(layout.rows, layout.cols)]
    jobs = []
    for head in range(heads):
        first_row = head * (layout.rows // heads) + rows.start
        location = 0, [first_row * size for size in row_bytes]
        jobs.append(Job(tokens, len(rows), head * stride, head * out_width, heads * out_width, [location]))
    kind = TransposedProduct if transposed else Product
    output = gpu.Output((tokens, heads, out_width), dtype)
    return kind(Operands.of(layout), jobs, dtype, output, x_stride=heads * stride)
