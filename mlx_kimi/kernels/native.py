"""Calling the C kernels in `c/` through ctypes. The kernels read and write MLX's arrays in place, without the GIL."""

import copy
import ctypes
import functools
import importlib.util
import struct
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.quants import VQ, Affine, Dense, Encoding, Ggml, Matrix, Mxfp4, Mxfp8, Nvfp4, ggml
from mlx_kimi.utils import memory

VARIANTS: tuple[str, ...] = ("avx512", "avx2", "portable")  # The instruction sets, fastest first.
LANES = 16  # Floats in a vector of the widest instruction set. Some kernels need widths that are multiples of this.
SCRATCH_FLOATS = 2**18  # The size of each C thread's scratch memory, as in common.h.

# The values of `enum Kind` in common.h.
FLOAT_KINDS = {mx.float32: 0, mx.float16: 1, mx.bfloat16: 2}
_AFFINE, _MXFP4, _VQ, _GGML, _MXFP8, _NVFP4 = range(3, 9)


@functools.cache
def shared_object() -> ctypes.CDLL | None:
    """Returns the compiled C library, or None if this installation has none."""
    spec = importlib.util.find_spec("mlx_kimi.kernels._c")
    return ctypes.CDLL(spec.origin) if spec else None


def variants() -> list[str]:
    """Returns the instruction sets that the C kernels were built for and this processor supports, fastest first."""
    library = shared_object()
    probes = {name: getattr(library, f"runs_{name}", None) for name in VARIANTS}
    return [name for name, runs in probes.items() if runs is not None and runs()]


def stop_workers() -> None:
    """Ends the C kernels' threads. They start again when they are needed."""
    if library := shared_object():
        library.stop_workers()


# A ctypes object that C receives as a pointer to an array's memory. It keeps that array alive.
_pointer: Callable[[Any], Any] = (ctypes.c_char * 0).from_buffer


def _pointer_to_floats(array: mx.array) -> Any:
    """Evaluates an MLX array and points to its memory, or to a copy if that is not contiguous float32."""
    try:
        return _pointer(array.astype(mx.float32))
    except TypeError:
        return _pointer(floats(array))


def _pointer_to_start(array: np.ndarray) -> Any:
    try:
        return _pointer(array)
    except TypeError:  # The array is strided or read-only.
        return array.ctypes.data_as(ctypes.POINTER(ctypes.c_char * 0)).contents


_ZERO, _ONE = ctypes.c_long(0), ctypes.c_long(1)
_TO_C: dict[type, Callable[[Any], Any]] = {
    mx.array: _pointer_to_floats,
    np.ndarray: _pointer_to_start,
    bytes: bytes,
    float: ctypes.c_double,
    int: ctypes.c_long,
}


class Library:
    """The C kernels that were compiled for one instruction set."""

    def __init__(self, variant: str, input_bits: int = 24) -> None:
        self.variant = variant
        self.input_bits = input_bits  # Experts in GGUF's encodings may round their inputs to this many bits.
        self._function = functools.cache(lambda name: getattr(shared_object(), f"{name}_{variant}"))

    def call(self, name: str, *arguments: mx.array | np.ndarray | bytes | float) -> None:
        """Calls a C function. Arrays and bytes are passed as pointers, ints as longs and floats as doubles.

        An MLX array is first made contiguous float32, so one that the function fills must come from `allocate`.
        """
        self._function(name)(*[_TO_C[type(value)](value) for value in arguments])

    def matvecs(self, x: mx.array, matrices: Sequence[Matrix]) -> list[mx.array]:
        """Returns one vector's product with each matrix. This commonest call skips the conversions of `call`."""
        function, inputs, dtype = self._function("matvecs"), _pointer_to_floats(x), x.dtype
        *ones, _ = x.shape
        results = []
        for matrix in matrices:
            packed = pack(matrix)
            y = memory.allocator((*ones, matrix.rows))()
            function(packed.matrix_struct, packed.parts, _ONE, inputs, _ZERO, _pointer(y))
            results.append(y)
        return results if dtype == mx.float32 else [y.astype(dtype) for y in results]

    def call_with_struct(self, name: str, arrays: Iterable[mx.array | np.ndarray], *numbers: float) -> None:
        """Calls a C function whose only argument points to a struct: pointers to `arrays`, and then `numbers`."""
        pointers = [_TO_C[type(array)](array) for array in arrays]
        layout = "q" * len(pointers) + "".join(["d" if isinstance(number, float) else "q" for number in numbers])
        self.call(name, struct.pack(layout, *map(ctypes.addressof, pointers), *numbers))


