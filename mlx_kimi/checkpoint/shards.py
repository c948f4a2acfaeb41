"""Parses safetensors headers, and the index that lists a checkpoint's shards.

The safetensors package maps a whole file and gives no offsets, so the header is parsed here.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np

from mlx_kimi.checkpoint import files, header_scan
from mlx_kimi.checkpoint.ranges import Extent
from mlx_kimi.checkpoint.tensor_table import DTYPES, Header, TensorTable
from mlx_kimi.errors import CheckpointError, UnsupportedError

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the limit that the safetensors format sets
_SHARDS = "model*.safetensors"
_hasher = partial(hashlib.blake2b, digest_size=16)


def entries(
    folder: Path, known: Mapping[Path, tuple[bytes, int]] | None = None, digests: dict[Path, str] | None = None
) -> TensorTable:
    """Returns the header entries of all of a checkpoint's shards, checked against the index.

    `known` maps shards to their `header_text` results. If it is given, the shards need not be on disk. `digests` is
    filled with digests of the very bytes that were parsed, by file, for `are_unchanged`.
    """
    return TensorTable.from_headers(_checked_headers(folder, known or {}, {} if digests is None else digests))


def _checked_headers(
    folder: Path, known: Mapping[Path, tuple[bytes, int]], digests: dict[Path, str]
) -> Iterator[Header]:
    """Yields each shard's header, once it is known to agree with the index and with the shards before it."""

    def read_index(path: Path) -> bytes:
        text = files.read_small(path)
        digests[path] = digest(text)
        return text

    indexed_names = listed(folder, [path.name for path in known], read_index)
    shard_of: dict[str, Path] = {}
    tensor_count = 0
    for path in list(indexed_names):
        text, file_size = known[path] if known else header_text(path)
        digests[path] = _header_digest(text, file_size)
        header = parse_header(path, text, file_size)
        if indexed := indexed_names.pop(path):  # The index gives a name one shard, so this rules out duplicates too.
            _require_as_indexed(header, indexed)
        elif duplicates := [name for name in header.names if shard_of.setdefault(name, path) is not path]:
            raise CheckpointError(
                f"{shard_of[duplicates[0]]} and {path} both have {duplicates[0]}. Remove the one that is stale."
            )
        tensor_count += len(header.names)
        if tensor_count > files.MAX_VALUES:
            raise CheckpointError(f"With {path}, the model has more than the limit of {files.MAX_VALUES:,} tensors.")
        yield header


def _require_as_indexed(header: Header, indexed: list[str]) -> None:
    """Raises unless a shard has exactly the tensors that the index assigns to it."""
    names = set(header.names)
    if absent := [name for name in indexed if name not in names]:
        raise CheckpointError(f"{header.path} lacks {absent[0]}, which {INDEX} places there. {files.REDOWNLOAD}")
    if len(names) > len(indexed):
        unlisted = min(names.difference(indexed))
        raise CheckpointError(f"{header.path} has {unlisted}, which {INDEX} does not place there. {files.REDOWNLOAD}")


def are_unchanged(folder: Path, index_digest: str | None, header_digests: Mapping[Path, str]) -> bool:
    """Returns whether `entries` would read the same bytes as when it gave these digests. None stands for no index."""
    if (folder / INDEX).exists():
        same_shards = _file_digest(folder / INDEX) == index_digest
    else:
        same_shards = index_digest is None and list(listed(folder, ())) == list(header_digests)
    return same_shards and all(_header_digest(*header_text(path)) == old for path, old in header_digests.items())


def digest(*parts: bytes | memoryview) -> str:
    """Returns a 128-bit hash of the concatenated parts, in hexadecimal."""
    hasher = _hasher()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def _file_digest(path: Path) -> str:
    files.size_of(path)  # This refuses a pipe, which could not be opened.
    with files.reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, _hasher).hexdigest()


def _header_digest(text: bytes, file_size: int) -> str:
    return digest(b"%d " % file_size, text)


def listed(
    folder: Path, elsewhere: Iterable[str], read_index: Callable[[Path], bytes] = files.read_small
) -> dict[Path, list[str]]:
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
    shards: dict[str, list[str]] = defaultdict(list)
    with files.parsing(index):
        for name, shard in files.read_json(index, dict, read_index)["weight_map"].items():
            shards[shard].append(name)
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


def parse_header(path: Path, text: bytes, size: int) -> Header:
    """Parses a shard's JSON header, and checks that its arrays fit in a file of `size` bytes."""
    if header := header_scan.scan(path, text, size):
        return header
    names, types, begins, ends = [], [], [], []
    with files.parsing(path):
        for name, entry in files.parse_json(text).items():
            if name == header_scan.METADATA:
                continue
            dtype = entry["dtype"]
            if dtype not in DTYPES:
                raise UnsupportedError(
                    f"{path} stores {name} as {dtype}, an encoding that mlx_kimi does not read. "
                    "Use a bfloat16, MXFP4 or MLX-quantized checkpoint."
                )
            shape = tuple(entry["shape"])
            begin, end = entry["data_offsets"]
            valid_shape = all(type(length) is int and length > 0 for length in shape)
            valid_offsets = type(begin) is int and type(end) is int and begin >= 0
            if not valid_shape or not valid_offsets or end - begin != math.prod(shape) * DTYPES[dtype].size:
                raise ValueError(f"the shape {list(shape)} of {name} does not match its bytes")
            names.append(name)
            types.append((dtype, shape))
            begins.append(begin)
            ends.append(end)
        data_start = 8 + len(text)
        if (needed := data_start + max(ends, default=0)) > size:
            raise files.too_short(path, size, needed)
        offsets = data_start + np.array(begins, np.int64)
        files.require_no_overlap(offsets, data_start + np.array(ends, np.int64))
    return Header(path, names, types, np.arange(len(names)), offsets)
