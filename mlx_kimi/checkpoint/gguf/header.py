"""A GGUF file's header: its keys and its table of tensors.

The gguf package maps the whole file, and so cannot open a first part or a file on the Hub.
"""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_kimi.checkpoint import files
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.quants import GGML, Dense, Encoding, Ggml
from mlx_kimi.utils.units import round_up

MAGIC = b"GGUF"
LARGEST, MAX_ENTRIES, MAX_ITEMS = 2**27, 2**16, 2**21  # bytes; keys or tensors; items of all arrays together
TYPES: dict[int, Encoding] = {0: Dense(mx.float32), 1: Dense(mx.float16), 26: Dense(mx.int32), 30: Dense(mx.bfloat16)}
TYPES |= {encoding.id: encoding for encoding in GGML.values()}
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))

ReplyParser = Callable[[int, int], bytes]  # offset and size


class Entry(NamedTuple):
    shape: tuple[int, ...]  # slowest axis first, as in the checkpoint
    encoding: Encoding
    offset: int  # in the file
    size: int


class Header(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, Entry]
    length: int  # with its padding
    alignment: int

    @property
    def end(self) -> int:
        """Of the last tensor."""
        return max((entry.offset + entry.size for entry in self.tensors.values()), default=0)


class _Cursor:
    """Reads ahead in growing steps. No count is believed until the file is seen to have room for it."""

    def __init__(self, path: Path, size: int, read: ReplyParser) -> None:
        self._path, self._size, self._read, self._data, self.at, self._items = path, size, read, b"", 0, 0

    def require(self, count: int, what: str) -> None:
        if self.at + count > min(self._size, LARGEST):
            beyond = "the file's size" if self.at + count > self._size else f"the limit of {LARGEST:,} bytes"
            raise ValueError(f"{what} reaches beyond {beyond}")

    def take(self, count: int, what: str) -> bytes:
        if (end := self.at + count) > len(self._data):
            self.require(count, what)
            held = len(self._data)
            self._data += self._read(held, min(self._size, max(end, 2 * held, 2**16)) - held)
        self.at = end
        return self._data[end - count : end]

    def numbers(self, code: str, count: int, what: str) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code), what)
        return struct.unpack(f"<{count}{code}", data)

    def string(self, what: str) -> str:
        return self.take(int.from_bytes(self.take(8, what), "little"), what).decode("utf-8", "replace")

    def value(self, key: str) -> Any:
        (kind,), count = self.numbers("I", 1, key), None
        if kind == _ARRAY:
            (kind,), (count,) = self.numbers("I", 1, key), self.numbers("Q", 1, key)
            self.require(count * (8 if kind == _STRING else 1), f"the length of {key}")
            self._items += count
            if self._items > MAX_ITEMS:
                raise ValueError(f"with {key}, its arrays have more than the limit of {MAX_ITEMS:,} items")
        if kind == _STRING:
            return self.string(key) if count is None else [self.string(key) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"{key} has the unknown value type {kind}")
        return (
            self.numbers(_SCALARS[kind], 1, key)[0] if count is None else list(self.numbers(_SCALARS[kind], count, key))
        )


def parse(path: Path, size: int, read: ReplyParser) -> Header:
    cursor = _Cursor(path, size, read)
    if size < 24 or cursor.take(4, "") != MAGIC:
        raise CheckpointError(f"{path} has no GGUF header: it is damaged, or is not the first part. {files.AGAIN}")
    if (version := cursor.numbers("I", 1, "")[0]) not in (2, 3):
        raise UnsupportedError(f"{path} has the GGUF version {version}. mlx_kimi reads 2 and 3, little-endian.")
    with files.parsing(path):
        tensor_count, key_count = cursor.numbers("Q", 2, "")
        for count, what in ((tensor_count, "tensors"), (key_count, "keys")):
            cursor.require(12 * count, f"its count of {what}, {count:,},")
            if count > MAX_ENTRIES:
                raise ValueError(f"its count of {what} is above the limit of {MAX_ENTRIES:,}")
        keys = {(key := cursor.string("a key's length")): cursor.value(key[:80]) for _ in range(key_count)}
        listed = [_entry(cursor, path) for _ in range(tensor_count)]
        alignment = keys.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError(f"general.alignment is {alignment!r}")
        length, tensors, end = round_up(cursor.at, alignment), dict[str, Entry](), 0
        for name, entry in sorted(listed, key=lambda item: item[1].offset):
            if name in tensors or entry.offset < end or entry.offset % alignment:
                raise ValueError(f"{name} is listed twice, overlaps another tensor or is misaligned")
            tensors[name], end = entry._replace(offset=length + entry.offset), entry.offset + entry.size
    return Header(keys, tensors, length, alignment)


def _entry(cursor: _Cursor, path: Path) -> tuple[str, Entry]:
    name = cursor.string("a tensor's name")[:200]
    if not 1 <= (axes := cursor.numbers("I", 1, name)[0]) <= 4:
        raise ValueError(f"{name} has {axes} axes")
    shape, (kind,), (offset,) = (
        cursor.numbers("Q", axes, name)[::-1],
        cursor.numbers("I", 1, name),
        cursor.numbers("Q", 1, name),
    )
    if kind not in TYPES:
        from gguf import GGMLQuantizationType

        label = next((f" ({own.name})" for own in GGMLQuantizationType if own == kind), "")
        raise UnsupportedError(
            f"{path} stores {name} in the type {kind}{label}, which mlx_kimi does not read. "
            f"Choose a build made of F32, F16, BF16, {', '.join(GGML)}."
        )
    encoding = TYPES[kind]
    if not 0 < min(shape) <= max(shape) < 2**31 or (isinstance(encoding, Ggml) and shape[-1] % encoding.block):
        raise ValueError(f"{name} cannot have the shape {list(shape)} in {encoding.name}")
    return name, Entry(shape, encoding, offset, encoding.nbytes(math.prod(shape[:-1]), shape[-1]))


def read(path: Path) -> Header:
    """From a whole file, or from the first of its raw parts."""
    size = sum(map(files.size_of, files.parts_from(path)))
    return parse(path, size, lambda offset, count: files.read(files.Extent(path, offset, count)).tobytes())
