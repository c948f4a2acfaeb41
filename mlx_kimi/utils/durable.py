"""Crash-safe file writes: a kill or a power cut leaves either the old file or the complete new one."""

import errno
import fcntl
import json
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mlx_kimi.errors import InputError, WriteError

FULL = (errno.ENOSPC, errno.EDQUOT)  # the errors of a drive that has no room
_F_FULLFSYNC = 51
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.ENOLCK)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError raised in the block into a WriteError that names `path`."""
    try:
        yield
    except OSError as error:
        way_out = "Free some space" if error.errno in FULL else "Check the folder and its drive"
        raise WriteError(f"Cannot write {path}: {error.strerror or error}. {way_out}, then try again.") from error


def check_output_path(path: Path) -> None:
    """Raises unless `path` can be an output file: its folder must exist, and it must be a regular file or absent."""
    with writing(path):
        if (path.exists() and not path.is_file()) or not path.parent.is_dir():
            raise InputError(f"{path} cannot be a file: give a name in a folder that exists.")


def flush(descriptor: int) -> None:
    """Flushes an open file all the way to the storage device.

    macOS needs F_FULLFSYNC for that, because its fsync stops at the drive's cache.
    """
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, _F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)


def flush_folder(folder: Path) -> None:
    """Flushes a folder's entries to disk, so that files created or renamed in it survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Creates a folder and its parents if they are missing, and flushes the new entry to disk."""
    with writing(folder):
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            flush_folder(folder.parent)


def partial_path(path: Path) -> Path:
    """Returns the temporary path (the "draft") at which `path` is written until it is complete.

    The name is fixed, so that the next attempt reuses what a killed process left.
    """
    return path.with_name(f"{path.name}.part")


def publish(path: Path) -> None:
    """Renames the draft of `path` to `path`. The caller must have flushed the draft."""
    with writing(path):
        partial_path(path).replace(path)
        flush_folder(path.parent)


class Draft(NamedTuple):
    """An empty temporary file, which is to replace `target`."""

    target: Path
    path: Path
    file: BinaryIO
    is_locked: bool  # whether other writers of the target are waiting. It is False only on a drive that has no locks

    def publish(self) -> None:
        self.file.flush()
        flush(self.file.fileno())
        self.path.replace(self.target)
        flush_folder(self.target.parent)


@contextmanager
def drafting(path: Path, mode: int = 0o666) -> Iterator[Draft]:
    """Waits for the other threads and processes that write `path`, and yields its draft. An unpublished one is deleted.

    The lock is on the draft, so it ends with the process that holds it. Without locks, each writer has its own draft.
    """
    shared = partial_path(path)
    private = partial_path(path.with_name(f".{secrets.token_hex(8)}"))

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags & ~os.O_TRUNC, mode)  # Another writer may be filling the file.

    def clean_up() -> None:
        with suppress(OSError):
            private.unlink()
        with suppress(OSError), shared.open("r+b") as file:
            if take_lock(file.fileno()) and _is_at(file, shared):  # or else it is the next writer's by now
                shared.unlink()

    with writing(path):
        try:
            with ExitStack() as stack:
                while True:
                    file = stack.enter_context(open(shared, "wb", opener=opener))
                    if not _wait_for_lock(file.fileno()):
                        yield Draft(path, private, stack.enter_context(open(private, "xb", opener=opener)), False)
                        break
                    if _is_at(file, shared):
                        file.truncate(0)
                        yield Draft(path, shared, file, True)
                        break
                    stack.close()  # The writer before this one has published that draft, or deleted it.
            clean_up()
        except BaseException:  # not `finally`, since an interrupt may come during the first `clean_up`
            clean_up()
            raise


def _wait_for_lock(descriptor: int) -> bool:
    """Takes an exclusive lock on an open file. Returns False if its drive has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _is_at(file: BinaryIO, path: Path) -> bool:
    """Whether an open file still has this name."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yields a temporary file that atomically replaces `path` when the block ends. An error discards the file.

    Several writers of one path take turns, and the last one's file stays.
    """
    with drafting(path, mode) as draft:
        yield draft.file
        draft.publish()


def write(path: Path, data: bytes) -> None:
    """Atomically replaces the contents of `path` with `data`."""
    with replacing(path) as file:
        file.write(data)


def as_json(value: object) -> bytes:
    """Serializes `value` as indented JSON with sorted keys, so that equal values give equal bytes."""
    return json.dumps(value, indent=1, sort_keys=True).encode() + b"\n"


def take_lock(descriptor: int) -> bool:
    """Takes an exclusive lock on an open file without waiting. Returns False if another process holds the lock.

    Some network drives have no locks. There it always returns True.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EBADF):  # NFS answers EBADF when asked to lock a folder.
            raise
    return True


@contextmanager
def locked(folder: Path, work: str) -> Iterator[None]:
    """Locks a folder against other processes, or raises if it is in use. `work` is a verb phrase for that error.

    The lock is on the folder itself, so it ends with the process that holds it and leaves no file behind.
    """
    with writing(folder):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        with writing(folder):
            if not take_lock(descriptor):
                raise WriteError(f"Another process is already using {folder}. Let it end before you {work}.")
        yield
    finally:
        os.close(descriptor)


@contextmanager
def working_in(folder: Path, work: str) -> Iterator[None]:
    """Creates and locks an output folder. A newly created folder that stays empty, as after an error, is removed."""
    created = not folder.exists()
    make_folder(folder)
    with locked(folder, work):
        try:
            yield
        finally:
            with suppress(OSError):
                if created:
                    folder.rmdir()
