"""Writing files so that a kill or a power cut leaves either the old state or the new."""

import errno
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from mlx_kimi.errors import InputError, WriteError

_F_FULLFSYNC = 51
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.ENOLCK)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's errors about `path` into ours."""
    try:
        yield
    except OSError as error:
        way_out = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the folder and its drive"
        raise WriteError(f"Cannot write {path}: {error.strerror or error}. {way_out}, then try again.") from error


def check_place(path: Path) -> None:
    with writing(path):
        if (path.exists() and not path.is_file()) or not path.parent.is_dir():
            raise InputError(f"{path} cannot be a file: give a name in a folder that exists.")


def flush(descriptor: int) -> None:
    """To the device itself. On macOS, fsync stops at the drive's own cache."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, _F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)


def flush_folder(folder: Path) -> None:
    """Makes the names in it last."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    with writing(folder):
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            flush_folder(folder.parent)


def draft_of(path: Path) -> Path:
    """Where a file is until it is whole. The name is fixed, so that the next try reuses what a kill left."""
    return path.with_name(f"{path.name}.part")


def publish(path: Path) -> None:
    """Gives a flushed draft its real name."""
    with writing(path):
        draft_of(path).replace(path)
        flush_folder(path.parent)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    with writing(path):
        try:
            with open(draft_of(path), "wb", opener=partial(os.open, mode=mode)) as file:
                yield file
                file.flush()
                flush(file.fileno())
            publish(path)
        except BaseException:
            with suppress(OSError):
                draft_of(path).unlink()
            raise


def write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=1, sort_keys=True).encode() + b"\n"


def take_lock(descriptor: int) -> bool:
    """False if another process has it. Some network drives have no locks, and there everyone gets one."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EBADF):  # which is NFS's answer for a folder
            raise
    return True


@contextmanager
def locked(folder: Path, work: str) -> Iterator[None]:
    """One process at a time. The lock is on the folder itself, so it ends with its holder and leaves no file."""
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
    """Makes and locks a folder. A new one that stays empty, as after a refusal, is taken away again."""
    new = not folder.exists()
    make_folder(folder)
    with locked(folder, work):
        try:
            yield
        finally:
            with suppress(OSError):
                if new:
                    folder.rmdir()
