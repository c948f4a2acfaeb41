"""Safetensors headers, and the index that lists a checkpoint's shards.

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
LARGEST_HEADER = 100_000_000  # the format's own limit
_SHARDS = "model*.safetensors"
_DTYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16, "U8": mx.uint8, "U32": mx.uint32}


class Entry(NamedTuple):
    dtype: mx.Dtype
    shape: tuple[int, ...]
    extent: Extent


def entries(folder: Path, known: Mapping[Path, tuple[bytes, int]] | None = None) -> Iterator[tuple[str, Entry]]:
    """Every tensor of the checkpoint, a shard at a time. Shards whose `header_text` is `known` need not be there."""
    homes: dict[str, Path] = {}
    for path, promised in listed(folder, [path.name for path in known or ()]).items():
        header = parse_header(path, *(known[path] if known else header_text(path)))
        if absent := [name for name in promised if name not in header]:
            raise CheckpointError(f"{path} lacks {absent[0]}, which {INDEX} places there. {files.AGAIN}")
        if promised and (unlisted := header.keys() - promised):
            raise CheckpointError(f"{path} has {min(unlisted)}, which {INDEX} does not place there. {files.AGAIN}")
        if twice := [name for name in header if homes.setdefault(name, path) != path]:
            raise CheckpointError(f"{homes[twice[0]]} and {path} both have {twice[0]}. Remove the one that is stale.")
        if len(homes) > files.MAX_VALUES:
            raise CheckpointError(f"With {path}, the model has more than the limit of {files.MAX_VALUES:,} tensors.")
        yield from header.items()


def listed(folder: Path, elsewhere: Iterable[str]) -> dict[Path, list[str]]:
    """Each shard, with the names that the index promises in it. Without an index, files `elsewhere` count too."""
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
    length = int.from_bytes(start, "little")
    if not 2 <= length <= LARGEST_HEADER:
        raise CheckpointError(
            f"{path} has no safetensors header within the limit of {LARGEST_HEADER:,} bytes: it is unfinished or "
            f"damaged. {files.AGAIN}"
        )
    if 8 + length > size:
        raise files.too_short(path, size, 8 + length)
    return length


def header_text(path: Path) -> tuple[bytes, int]:
    """And the file's size."""
    size = files.size_of(path)
    length = header_length(path, files.read(Extent(path, 0, 8)).tobytes(), size)
    return files.read(Extent(path, 8, length)).tobytes(), size


def parse_header(path: Path, text: bytes, size: int) -> dict[str, Entry]:
    header, start, needed = {}, 8 + len(text), 0
    with files.parsing(path):
        for name, entry in files.parse_json(text).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _DTYPES:
                raise UnsupportedError(
                    f"{path} stores {name} as {entry['dtype']}, an encoding that mlx_kimi does not read. "
                    "Use a bfloat16, MXFP4 or MLX-quantized checkpoint."
                )
            dtype, shape, (begin, end) = _DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
            whole = all(type(n) is int and n > 0 for n in shape) and type(begin) is type(end) is int and begin >= 0
            if not whole or end - begin != math.prod(shape) * dtype.size:
                raise ValueError(f"the shape {list(shape)} of {name} does not match its bytes")
            header[name] = Entry(dtype, shape, Extent(path, start + begin, end - begin))
            needed = max(needed, start + end)
        files.require_apart(entry.extent for entry in header.values())
    if needed > size:
        raise files.too_short(path, size, needed)
    return header
