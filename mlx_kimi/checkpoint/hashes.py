"""Identifies files, either exactly by the Hub's hash or quickly by a fingerprint of a sample of their bytes."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.ranges import Checkpoint, Checksum, Extent
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.errors import CheckpointError

RECORD = ".download.json"  # the file in which `mlx_kimi.download` records the commit and each file's hash
_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
_PROJECTOR_KEYS = ("vision_config", "media_proc_cfg", "projector")
_BLOCK_BYTES = 2**24
_MAX_UNSAMPLED_BYTES = 2**25  # The fingerprint of a larger file covers only samples of it.
_SAMPLE_COUNT = 256
_SAMPLE_BYTES = 4096


def is_hash(text: object) -> bool:
    """Returns whether `text` is a SHA-256 or SHA-1 digest in hexadecimal."""
    return isinstance(text, str) and _HASH.fullmatch(text) is not None


def hasher(expected: str, size: int) -> Any:
    """Returns a hashlib object that computes the same kind of hash as `expected`, for a file of `size` bytes.

    The Hub gives SHA-256 for large files, and git's blob hash for the others.
    """
    return hashlib.sha256() if len(expected) == 64 else hashlib.sha1(b"blob %d\0" % size)


def blocks(extent: Extent) -> Iterator[np.ndarray]:
    """Yields an extent's bytes in blocks of 16 MiB."""
    for start in range(0, extent.size, _BLOCK_BYTES):
        yield files.read(Extent(extent.path, extent.offset + start, min(_BLOCK_BYTES, extent.size - start)))


def crc32(extent: Extent, start: int = 0) -> int:
    """Returns the CRC-32 of an extent's bytes, continuing from that of the bytes before them."""
    return reduce(lambda crc, block: zlib.crc32(block.data, crc), blocks(extent), start)


def require_checksum(checksum: Checksum, num_read: int = 0, crc_so_far: int = 0) -> None:
    """Raises if the bytes fail their checksum. The first `num_read` are not read again, since their CRC is given."""
    path, offset, size = checksum.extent
    if crc32(Extent(path, offset + num_read, size - num_read), crc_so_far) != checksum.crc32:
        raise CheckpointError(f"{path}: {checksum.what} fails its checksum. {checksum.way_out}")


def matches(path: Path, expected: str, advance: Callable[[int], None]) -> bool:
    """Returns whether a file has the Hub hash `expected`. `advance` is called with the size of each block read."""
    with files.reading(path):
        size = path.stat().st_size
    digest = hasher(expected, size)
    for block in blocks(Extent(path, 0, size)):
        digest.update(block)
        advance(len(block))
    return digest.hexdigest() == expected


def published(folder: Path) -> dict[str, str]:
    """Returns the Hub's hash of each file in `folder` by name, as far as it was recorded locally.

    The hashes come from the records of `mlx_kimi.download` or `hf download`, or from the symlinks of the Hub's cache.
    The parent folder's records count too, because a GGUF build is often a subfolder of the download.
    """
    found: dict[str, Any] = {}
    for root, prefix in ((folder.parent, f"{folder.name}/"), (folder, "")):
        for metadata in (root / ".cache/huggingface/download" / prefix).glob("*.metadata"):
            with suppress(OSError, ValueError, IndexError):
                found[metadata.stem] = metadata.read_text("utf-8").splitlines()[1]
        if (root / RECORD).exists():
            with files.parsing(root / RECORD):
                listed = files.read_json(root / RECORD)["files"].items()
                found |= {name.removeprefix(prefix): file["hash"] for name, file in listed if name.startswith(prefix)}
    links = {path.name: path.readlink() for path in folder.iterdir() if path.is_symlink()}
    found |= {name: target.name for name, target in links.items() if target.parent.name == "blobs"}
    return {name: value for name, value in found.items() if is_hash(value)}


def fingerprint(path: Path) -> str:
    """Returns a quick hash that tells one model's file from another's.

    It reads only samples of a large file, so it cannot be relied on to detect damage.
    """
    size = files.size_of(path)
    samples = [Extent(path, 0, size)]
    if size > _MAX_UNSAMPLED_BYTES:
        last_start = size - _SAMPLE_BYTES
        samples = [Extent(path, last_start * i // (_SAMPLE_COUNT - 1), _SAMPLE_BYTES) for i in range(_SAMPLE_COUNT)]
    digest = hashlib.sha256(b"%d" % size)
    for sample in samples:
        digest.update(files.read(sample).data)
    return digest.hexdigest()[:32]


def of_files(paths: Iterable[Path], *extra: str) -> str:
    """Returns one fingerprint for a set of files, in any order, together with the strings in `extra`."""
    with ThreadPoolExecutor(8) as threads:
        parts = [*extra, *sorted(threads.map(fingerprint, paths))]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def of_model(source: Checkpoint) -> str:
    """Returns a fingerprint of a model's config and weight files, and caches it on `source`. Paths do not affect it."""
    if source.fingerprint is None:
        whole = source
        if source.entry and not is_kimi(
            source.config
        ):  # A projector may be added later, and saved state must stay valid.
            config = {key: value for key, value in source.config.items() if key not in _PROJECTOR_KEYS}
            whole = replace(source, config=config, vision={})
        source.fingerprint = of_files(whole.files(), json.dumps(whole.config, sort_keys=True))
    return source.fingerprint
