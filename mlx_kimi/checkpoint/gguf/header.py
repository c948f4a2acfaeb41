"""Parses a GGUF file's header: its metadata keys and its table of tensors.

The gguf package is not used for this, because it maps the whole file, and so cannot open only the first part of a
build, or a file that is still on the Hub.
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
MAX_HEADER_BYTES = 2**27
MAX_ENTRIES = 2**16  # the limit on the number of keys, and on the number of tensors
MAX_ITEMS = 2**21  # the limit on the items of all metadata arrays together
# The encoding that each of GGUF's tensor type numbers stands for.
TYPES: dict[int, Encoding] = {0: Dense(mx.float32), 1: Dense(mx.float16), 26: Dense(mx.int32), 30: Dense(mx.bfloat16)}
TYPES |= {encoding.id: encoding for encoding in GGML.values()}
_UNSLOTH_TYPES = {64: "IQ1_XS", 65: "IQ1_XXS", 66: "IQ1_XXXS"}
# GGUF's type numbers for metadata values. `_SCALARS` maps the numeric ones to `struct` format codes.
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))

ReadBytes = Callable[[int, int], bytes]  # takes (offset, size) and returns those bytes of the file


class Entry(NamedTuple):
    """One tensor as a GGUF header describes it."""

    shape: tuple[int, ...]  # outermost axis first, as in NumPy; GGUF stores the reverse order
    encoding: Encoding
    offset: int  # from the start of the file
    size: int  # in bytes


class Header(NamedTuple):
    """The parsed header of one GGUF file."""

    keys: dict[str, Any]
    tensors: dict[str, Entry]
    length: int  # the header's size in bytes, including its padding
    alignment: int

    @property
    def end(self) -> int:
        """The file offset at which the last tensor ends."""
        return max((entry.offset + entry.size for entry in self.tensors.values()), default=0)


class _Cursor:
    """Reads a header's fields in order, fetching the file in growing steps.

    A length from the file is trusted only once the file is known to have room for it. Each method's `what` names the
    field for error messages.
    """

    def __init__(self, path: Path, size: int, read: ReadBytes) -> None:
        self._path = path
        self._size = size
        self._read = read
        self._data = b""
        self._array_items = 0
        self.position = 0

    def require(self, count: int, what: str) -> None:
        """Raises unless `count` more bytes fit in the file and within the limit on a header's size."""
        end = self.position + count
        if end > min(self._size, MAX_HEADER_BYTES):
            beyond = "the file's size" if end > self._size else f"the limit of {MAX_HEADER_BYTES:,} bytes"
            raise ValueError(f"{what} reaches beyond {beyond}")

    def take(self, count: int, what: str) -> bytes:
        """Returns the next `count` bytes and moves past them."""
        end = self.position + count
        if end > len(self._data):
            self.require(count, what)
            fetched = len(self._data)
            self._data += self._read(fetched, min(self._size, max(end, 2 * fetched, 2**16)) - fetched)
        self.position = end
        return self._data[end - count : end]

    def numbers(self, code: str, count: int, what: str) -> tuple[Any, ...]:
        """Reads `count` little-endian numbers of the `struct` format `code`."""
        data = self.take(count * struct.calcsize(code), what)
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str, what: str) -> Any:
        return self.numbers(code, 1, what)[0]

    def string(self, what: str) -> str:
        length = int.from_bytes(self.take(8, what), "little")
        return self.take(length, what).decode("utf-8", "replace")

    def value(self, key: str) -> Any:
        """Reads a metadata value: a number, a string, or a list of either."""
        kind = self.number("I", key)
        count = None
        if kind == _ARRAY:
            kind = self.number("I", key)
            count = self.number("Q", key)
            self.require(count * (8 if kind == _STRING else 1), f"the length of {key}")
            self._array_items += count
            if self._array_items > MAX_ITEMS:
                raise ValueError(f"with {key}, its arrays have more than the limit of {MAX_ITEMS:,} items")
        if kind == _STRING:
            return self.string(key) if count is None else [self.string(key) for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"{key} has the unknown value type {kind}")
        if count is None:
            return self.number(_SCALARS[kind], key)
        return list(self.numbers(_SCALARS[kind], count, key))


