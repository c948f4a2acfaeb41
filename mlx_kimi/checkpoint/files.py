"""Low-level reads of a model's files, with errors that name the file. Nothing here writes."""

import fcntl
import json
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlx_kimi.checkpoint.ranges import Extent
from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import MiB, round_up

REDOWNLOAD = "Download or copy it again."  # the advice that ends an error about a damaged file
# The advice about files that are each sound, but do not fit together. Downloading them again would change nothing.
MISMATCH = "Check that the config and all the weights are from one build, or choose another build."
LEDGER = ".reclaimed"  # the file that lists the shards that `convert --reclaim` has deleted
_LFS_POINTER = b"version https://git-lfs"
MAX_TEXT_BYTES = 2**28  # the size limit for a file that is read whole; K3's safetensors index is 60 MB
MAX_VALUES = 2**21  # the limit on values in a JSON file; K3's safetensors index has 497,220
MAX_JSON_DEPTH = 64  # the limit on nesting depth in a JSON file
MAX_READ_BYTES = 2**26  # the limit on bytes per system call, because a read cannot be interrupted
_MAX_NAME_BYTES = 255
_F_NOCACHE = 48
# Apple silicon's page size. I/O bypasses the file cache only if both the file offset and the buffer are aligned to it.
PAGE = 16384
_READ_THREADS = 4  # A Mac's SSD needs several reads in flight to reach its full speed.
_CHUNK_BYTES = MiB
_CONTAINERS = frozenset((dict, list))
_UNCOUNTED_BYTES = bytes(set(range(256)) - set(b",[{"))  # the bytes that do not announce a value in JSON
OnFault = Callable[[CheckpointError], None]


class RawPart(PosixPath):
    """The path of one slice of a file that was cut into parts. An extent past its end continues in `following`."""

    size = 0
    following: "RawPart | None" = None


def joined(paths: list[Path]) -> Path:
    """Links the parts of a cut-up file and returns the first, whose path then stands for the whole file."""
    parts = [RawPart(path) for path in paths]
    for part, following in pairwise(parts):
        part.size = size_of(part)
        part.following = following
    return parts[0]


def parts_from(path: Path) -> list[Path]:
    """Returns `path` and, if it is a part of a cut-up file, all the parts after it."""
    following = getattr(path, "following", None)
    return [path, *parts_from(following)] if following else [path]


def pieces(extent: Extent) -> list[Extent]:
    """Splits an extent at the boundaries between a cut-up file's parts, so that each piece lies in one real file."""
    path, offset, size = extent
    found = []
    while isinstance(path, RawPart) and path.following and offset + size > path.size:
        in_this_part = max(0, path.size - offset)
        if in_this_part:
            found.append(Extent(path, offset, in_this_part))
        offset += in_this_part - path.size
        size -= in_this_part
        path = path.following
    return [*found, Extent(path, offset, size)]


