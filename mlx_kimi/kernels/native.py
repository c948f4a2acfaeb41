"""Calling the C kernels in `c/`, through ctypes. They read and write MLX's arrays in place, without the GIL."""

import ctypes
import functools
import importlib.util
import struct
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.quants import VQ, Affine, Dense, Encoding, Ggml, Matrix, Mxfp4, ggml
from mlx_kimi.utils import memory

VARIANTS: tuple[str, ...] = ("avx512", "avx2", "portable")  # best first
LANES = 16  # of the widest variant: some kernels need widths that it divides
WIDEST = 2**18  # floats in a thread's scratch memory
FLOAT_KINDS = {mx.float32: 0, mx.float16: 1, mx.bfloat16: 2}
_AFFINE, _MXFP4, _VQ, _GGML = 3, 4, 5, 6


@functools.cache
def _shared_object() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("mlx_kimi.kernels._c")
    return ctypes.CDLL(spec.origin) if spec else None


def variants() -> list[str]:
    """The instruction sets that were built and that this processor runs."""
    library = _shared_object()
    return [name for name in VARIANTS if getattr(library, f"runs_{name}", bool)()]


def stop_workers() -> None:
    """Ends the C kernels' threads. They start again when they are needed."""
    if library := _shared_object():
        library.stop_workers()


def _word(value: Any) -> int | float:
    return memory.address(value) if isinstance(value, np.ndarray) else value


class Library:
    """One instruction set's kernels. Arrays are passed as pointers, ints as longs and floats as doubles."""

    def __init__(self, variant: str, input_bits: int = 24) -> None:
        self.variant, self.input_bits = variant, input_bits  # to which experts in GGUF's blocks may round their inputs

    def call(self, name: str, *arguments: np.ndarray | bytes | float) -> None:
        words = (
            a if isinstance(a, bytes) else ctypes.c_double(a) if isinstance(a, float) else ctypes.c_long(_word(a))  # type: ignore[arg-type]
            for a in arguments
        )
        getattr(_shared_object(), f"{name}_{self.variant}")(*words)

    def call_with_struct(self, name: str, *members: np.ndarray | float) -> None:
        layout = "".join("d" if isinstance(member, float) else "q" for member in members)
        self.call(name, struct.pack(layout, *map(_word, members)))


def floats(array: mx.array) -> np.ndarray:
    """The array as contiguous float32, which is its own memory if it is that already."""
    return np.ascontiguousarray(array if array.dtype == mx.float32 else array.astype(mx.float32))


def output(*shape: int) -> tuple[mx.array, np.ndarray]:
    array = memory.allocate(shape, mx.float32)
    return array, np.asarray(array)


def as_type(array: mx.array, dtype: mx.Dtype) -> mx.array:
    """Unlike `astype`, never makes an evaluated array a lazy one, which would cost a trip through the scheduler."""
    return array if array.dtype == dtype else array.astype(dtype)


@functools.cache
def _table(encoding: Ggml) -> np.ndarray:
    """Kept for good, since forms point to it."""
    masks = (ggml.SIGNS < 0) * np.uint8(255)
    return masks if encoding.table is None else np.concatenate([masks, encoding.table])


@functools.cache
def matrix_struct(encoding: Encoding, rows: int, cols: int, input_bits: int = 24) -> bytes:
    """C's `Form`."""
    blocks = 0, 0, 0
    match encoding:
        case Dense(dtype):
            kind, rest = FLOAT_KINDS[dtype], (0, 1, 0, 0)
        case Affine(bits, group, scale_dtype):
            kind, rest = _AFFINE, (bits, group, FLOAT_KINDS[scale_dtype], 0)
        case Mxfp4():
            kind, rest = _MXFP4, (4, 32, 0, 0)
        case VQ(stages, _, index_bits):
            kind, rest = _VQ, (index_bits, 1, 0, stages)
        case Ggml():
            kind, rest, blocks = _GGML, (0, 1, 0, 0), (encoding.id, input_bits, memory.address(_table(encoding)))
        case _:
            raise TypeError(f"no C decoder for {encoding.name}")
    return struct.pack("10q", kind, rows, cols, *rest, *blocks)


def aligned_floats(array: mx.array) -> np.ndarray:
    """A float32 copy that starts on a cache line, so that no codebook vector spans two."""
    room = np.empty(array.size + 16, np.float32)
    copy = room[-memory.address(room) % 64 // 4 :][: array.size]
    copy[:] = np.asarray(array).ravel()
    return copy


def parts(addresses: Sequence[int], codebook: np.ndarray | None) -> bytes:
    """C's `Parts`."""
    return struct.pack("4q", *(*addresses, 0, 0)[:3], 0 if codebook is None else memory.address(codebook))


class Packed:
    """A matrix as C takes it. The pointers in `parts` are good while this lives."""

    def __init__(self, matrix: Matrix) -> None:
        self._arrays = [memory.raw(part) for part in matrix.parts]
        self._codebook = None if matrix.codebook is None else aligned_floats(matrix.codebook)
        self.matrix_struct = matrix_struct(matrix.encoding, matrix.rows, matrix.cols)
        self.parts = parts([memory.address(array) for array in self._arrays], self._codebook)