def parse(path: Path, size: int, read: ReadBytes) -> Header:
    """Parses and validates the header of a GGUF file of `size` bytes, fetched by `read`. `path` is for errors."""
    cursor = _Cursor(path, size, read)
    if size < 24 or cursor.take(4, "") != MAGIC:
        raise CheckpointError(f"{path} has no GGUF header: it is damaged, or is not the first part. {files.REDOWNLOAD}")
    if (version := cursor.number("I", "")) not in (2, 3):
        raise UnsupportedError(f"{path} has the GGUF version {version}. mlx_kimi reads 2 and 3, little-endian.")
    with files.parsing(path):
        tensor_count, key_count = cursor.numbers("Q", 2, "")
        for count, what in ((tensor_count, "tensors"), (key_count, "keys")):
            cursor.require(12 * count, f"its count of {what}, {count:,},")
            if count > MAX_ENTRIES:
                raise ValueError(f"its count of {what} is above the limit of {MAX_ENTRIES:,}")
        keys = {}
        for _ in range(key_count):
            key = cursor.string("a key's length")
            keys[key] = cursor.value(key[:80])
        listed = [_entry(cursor, path) for _ in range(tensor_count)]
        alignment = keys.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError(f"general.alignment is {alignment!r}")
        length = round_up(cursor.position, alignment)
        tensors: dict[str, Entry] = {}
        end = 0
        for name, entry in sorted(listed, key=lambda item: item[1].offset):
            if name in tensors or entry.offset < end or entry.offset % alignment:
                raise ValueError(f"{name} is listed twice, overlaps another tensor or is misaligned")
            tensors[name] = entry._replace(offset=length + entry.offset)
            end = entry.offset + entry.size
    return Header(keys, tensors, length, alignment)


def _entry(cursor: _Cursor, path: Path) -> tuple[str, Entry]:
    """Reads one row of the tensor table. The offset that it returns still counts from the end of the header."""
    name = cursor.string("a tensor's name")[:200]
    axes = cursor.number("I", name)
    if not 1 <= axes <= 4:
        raise ValueError(f"{name} has {axes} axes")
    shape = cursor.numbers("Q", axes, name)[::-1]
    kind = cursor.number("I", name)
    offset = cursor.number("Q", name)
    if kind in _UNSLOTH_TYPES:
        raise UnsupportedError(
            f"{path} stores {name} in {_UNSLOTH_TYPES[kind]} (type {kind}), which only Unsloth's fork of llama.cpp "
            "reads. The nearest build that runs here is one in IQ1_S, such as UD-IQ1_S."
        )
    if kind not in TYPES:
        from gguf import GGMLQuantizationType

        label = next((f" ({known.name})" for known in GGMLQuantizationType if known == kind), "")
        raise UnsupportedError(
            f"{path} stores {name} in the type {kind}{label}, which mlx_kimi does not read. "
            f"Choose a build made of F32, F16, BF16, {', '.join(GGML)}."
        )
    encoding = TYPES[kind]
    if not 0 < min(shape) <= max(shape) < 2**31 or (isinstance(encoding, Ggml) and shape[-1] % encoding.block):
        raise ValueError(f"{name} cannot have the shape {list(shape)} in {encoding.name}")
    return name, Entry(shape, encoding, offset, encoding.nbytes(math.prod(shape[:-1]), shape[-1]))


def read(path: Path) -> Header:
    """Reads the header of a local GGUF file. For a file cut into raw parts, `path` comes from `files.joined`."""
    size = sum(map(files.size_of, files.parts_from(path)))
    return parse(path, size, lambda offset, count: files.read(files.Extent(path, offset, count)).tobytes())
