"""Parses safetensors headers, and the index that lists a checkpoint's shards.

The safetensors package maps a whole file and gives no offsets, so the header is parsed here.
"""

import hashlib
import math
import re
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
_NUMBERED_SHARD = re.compile(r"model(?:-\d+-of-(\d+))?\.safetensors")
_hasher = partial(hashlib.blake2b, digest_size=16)


def entries(
    folder: Path, known: Mapping[Path, tuple[bytes, int]] | None = None, digests: dict[Path, str] | None = None
) -> TensorTable:
    """Returns the header entries of all of a checkpoint's shards.

    `known` maps shards to their `header_text` results. If it is given, the shards need not be on disk. `digests` is
    filled with digests of the very bytes that were parsed, by file, for `are_unchanged`.
    """
    table = TensorTable.from_headers(_headers(folder, known or {}, {} if digests is None else digests))
    _require_distinct_names(table)
    return table


def _headers(folder: Path, known: Mapping[Path, tuple[bytes, int]], digests: dict[Path, str]) -> Iterator[Header]:
    """Yields each shard's header. The index only names the shards: converters often leave its other contents stale."""

    def read_index(path: Path) -> bytes:
        text = files.read_small(path)
        digests[path] = digest(text)
        return text

    tensor_count = 0
    for path in listed(folder, [path.name for path in known], read_index):
        text, file_size = known[path] if known else header_text(path)
        digests[path] = _header_digest(text, file_size)
        header = parse_header(path, text, file_size)
        tensor_count += len(header.names)
        if tensor_count > files.MAX_VALUES:
            raise CheckpointError(f"With {path}, the model has more than the limit of {files.MAX_VALUES:,} tensors.")
        yield header


def _require_distinct_names(table: TensorTable) -> None:
    names = table.rows["prefix"].astype(np.int64) << 32 | table.rows["suffix"]
    order = names.argsort(kind="stable")
    for first in np.flatnonzero(np.diff(names[order]) == 0)[:1]:
        rows = table.rows[order[first : first + 2]]
        paths = " and ".join(str(table.paths[path]) for path in rows["path"])
        raise CheckpointError(f"{paths} both have {next(iter(table.entries(rows)))}. Remove the one that is stale.")


def are_unchanged(folder: Path, index_digest: str | None, header_digests: Mapping[Path, str]) -> bool:
    """Returns whether `entries` would read the same bytes as when it gave these digests. None stands for no index."""
    if (folder / INDEX).exists():
        same_shards = _file_digest(folder / INDEX) == index_digest
    else:
        same_shards = index_digest is None and listed(folder, ()) == list(header_digests)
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
) -> list[Path]:
    """Returns the shards that the index names.

    Without an index, they are found by file name, in `folder` and among the names in `elsewhere`. So they are if the
    index is another build's: it names files that are not there, and those that are there are a whole set.
    """
    index = folder / INDEX
    found = sorted({*folder.glob(_SHARDS), *(folder / name for name in elsewhere if fnmatch(name, _SHARDS))})
    if not index.exists():
        if not found:
            raise CheckpointError(f"{folder} has no model.safetensors and no {INDEX}. Finish the download.")
        if (count := _stated_count(found)) > len(found):
            raise CheckpointError(f"{folder} has {len(found)} of its {count} shards. Finish the download.")
        return found
    with files.parsing(index):
        names = sorted(set(files.read_json(index, dict, read_index)["weight_map"].values()))
        indexed = [files.inside(folder, name, index) for name in names]
    is_stale = 0 < _stated_count(found) == len(found) and not any(path in found or path.exists() for path in indexed)
    return found if is_stale else indexed


def _stated_count(shards: list[Path]) -> int:
    """Returns the number of shards in the set, if all their names agree on it, and otherwise 0."""
    matches = [_NUMBERED_SHARD.fullmatch(path.name) for path in shards]
    counts = {int(match[1] or 1) if match else 0 for match in matches}
    return counts.pop() if len(counts) == 1 else 0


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
                    "Use a bfloat16, MLX or GGUF build of this model, or make one with mlx_lm.convert."
                )
            shape = tuple(entry["shape"])
            begin, end = entry["data_offsets"]
            if 0 in shape and begin == end:  # It holds no weights.
                continue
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
