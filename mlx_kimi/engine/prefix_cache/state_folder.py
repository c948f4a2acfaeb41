"""`StateFolder`: the state files of many sequences in one folder, under a cap on their total size."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from mlx_kimi.engine.model import Model
from mlx_kimi.engine.prefix_cache.cache import Selector
from mlx_kimi.engine.prefix_cache.entry import Entry
from mlx_kimi.engine.prefix_cache.state_file import StateFile
from mlx_kimi.errors import Error
from mlx_kimi.utils import durable
from mlx_kimi.utils.units import format_size

_NAME_LENGTH = 24
_FILE_PATTERN = "[0-9a-f]" * _NAME_LENGTH + ".state"  # no file with another name is ever deleted
_MAX_HEADER_BYTES = 2**17


class StateFolder:
    """A `Store` that deletes its least recently used files when it is full.

    A state that cannot be read or written causes a warning, and never fails a request.
    """

    def __init__(self, model: Model, folder: Path, max_bytes: int) -> None:
        self._model = model
        self._folder = folder
        self._max_bytes = max_bytes
        self._headers: dict[Path, list[Entry]] = {}  # the entries in each of this model's files, without their layers
        paths = list(folder.glob(_FILE_PATTERN))
        for path in paths:
            with suppress(Error):
                self._headers[path] = StateFile(model, path).headers()
        if num_unusable := len(paths) - len(self._headers):
            warnings.warn(
                f"{num_unusable} of the {len(paths)} states in {folder} are of another model or other settings, or "
                "damaged. They are deleted when room is needed.",
                stacklevel=2,
            )
        with durable.writing(folder):
            for unfinished in folder.glob(durable.partial_path(Path(_FILE_PATTERN)).name):
                unfinished.unlink()
            self._make_room(0)

    def cache_keys(self) -> list[list[int]]:
        """Returns the cache key of each stored sequence."""
        return [entries[0].key for entries in self._headers.values()]

    def read(self, key: list[int] | None, select: Selector) -> list[Entry]:
        matches = [
            (entry.length, path)
            for path, entries in self._headers.items()
            for entry in entries
            if key is not None and entry.can_continue(key)
        ]
        if matches:
            _, path = max(matches)
            file = StateFile(self._model, path)
            with self._warning_on_failure(path):
                os.utime(path)  # marks it as recently used
                if not file.is_usable():  # forget it, so that the state that is computed in its place gets saved
                    del self._headers[path]
                return file.read(key, select)
        return []

    def write(self, entries: list[Entry]) -> None:
        plan = self._model.plan
        key = entries[-1].key[: entries[-1].length]
        size = len(entries) * plan.footprint.prefix_entry_bytes + plan.kv_bytes(len(key))
        size += 8 * len(key) + _MAX_HEADER_BYTES
        if size > self._max_bytes:
            message = f"A state of {format_size(size)} is larger than the folder's cap, and is not saved."
            warnings.warn(message, stacklevel=2)
            return
        digest = hashlib.sha256(json.dumps(self._model.identity()).encode() + np.array(key).tobytes()).hexdigest()
        file = StateFile(self._model, self._folder / f"{digest[:_NAME_LENGTH]}.state")
        if file.path in self._headers:
            return
        with self._warning_on_failure(file.path), durable.writing(file.path):
            durable.make_folder(self._folder)
            self._make_room(size)
            file.write(entries)
            self._delete_earlier_turns(key, {entry.length for entry in entries})
            self._headers[file.path] = file.headers()

    def _delete_earlier_turns(self, key: list[int], saved_lengths: set[int]) -> None:
        """Deletes the files whose sequence `key` continues, if the new file has their shortest entry too."""
        for path, entries in list(self._headers.items()):
            if entries[0].length in saved_lengths and entries[-1].is_prefix_of(key):
                self._delete(path)

    def _make_room(self, size: int) -> None:
        """Deletes the least recently used files until `size` more bytes fit under the cap."""
        statuses = {path: path.stat() for path in self._folder.glob(_FILE_PATTERN)}
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
            size += statuses[path].st_size
            if size > self._max_bytes:
                self._delete(path)

    def _delete(self, path: Path) -> None:
        self._headers.pop(path, None)
        path.unlink(missing_ok=True)

    @contextmanager
    def _warning_on_failure(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            self._headers.pop(path, None)
            warnings.warn(f"Going on without a saved state: {error}", stacklevel=2)
