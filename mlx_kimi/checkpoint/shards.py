"""Parses safetensors headers, and the index that lists a checkpoint's shards.

The safetensors package maps a whole file and gives no offsets, so the header is parsed here.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.ranges import Extent
from mlx_kimi.errors import CheckpointError, UnsupportedError

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the limit that the safetensors format sets
_SHARDS = "model*.safetensors"
_DTYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16, "U8": mx.uint8, "U32": mx.uint32}


class Entry(NamedTuple):
    """One array as a safetensors header describes it."""

    dtype: mx.Dtype
    shape: tuple[int, ...]
    extent: Extent


def entries(folder: Path, known: Mapping[Path, tuple[bytes, int]] | None = None) -> Iterator[tuple[str, Entry]]:
    """Yields (name, entry) for every tensor of a checkpoint, a shard at a time, checking the shards against the index.

    `known` maps shards to their `header_text` results. If it is given, the shards need not be on disk.
    """
    shard_of: dict[str, Path] = {}
    for path, indexed in listed(folder, [path.name for path in known or ()]).items():
        text, file_size = known[path] if known else header_text(path)
        header = parse_header(path, text, file_size)
        if absent := [name for name in indexed if name not in header]:
            raise CheckpointError(f"{path} lacks {absent[0]}, which {INDEX} places there. {files.REDOWNLOAD}")
        if indexed and (unlisted := header.keys() - indexed):
            raise CheckpointError(f"{path} has {min(unlisted)}, which {INDEX} does not place there. {files.REDOWNLOAD}")
        if duplicates := [name for name in header if shard_of.setdefault(name, path) != path]:
            raise CheckpointError(
                f"{shard_of[duplicates[0]]} and {path} both have {duplicates[0]}. Remove the one that is stale."
            )
        if len(shard_of) > files.MAX_VALUES:
            raise CheckpointError(f"With {path}, the model has more than the limit of {files.MAX_VALUES:,} tensors.")
        yield from header.items()


def listed(folder: Path, elsewhere: Iterable[str]) -> dict[Path, list[str]]:
    """Returns each shard's path, with the tensor names that the index assigns to that shard.

    Without an index, the shards are found by file name, in `folder` and among the names in `elsewhere`, and their lists
    of tensors are empty.
    """
    index = folder / INDEX
    if not index.exists():
        found = {*folder.glob(_SHARDS), *(folder / name for name in elsewhere if fnmatch(name, _SHARDS))}
        if not found:
            raise CheckpointError(f"{folder} has no model.safetensors and no {INDEX}. Finish the download.")
        return {path: [] for path in sorted(found)}
    shards: dict[str, list[str]] = {}
    with files.parsing(index):
        for name, shard in files.read_json(index)["weight_map"].items():
            shards.setdefault(shard, []).append(name)
        return {files.inside(folder, shard, index): shards[shard] for shard in sorted(shards)}


def header_length(path: Path, start: bytes, size: int) -> int:
    """Returns the header length that a shard's first 8 bytes (`start`) state, checked against the file's `size`."""
    length = int.from_bytes(start, "little")
    if not 2 <= length <= MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{path} has no safetensors header within the limit of {MAX_HEADER_BYTES:,} bytes: it is unfinished or "
            f"damaged. {files.REDOWNLOAD}"
        )
    if 8 + length > size:
        raise files.too_short(path, size, 8 + length)
    return length


def header_text(path: Path) -> tuple[bytes, int]:
    """Returns a shard's JSON header as bytes, and the size of the whole file."""
    size = files.size_of(path)
    length = header_length(path, files.read(Extent(path, 0, 8)).tobytes(), size)
    return files.read(Extent(path, 8, length)).tobytes(), size


def parse_header(path: Path, text: bytes, size: int) -> dict[str, Entry]:
    """Parses a shard's JSON header into entries by name, and checks that they fit in a file of `size` bytes."""
    header = {}
    data_start = 8 + len(text)
    needed = 0
    with files.parsing(path):
        for name, entry in files.parse_json(text).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _DTYPES:
                raise UnsupportedError(
                    f"{path} stores {name} as {entry['dtype']}, an encoding that mlx_kimi does not read. "
                    "Use a bfloat16, MXFP4 or MLX-quantized checkpoint."
                )
            dtype = _DTYPES[entry["dtype"]]
            shape = tuple(entry["shape"])
            begin, end = entry["data_offsets"]
            valid_shape = all(type(length) is int and length > 0 for length in shape)
            valid_offsets = type(begin) is int and type(end) is int and begin >= 0
            if not valid_shape or not valid_offsets or end - begin != math.prod(shape) * dtype.size:
                raise ValueError(f"the shape {list(shape)} of {name} does not match its bytes")
            header[name] = Entry(dtype, shape, Extent(path, data_start + begin, end - begin))
            needed = max(needed, data_start + end)
        files.require_no_overlap(entry.extent for entry in header.values())
    if needed > size:
        raise files.too_short(path, size, needed)
    return header
