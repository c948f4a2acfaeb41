"""Telling whether a file is the one it should be: by the Hub's hash of it, or quickly by a sample of its bytes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.ranges import Checkpoint, Extent

RECORD = ".download.json"
_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
_BLOCK = 2**24
_WHOLE_UP_TO, _SAMPLES, _SAMPLE = 2**25, 256, 4096


def is_hash(text: object) -> bool:
    return isinstance(text, str) and _HASH.fullmatch(text) is not None


def hasher(expected: str, size: int) -> Any:
    """The Hub gives SHA-256 for large files, and git's own hash for the others."""
    return hashlib.sha256() if len(expected) == 64 else hashlib.sha1(b"blob %d\0" % size)


def blocks(extent: Extent) -> Iterator[np.ndarray]:
    for start in range(0, extent.size, _BLOCK):
        yield files.read(Extent(extent.path, extent.offset + start, min(_BLOCK, extent.size - start)))


def matches(path: Path, expected: str, advance: Callable[[int], None]) -> bool:
    with files.reading(path):
        size = path.stat().st_size
    digest = hasher(expected, size)
    for block in blocks(Extent(path, 0, size)):
        digest.update(block)
        advance(len(block))
    return digest.hexdigest() == expected


def published(folder: Path) -> dict[str, str]:
    """The Hub's hashes of a folder's files, as our downloader, the Hub's cache or `hf download` left them.

    A GGUF build is often a subfolder of the download.
    """
    found: dict[str, Any] = {}
    for root, prefix in ((folder.parent, f"{folder.name}/"), (folder, "")):
        for note in (root / ".cache/huggingface/download" / prefix).glob("*.metadata"):
            with suppress(OSError, ValueError, IndexError):
                found[note.stem] = note.read_text("utf-8").splitlines()[1]
        if (root / RECORD).exists():
            with files.parsing(root / RECORD):
                listed = files.read_json(root / RECORD)["files"].items()
                found |= {name.removeprefix(prefix): file["hash"] for name, file in listed if name.startswith(prefix)}
    links = {path.name: path.readlink() for path in folder.iterdir() if path.is_symlink()}
    found |= {name: target.name for name, target in links.items() if target.parent.name == "blobs"}
    return {name: value for name, value in found.items() if is_hash(value)}


def fingerprint(path: Path) -> str:
    """Tells one model's file from another's. It reads a large file only in places, so it is no checksum."""
    size = files.size_of(path)
    places = [Extent(path, 0, size)]
    if size > _WHOLE_UP_TO:
        places = [Extent(path, (size - _SAMPLE) * i // (_SAMPLES - 1), _SAMPLE) for i in range(_SAMPLES)]
    digest = hashlib.sha256(b"%d" % size)
    for place in places:
        digest.update(files.read(place).data)
    return digest.hexdigest()[:32]


def of_files(paths: Iterable[Path], *more: str) -> str:
    with ThreadPoolExecutor(8) as threads:
        parts = [*more, *sorted(threads.map(fingerprint, paths))]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def of_model(source: Checkpoint) -> str:
    """A fingerprint of its config and of all its weights' files, wherever they are."""
    source.fingerprint = source.fingerprint or of_files(source.files(), json.dumps(source.config, sort_keys=True))
    return source.fingerprint