def floats(array: mx.array) -> np.ndarray:
    """Returns the array as contiguous float32 in NumPy, sharing its memory if no conversion is needed."""
    return np.ascontiguousarray(array.astype(mx.float32))


def allocate(*shape: int) -> mx.array:
    """Returns a float32 MLX array for a kernel to fill."""
    return memory.allocator(shape)()


def output(*shape: int) -> tuple[mx.array, np.ndarray]:
    """Returns what `allocate` does, with a NumPy view through which it can be filled in pieces."""
    array = allocate(*shape)
    return array, np.asarray(array)


@functools.cache
def _table(encoding: Ggml) -> np.ndarray:
    """Returns a GGUF encoding's sign masks and grid. They are cached for good, because C structs point to them."""
    masks = (ggml.SIGNS < 0) * np.uint8(255)
    return masks if encoding.table is None else np.concatenate([masks, encoding.table])


@functools.cache
def matrix_struct(encoding: Encoding, rows: int, cols: int, input_bits: int = 24) -> bytes:
    """Returns the bytes of the C struct `MatrixLayout`, which describes a matrix's encoding and shape."""
    bits, group, scale_kind, stages = 0, 1, 0, 0
    gguf_members = 0, 0, 0
    match encoding:
        case Dense(dtype):
            kind = FLOAT_KINDS[dtype]
        case Affine():
            kind = _AFFINE
            bits, group = encoding.bits, encoding.group
            scale_kind = FLOAT_KINDS[encoding.scale_dtype]
        case Mxfp4():
            kind = _MXFP4
            bits, group = 4, 32
        case Mxfp8():
            kind = _MXFP8
        case Nvfp4():
            kind = _NVFP4
        case VQ(vq_stages, _, index_bits):
            kind = _VQ
            bits, stages = index_bits, vq_stages
        case Ggml():
            kind = _GGML
            gguf_members = encoding.id, input_bits, memory.address(_table(encoding))
        case _:
            raise TypeError(f"no C decoder for {encoding.name}")
    return struct.pack("10q", kind, rows, cols, bits, group, scale_kind, stages, *gguf_members)


def aligned_floats(array: mx.array) -> np.ndarray:
    """Returns a flat float32 copy that starts on a cache line, so that no codebook vector spans two lines."""
    buffer = np.empty(array.size + 16, np.float32)
    start = -memory.address(buffer) % 64 // 4
    copy = buffer[start : start + array.size]
    copy[:] = np.asarray(array).ravel()
    return copy


def parts_structs(matrices: Sequence[tuple[int, Sequence[int]]], codebook: np.ndarray | None) -> bytes:
    """Returns an array of the C struct `Parts`, which points to a matrix's codes, scales, biases and codebook.

    The matrices have one encoding. Each is given as an address, and the offsets of its parts from there.
    """
    count = len(matrices[0][1])
    book = 0 if codebook is None else memory.address(codebook)
    words = []
    for base, offsets in matrices:
        for offset in offsets:
            words.append(base + offset)
        words.append(book)
    return struct.pack(f"{count}q{8 * (3 - count)}xq" * len(matrices), *words)


class Packed:
    """The two structs that pass a matrix to C. The pointers in `parts` are valid only while this object is alive."""

    def __init__(self, matrix: Matrix) -> None:
        # A second handle keeps each part's memory in place, whatever happens to the first.
        self._arrays = [memory.raw(copy.copy(part)) for part in matrix.parts]
        self._codebook = None if matrix.codebook is None else aligned_floats(matrix.codebook)
        self.matrix_struct = matrix_struct(matrix.encoding, matrix.rows, matrix.cols)
        self.parts = parts_structs([(0, list(map(memory.address, self._arrays)))], self._codebook)


_packed = weakref.WeakKeyDictionary[Matrix, Packed]()


def pack(matrix: Matrix) -> Packed:
    """Returns a matrix's structs, which are built once and live as long as the matrix does."""
    try:
        return _packed[matrix]
    except KeyError:
        return _packed.setdefault(matrix, Packed(matrix))
