"""Reading trunk tensors into memory, narrowed on the way if the plan says so."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import mlx.core as mx

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.ranges import Extent, Tensor
from mlx_kimi.quants import Affine, Dense, Encoding, Matrix, Symmetric, symmetric
from mlx_kimi.quants.repack import EQUIVALENTS, repack
from mlx_kimi.utils import memory

BLOCK_WEIGHTS = 2**21  # converted at a time, so that a tensor's wide form never has to fit
Unpack = Callable[[Matrix], mx.array]  # a fast `Matrix.decode`


def lossless_encoding(tensor: Tensor) -> Encoding:
    """How a tensor is held when it is not narrowed."""
    if not isinstance(tensor.encoding, Symmetric):
        return EQUIVALENTS.get(tensor.encoding, tensor.encoding)
    return Dense(mx.float32) if tensor.cols % symmetric.GROUP else tensor.encoding.affine


def read_rows(tensor: Tensor, runs: Sequence[range]) -> Matrix:
    """Runs of rows, one after another, in the stored encoding."""
    rows = sum(map(len, runs))
    parts = tuple(memory.allocate(part.shape, part.dtype) for part in tensor.encoding.parts(rows, tensor.cols))
    for array, (path, offset, size) in zip(parts, tensor.extents, strict=True):
        into, row = memory.raw(array), size // tensor.rows
        for run in runs:
            files.read(Extent(path, offset + run.start * row, len(run) * row), into[: len(run) * row])
            into = into[len(run) * row :]
    return Matrix(tensor.encoding, rows, tensor.cols, parts)


def read_array(tensor: Tensor) -> mx.array:
    """A small tensor, as float32."""
    array = read_rows(tensor, [range(tensor.rows)]).decode().reshape(tensor.shape)
    return tensor.restore(array) if tensor.restore else array


def read_matrix(tensor: Tensor, encoding: Encoding, unpack: Unpack) -> Matrix:
    """The whole tensor in `encoding`, evaluated."""
    if tensor.restore:
        matrix = read_matrix(replace(tensor, restore=None), encoding, unpack)
        mx.eval(parts := tuple(map(tensor.restore, matrix.parts)))
        return replace(matrix, parts=parts)
    if encoding == tensor.encoding or (encoding == lossless_encoding(tensor) == Symmetric(4).affine):
        return _convert(read_rows(tensor, [range(tensor.rows)]), encoding, unpack)  # the codes stay where they land
    parts = tuple(memory.allocate(part.shape, part.dtype) for part in encoding.parts(tensor.rows, tensor.cols))
    step = max(1, BLOCK_WEIGHTS // tensor.cols)
    for start in range(0, tensor.rows, step):
        block = _convert(read_rows(tensor, [range(start, min(start + step, tensor.rows))]), encoding, unpack)
        for whole, piece in zip(parts, block.parts, strict=True):
            memory.raw(whole).reshape(tensor.rows, -1)[start : start + step] = memory.raw(piece).reshape(block.rows, -1)
    return Matrix(encoding, tensor.rows, tensor.cols, parts)


def _convert(matrix: Matrix, encoding: Encoding, unpack: Unpack) -> Matrix:
    stored = matrix.encoding
    if stored == encoding:
        return matrix
    if EQUIVALENTS.get(stored) == encoding:
        matrix = repack(matrix)
    elif isinstance(encoding, Dense):
        matrix = Matrix(encoding, matrix.rows, matrix.cols, (mx.contiguous(matrix.decode()),))
    elif isinstance(stored, Symmetric) and encoding == stored.affine:
        matrix = stored.to_affine(matrix)
    else:
        assert isinstance(encoding, Affine)
        matrix = encoding.encode(matrix.decode() if isinstance(stored, Symmetric) else unpack(matrix))
    mx.eval(matrix.parts)
    return matrix
