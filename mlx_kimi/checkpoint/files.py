"""Reading a model's files, with failures that name the file. Nothing here writes."""

import fcntl
import json
import os
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise, takewhile
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import numpy as np

from mlx_kimi.checkpoint.ranges import Extent
from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import MiB, round_up

AGAIN = "Download or copy it again."
LEDGER = ".reclaimed"  # names the shards that a conversion has deleted
_LFS_POINTER = b"version https://git-lfs"
LARGEST_TEXT = 2**28  # K3's index is 60 MB
MAX_VALUES, DEEPEST = 2**21, 64  # in a JSON file. That index has 497,220
_LARGEST_READ = 2**26  # a read cannot be interrupted
_F_NOCACHE = 48
PAGE = 16384  # Apple's. Reads and writes bypass the file cache only where both the file and the memory are aligned
_READ_THREADS = 4  # reads in flight, which a Mac's SSD needs to reach its speed
_CHUNK = MiB


class RawPart(PosixPath):
    """One of the slices of a file that was cut up. An extent that passes its end goes on in the next."""

    size = 0
    following: "RawPart | None" = None


def joined(paths: list[Path]) -> Path:
    """The first of them, standing for all."""
    parts = [RawPart(path) for path in paths]
    for part, following in pairwise(parts):
        part.size, part.following = size_of(part), following
    return parts[0]


def parts_from(path: Path) -> list[Path]:
    following = getattr(path, "following", None)
    return [path, *parts_from(following)] if following else [path]


def pieces(extent: Extent) -> list[Extent]:
    """Each within one file."""
    (path, offset, size), found = extent, []
    while isinstance(path, RawPart) and path.following and offset + size > path.size:
        if here := max(0, path.size - offset):
            found.append(Extent(path, offset, here))
        path, offset, size = path.following, offset + here - path.size, size - here
    return [*found, Extent(path, offset, size)]


def located(extent: Extent) -> Extent:
    """The same bytes, counted from the part that they start in."""
    return pieces(extent)[0]._replace(size=extent.size)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the system's errors about `path` into ours."""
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
    """Turns what a missing key or a wrong type in the file's JSON raises into an error that names the file."""
    try:
        yield
    except InputError:  # a ValueError, but no fault of the file's
        raise
    except KeyError as error:
        raise CheckpointError(f"{path} lacks the entry {error}. {AGAIN}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"{path} is malformed ({error}). {AGAIN}") from error


def inside(folder: Path, name: str, listed_in: Path) -> Path:
    """The file that an index or a manifest names. It may be a link, as in the Hub's cache, but no way out."""
    if name in ("", ".") or "\0" in name or name.encode(errors="replace").decode() != name:
        raise CheckpointError(f"{listed_in} names {name!r}, which cannot be a file. {AGAIN}")
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise CheckpointError(f"{listed_in} names {name!r}, which is outside the model's folder. {AGAIN}")
    return folder / name


def require_apart(extents: Iterable[Extent]) -> None:
    """Of one file. Call it within `parsing`."""
    for before, after in pairwise(sorted((offset, offset + size) for _, offset, size in extents)):
        if after[0] < before[1]:
            raise ValueError(f"two of its tensors overlap at byte {after[0]:,}")


def size_of(path: Path) -> int:
    """The size of a file that has real content."""
    with reading(path):
        if not stat.S_ISREG((status := path.stat()).st_mode):  # opening a pipe would never end
            raise OSError("it is not a regular file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return status.st_size


def too_short(path: Path, size: int, needed: int) -> CheckpointError:
    return CheckpointError(f"{path} is too short: it has {size:,} bytes and needs {needed:,}. {AGAIN}")


def read_small(path: Path) -> bytes:
    if size_of(path) > LARGEST_TEXT:
        raise CheckpointError(f"{path} is larger than the limit of {LARGEST_TEXT:,} bytes. {AGAIN}")
    with reading(path):
        return path.read_bytes()


def parse_json(data: bytes) -> Any:
    """From bytes, so that byte-order marks are understood. Values are counted first: each takes memory to parse."""
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values")
    with suppress(RecursionError):
        level = [value := json.loads(data)]
        for _ in range(DEEPEST + 1):
            inside = (own.values() if type(own) is dict else own for own in level if type(own) in (dict, list))
            if not (level := [item for items in inside for item in items if type(item) in (dict, list)]):
                return value
    raise ValueError(f"it is nested deeper than the limit of {DEEPEST} levels")


def read_json(path: Path, kind: type = dict) -> Any:
    with parsing(path):
        value = parse_json(read_small(path))
        if not isinstance(value, kind):
            raise TypeError(f"it holds a JSON {type(value).__name__}")
    return value


def reclaimed(folder: Path) -> set[str]:
    lines = read_small(folder / LEDGER).decode(errors="replace").splitlines() if (folder / LEDGER).exists() else []
    return {line for line in lines if line and not line.startswith("#")}


def bypass_mac_cache(descriptor: int) -> None:
    """macOS's file cache would compete with our own for memory."""
    if sys.platform == "darwin":
        with suppress(OSError):  # this filesystem has cached reads only
            fcntl.fcntl(descriptor, _F_NOCACHE, 1)


def open_file(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    bypass_mac_cache(descriptor)
    return descriptor


def pread(descriptor: int, extent: Extent, into: np.ndarray) -> None:
    """Reads at least the extent. `into` may be longer, to round an uncached read up to whole blocks."""
    done = 0
    while done < extent.size:
        count = os.preadv(descriptor, [into[done : done + _LARGEST_READ].data], extent.offset + done)
        if count == 0:
            raise too_short(extent.path, os.fstat(descriptor).st_size, extent.offset + extent.size)
        done += count


def aligned_buffer(size: int) -> np.ndarray:
    room = np.empty(size + PAGE, np.uint8)
    return room[-memory.address(room) % PAGE :][:size]


def read(extent: Extent, into: np.ndarray | None = None) -> np.ndarray:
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
    """In whole pages, through aligned buffers, and on several threads if it is large.

    F_NOCACHE alone is not enough: macOS sends a misaligned read through its file cache, with no read-ahead.
    """
    path, offset, size = extent
    starts, stop = range(offset - offset % PAGE, offset + size, _CHUNK) if size else range(0), threading.Event()

    def read_chunks(share: range) -> None:
        buffer = aligned_buffer(min(_CHUNK, round_up(size, PAGE) + PAGE))
        for start in takewhile(lambda _: not stop.is_set(), share):
            first, end = max(start, offset), min(start + _CHUNK, offset + size)
            pread(descriptor, Extent(path, start, end - start), buffer[: round_up(end - start, PAGE)])
            into[first - offset : end - offset] = buffer[first - start : end - start]

    if len(starts) <= 2:
        read_chunks(starts)
        return
    with ThreadPoolExecutor(_READ_THREADS, "mlx_kimi file reader") as threads:
        try:
            list(threads.map(read_chunks, [starts[first::_READ_THREADS] for first in range(_READ_THREADS)]))
        finally:
            stop.set()  # so that an interrupt or an error waits for one chunk at most


def is_blank(extent: Extent) -> bool:
    """At its start, middle and end. Downloaders reserve space as zeros."""
    size = min(extent.size, 4096)
    starts = (extent.offset + (extent.size - size) * i // 2 for i in range(3))
    return not any(read(Extent(extent.path, start, size)).any() for start in starts)
