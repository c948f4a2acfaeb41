"""Noticing that a model's file was written to while the model is loaded, before its new bytes become wrong text."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mlx_kimi.checkpoint import files, hashes
from mlx_kimi.errors import CheckpointError

# A file up to this size is hashed, so one that is touched or restored stays usable. For a larger one, a hash would
# take too long, and its size and modification time decide.
_MAX_HASHED_BYTES = 2**24


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """The inode's change time also moves when a file is tagged or linked, so it counts only where a hash can tell."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns if status.st_size <= _MAX_HASHED_BYTES else 0


class FileWatch:
    """Remembers how some files are now. It is safe in any thread."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._hashes: dict[Path, str] = {}
        for path in {part for first in paths for part in files.parts_from(first)}:
            with files.reading(path):
                status = path.stat()
            self._stamps[path] = _stamp(status)
            if status.st_size <= _MAX_HASHED_BYTES:
                self._hashes[path] = hashes.fingerprint(path)

    def require_unchanged(self, paths: Iterable[Path] | None = None) -> None:
        """Raises if one of these files, or with None any file, has changed. Call it after reading, before use."""
        for path in self._stamps if paths is None else paths:
            with files.reading(path), suppress(FileNotFoundError):  # One that is moved while it is open is still sound.
                stamp = _stamp(path.stat())
                if stamp == self._stamps.get(path, stamp):
                    continue
                if path not in self._hashes or hashes.fingerprint(path) != self._hashes[path]:
                    raise CheckpointError(
                        f"{path} has changed since the model was loaded. Let whatever writes it finish, then load the "
                        "model again."
                    )
                self._stamps[path] = stamp
