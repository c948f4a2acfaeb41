"""Reads trunk (non-expert) tensors into memory, quantizing them on the way if the memory plan asks for that."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

import mlx.core as mx

from mlx_kimi.checkpoint import files, hashes
from mlx_kimi.checkpoint.ranges import Extent, Tensor
from mlx_kimi.quants import Affine, Dense, Encoding, Matrix, Symmetric, symmetric
from mlx_kimi.quants.repack import EQUIVALENTS, repack
from mlx_kimi.utils import memory

BLOCK_WEIGHTS = 2**21  # weights converted at a time, so that a whole dequantized tensor is never in memory
Unpack = Callable[[Matrix], mx.array]  # a kernel that dequantizes like `Matrix.decode`, but faster


def lossless_encoding(tensor: Tensor) -> Encoding:
    """Returns the in-memory encoding that keeps a tensor's stored values exactly, with no further quantization."""
    if not isinstance(tensor.encoding, Symmetric):
        return EQUIVALENTS.get(tensor.encoding, tensor.encoding)
    return Dense(mx.float32) if tensor.cols % symmetric.GROUP else tensor.encoding.affine


def read_rows(tensor: Tensor, runs: Sequence[range]) -> Matrix:
    """Reads the given ranges of a tensor's rows into one matrix, in order and in the stored encoding."""
    rows = sum(map(len, runs))
    parts = tuple(memory.allocate(part.shape, part.dtype) for part in tensor.encoding.parts(rows, tensor.cols))
    for array, (path, offset, size) in zip(parts, tensor.extents, strict=True):
        into = memory.raw(array)
        row_bytes = size // tensor.rows
        for run in runs:
            files.read(Extent(path, offset + run.start * row_bytes, len(run) * row_bytes), into[: len(run) * row_bytes])
            into = into[len(run) * row_bytes :]
    return Matrix(tensor.encoding, rows, tensor.cols, parts)


def _checked_blocks(tensor: Tensor, block_rows: int) -> Iterator[Matrix]:
    """Yields a whole tensor in blocks of rows. Before the last, it raises if the tensor fails its checksum."""
    crc = 0
    for start in range(0, tensor.rows, block_rows):
        block = read_rows(tensor, [range(start, min(start + block_rows, tensor.rows))])
        if tensor.checksum:
            crc = zlib.crc32(memory.raw(block.parts[0]).data, crc)
            if start + block_rows >= tensor.rows:  # Only the scales, which follow the codes, are read twice.
                hashes.require_checksum(tensor.checksum, tensor.extents[0].size, crc)
        yield block


def is_blank(tensor: Tensor) -> bool:
    """Whether a matrix's codes or scales seem to be all zeros. A thin one may have been trained so, and never is."""
    return min(tensor.rows, tensor.cols) >= 32 and any(map(files.is_blank, tensor.extents[:2]))


def read_array(tensor: Tensor) -> mx.array:
    """Reads a small tensor, such as a norm's weight, as a float32 array."""
    array = next(_checked_blocks(tensor, tensor.rows)).decode().reshape(tensor.shape)
    return tensor.restore(array) if tensor.restore else array


def read_matrix(tensor: Tensor, encoding: Encoding, unpack: Unpack) -> Matrix:
    """Reads a whole tensor, converts it to `encoding` and evaluates the result."""
    if tensor.restore:
        matrix = read_matrix(replace(tensor, restore=None), encoding, unpack)
        parts = tuple(map(tensor.restore, matrix.parts))
        mx.eval(parts)
        return replace(matrix, parts=parts)
    if encoding == tensor.encoding or (encoding == lossless_encoding(tensor) == Symmetric(4).affine):
        # The codes are used exactly as they are read, so reading them all at once takes no extra memory.
        return _convert(next(_checked_blocks(tensor, tensor.rows)), encoding, unpack)
    parts = tuple(memory.allocate(part.shape, part.dtype) for part in encoding.parts(tensor.rows, tensor.cols))
    step = max(1, BLOCK_WEIGHTS // tensor.cols)
    for start, stored in zip(count(0, step), _checked_blocks(tensor, step)):
        block = _convert(stored, encoding, unpack)
        for whole, piece in zip(parts, block.parts, strict=True):
            memory.raw(whole).reshape(tensor.rows, -1)[start : start + step] = memory.raw(piece).reshape(block.rows, -1)
    return Matrix(encoding, tensor.rows, tensor.cols, parts)


def _convert(matrix: Matrix, encoding: Encoding, unpack: Unpack) -> Matrix:
    """Returns `matrix` in `encoding`: repacked without loss where that is possible, and otherwise requantized."""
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