def located(extent: Extent) -> Extent:
    """Returns the same byte range of a cut-up file, addressed from the part in which the range starts."""
    return pieces(extent)[0]._replace(size=extent.size)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an OSError raised in the block into a CheckpointError that names `path`."""
    try:
        yield
    except FileNotFoundError as error:
        if path.name != LEDGER and path.name in reclaimed(path.parent):
            raise CheckpointError(
                f"{path} was consumed by an earlier conversion with --reclaim on. Use or continue that conversion, "
                "or download the shard again."
            ) from error
        raise CheckpointError(f"{path} is missing. Finish the download, or reconnect its drive.") from error
    except OSError as error:
        reason = error.strerror or error
        raise CheckpointError(f"Cannot read {path}: {reason}. Check the file and its drive.") from error


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns the errors that malformed contents cause, such as KeyError, into a CheckpointError that names `path`."""
    try:
        yield
    except InputError:  # This is a ValueError too, but the file is not at fault.
        raise
    except KeyError as error:
        raise CheckpointError(f"{path} lacks the entry {error}. {REDOWNLOAD}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"{path} is malformed ({error}). {REDOWNLOAD}") from error


def fail(error: CheckpointError) -> None:
    raise error


@contextmanager
def reporting(on_fault: OnFault) -> Iterator[None]:
    """Gives a `CheckpointError` in the block to `on_fault`. Unless that is `fail`, work goes on after the block."""
    try:
        yield
    except CheckpointError as error:
        for fault in (error, *error.others):
            on_fault(fault)


def inside(folder: Path, name: str, listed_in: Path) -> Path:
    """Returns `folder / name` for a file name taken from the index or manifest `listed_in`.

    A name that leads out of the folder is refused. The file itself may be a symlink, as it is in the Hub's cache.
    """
    encoded = name.encode(errors="replace")
    if name in ("", ".") or "\0" in name or encoded.decode() != name or len(encoded) > _MAX_NAME_BYTES:
        raise CheckpointError(f"{listed_in} names {name!r:.300}, which cannot be a file. {REDOWNLOAD}")
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise CheckpointError(f"{listed_in} names {name!r}, which is outside the model's folder. {REDOWNLOAD}")
    return folder / name


def require_no_overlap(starts: ArrayLike, ends: ArrayLike) -> None:
    """Raises ValueError if any two byte ranges of one file overlap. Call it within `parsing`, which names the file."""
    later_starts = np.sort(starts)[1:]
    overlaps = later_starts[later_starts < np.sort(ends)[:-1]]
    if len(overlaps):
        raise ValueError(f"two of its tensors overlap at byte {overlaps[0]:,}")


def size_of(path: Path) -> int:
    """Returns a file's size. Raises if the file is missing, is not a regular file or is only a Git LFS pointer."""
    with reading(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block for ever.
            raise OSError("it is not a regular file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return status.st_size


def too_short(path: Path, size: int, needed: int) -> CheckpointError:
    """Returns the error to raise for a truncated file."""
    return CheckpointError(f"{path} is too short: it has {size:,} bytes and needs {needed:,}. {REDOWNLOAD}")


def read_small(path: Path) -> bytes:
    """Reads a whole file, refusing one that is larger than `MAX_TEXT_BYTES`."""
    if size_of(path) > MAX_TEXT_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. {REDOWNLOAD}")
    with reading(path):
        return path.read_bytes()


def require_few_values(data: bytes) -> None:
    """Raises ValueError if JSON has more than `MAX_VALUES` values, without parsing it."""
    if len(data) > MAX_VALUES and len(data.translate(None, _UNCOUNTED_BYTES)) > MAX_VALUES:
        raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values")


def parse_json(data: bytes) -> Any:
    """Parses untrusted JSON, within limits on the number of values and on nesting depth.

    It takes bytes, so that byte-order marks are understood. Values are counted before parsing, since each takes memory.
    """
    require_few_values(data)
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    del data  # This takes 60 MB off the peak for K3's index.
    with suppress(RecursionError):
        value = json.JSONDecoder().decode(text)
        level = [value] if type(value) in _CONTAINERS else []  # the dicts and lists at the current depth
        for _ in range(MAX_JSON_DEPTH + 1):
            contents = (parent.values() if type(parent) is dict else parent for parent in level)
            level = [child for children in contents for child in children if type(child) in _CONTAINERS]
            if not level:
                return value
    raise ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def read_json(path: Path, kind: type = dict, read_bytes: Callable[[Path], bytes] = read_small) -> Any:
    """Reads a JSON file whose top-level value must be of the type `kind`."""
    with parsing(path):
        value = parse_json(read_bytes(path))
        if not isinstance(value, kind):
            raise TypeError(f"it holds a JSON {type(value).__name__}")
    return value


def reclaimed(folder: Path) -> set[str]:
    """Returns the names of the shards that `convert --reclaim` has deleted from `folder`."""
    if not (folder / LEDGER).exists():
        return set()
    lines = read_small(folder / LEDGER).decode(errors="replace").splitlines()
    return {line for line in lines if line and not line.startswith("#")}


def bypass_mac_cache(descriptor: int) -> None:
    """Turns off macOS's file cache for an open file, since it would compete with the expert cache for memory."""
    if sys.platform == "darwin":
        with suppress(OSError):  # Some filesystems support cached reads only.
            fcntl.fcntl(descriptor, _F_NOCACHE, 1)


def open_file(path: Path) -> int:
    """Opens a file for reading, uncached on macOS, and returns its descriptor."""
    descriptor = os.open(path, os.O_RDONLY)
    bypass_mac_cache(descriptor)
    return descriptor


def pread(descriptor: int, extent: Extent, into: np.ndarray) -> None:
    """Reads an extent into the start of `into`, and raises if the file ends first.

    `into` may be longer than the extent, to round an uncached read up to whole blocks. More bytes may then be read.
    """
    done = 0
    while done < extent.size:
        count = os.preadv(descriptor, [into[done : done + MAX_READ_BYTES].data], extent.offset + done)
        if count == 0:
            raise too_short(extent.path, os.fstat(descriptor).st_size, extent.offset + extent.size)
        done += count


def aligned_buffer(size: int) -> np.ndarray:
    """Returns an uninitialized byte buffer that starts on a page boundary."""
    padded = np.empty(size + PAGE, np.uint8)
    start = -memory.address(padded) % PAGE
    return padded[start : start + size]


def read(extent: Extent, into: np.ndarray | None = None) -> np.ndarray:
    """Returns an extent's bytes, in `into` if that is given. On macOS the read bypasses the file cache."""
    into = np.empty(extent.size, np.uint8) if into is None else into
    done = 0
    for piece in pieces(extent):
        with reading(piece.path):
            descriptor = open_file(piece.path)
            try:
                _read_aligned(descriptor, piece, into[done : done + piece.size])
            finally:
                os.close(descriptor)
        done += piece.size
    return into


def _read_aligned(descriptor: int, extent: Extent, into: np.ndarray) -> None:
    """Reads an extent in whole pages through aligned buffers, on several threads if it is large.

    F_NOCACHE alone is not enough: macOS sends a misaligned read through its file cache, with no read-ahead.
    """
    path, offset, size = extent
    starts = range(offset - offset % PAGE, offset + size, _CHUNK_BYTES) if size else range(0)
    stop = threading.Event()

    def read_chunks(chunk_starts: range) -> None:
        buffer = aligned_buffer(min(_CHUNK_BYTES, round_up(size, PAGE) + PAGE))
        for start in chunk_starts:
            if stop.is_set():
                return
            first = max(start, offset)
            end = min(start + _CHUNK_BYTES, offset + size)
            pread(descriptor, Extent(path, start, end - start), buffer[: round_up(end - start, PAGE)])
            into[first - offset : end - offset] = buffer[first - start : end - start]

    if len(starts) <= 2:
        read_chunks(starts)
        return
    with ThreadPoolExecutor(_READ_THREADS, "mlx_kimi file reader") as threads:
        try:
            list(threads.map(read_chunks, [starts[first::_READ_THREADS] for first in range(_READ_THREADS)]))
        finally:
            stop.set()  # After an interrupt or an error, each thread then finishes one chunk at most.


def is_blank(extent: Extent) -> bool:
    """Returns whether an extent is zeros at its start, middle and end, like space that a downloader has reserved."""
    size = min(extent.size, 4096)
    starts = (extent.offset + (extent.size - size) * i // 2 for i in range(3))
    return not any(read(Extent(extent.path, start, size)).any() for start in starts)
