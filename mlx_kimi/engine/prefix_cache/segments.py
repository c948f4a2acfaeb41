"""A file of arrays that can grow without being written again: safetensors files, called segments, one after another.

A segment begins at a multiple of 8 bytes, with the length of its header. An appended segment has 0 there until all the
rest of it is on the drive. So a reader, or the next writer after a kill, sees either all of a segment or none of it.
Bytes that have been visible never change, and a reader needs no lock.
"""

import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import mlx.core as mx

from mlx_kimi.utils import durable, memory
from mlx_kimi.utils.units import MiB, round_up

Metadata = dict[str, Any]

_METADATA_KEY = "mlx_kimi"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100 * MiB
_COPY_BYTES = 4 * MiB
_DTYPES = {
    "F32": mx.float32,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "BOOL": mx.bool_,
    **{
        f"{letter}{bits}": getattr(mx, f"{kind}{bits}")
        for letter, kind in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class StoredArray(NamedTuple):
    """Where an array is in an open file."""

    file: BinaryIO
    offset: int
    dtype: mx.Dtype
    shape: tuple[int, ...]
    crc32: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def read(self) -> mx.array:
        """Returns the array, evaluated. Raises ValueError if it fails its checksum."""
        array = memory.allocate([math.prod(self.shape)], self.dtype)
        data = memory.raw(array)
        self.file.seek(self.offset)
        self.file.readinto(data.data)  # type: ignore[attr-defined]
        if zlib.crc32(data.data) != self.crc32:
            raise ValueError(f"the array at byte {self.offset:,} fails its checksum")
        array = array.reshape(self.shape)
        mx.eval(array)
        return array

    def equals(self, array: mx.array) -> bool:
        """Whether the file has exactly this array. It is read a part at a time."""
        if (self.dtype, self.shape) != (array.dtype, tuple(array.shape)):
            return False
        data = memory.raw(array)
        self.file.seek(self.offset)
        parts = (data[done : done + _COPY_BYTES] for done in range(0, len(data), _COPY_BYTES))
        return all(self.file.read(len(part)) == part.tobytes() for part in parts)

    def copy_to(self, other: BinaryIO) -> None:
        self.file.seek(self.offset)
        for done in range(0, self.nbytes, _COPY_BYTES):
            other.write(self.file.read(min(_COPY_BYTES, self.nbytes - done)))


Arrays = Mapping[str, mx.array | StoredArray]


class Segment(NamedTuple):
    metadata: Metadata
    arrays: dict[str, StoredArray]
    end: int  # the offset in the file


def read_segments(file: BinaryIO) -> Iterator[Segment]:
    """Yields a file's finished segments, and reads only their headers. What is malformed raises a built-in error."""
    start = 0
    while length := int.from_bytes(os.pread(file.fileno(), _LENGTH_BYTES, start), "little"):
        if length > _MAX_HEADER_BYTES:
            raise ValueError("it has no safetensors header")
        header = json.loads(os.pread(file.fileno(), length, start + _LENGTH_BYTES))
        metadata = json.loads(header.pop("__metadata__")[_METADATA_KEY])
        data_start = end = start + _LENGTH_BYTES + length
        arrays = {}
        for name, about in header.items():
            first, last = about["data_offsets"]
            dtype, shape = _DTYPES[about["dtype"]], tuple(about["shape"])
            arrays[name] = StoredArray(file, data_start + first, dtype, shape, metadata["crc32"][name])
            if any(type(n) is not int or n < 0 for n in (first, last, *shape)) or last - first != arrays[name].nbytes:
                raise ValueError(f"{name} has an impossible shape")
            end = max(end, data_start + last)
        if end > os.fstat(file.fileno()).st_size:
            raise ValueError("its end is missing")
        yield Segment(metadata, arrays, end)
        start = round_up(end, _LENGTH_BYTES)


def write_segment(file: BinaryIO, metadata: Metadata, arrays: Arrays) -> None:
    """Writes the first segment of a new file. Only one array at a time, or a part of one, is copied in memory."""
    header = _header(metadata, arrays)
    file.write(len(header).to_bytes(_LENGTH_BYTES, "little"))
    _write_body(file, header, arrays)


def append_segment(file: BinaryIO, end: int, metadata: Metadata, arrays: Arrays) -> None:
    """Adds a segment to a file whose last finished one ends at `end`. The caller must keep other writers out."""
    header = _header(metadata, arrays)
    start = round_up(end, _LENGTH_BYTES)
    file.truncate(end)  # A killed writer may have left an unfinished segment.
    try:
        file.seek(start + _LENGTH_BYTES)
        _write_body(file, header, arrays)
        file.flush()
        durable.flush(file.fileno())
    except BaseException:
        os.ftruncate(file.fileno(), end)  # so that a full drive gets its space back
        raise
    os.pwrite(file.fileno(), len(header).to_bytes(_LENGTH_BYTES, "little"), start)
    durable.flush(file.fileno())


def _header(metadata: Metadata, arrays: Arrays) -> bytes:
    header: dict[str, Any] = {}
    checksums = {}
    offset = 0
    for name, array in arrays.items():
        extent = [offset, offset + array.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": extent}
        checksums[name] = array.crc32 if isinstance(array, StoredArray) else zlib.crc32(memory.raw(array).data)
        offset += array.nbytes
    header["__metadata__"] = {_METADATA_KEY: json.dumps(metadata | {"crc32": checksums})}
    text = json.dumps(header, separators=(",", ":")).encode()
    return text.ljust(round_up(len(text), _LENGTH_BYTES))


def _write_body(file: BinaryIO, header: bytes, arrays: Arrays) -> None:
    file.write(header)
    for array in arrays.values():
        if isinstance(array, StoredArray):
            array.copy_to(file)
        else:
            file.write(memory.raw(array).data)
