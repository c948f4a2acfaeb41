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
from mlx_kimi.engine.prefix_cache.stored_sequence import StoredSequence, best_match
from mlx_kimi.errors import Error
from mlx_kimi.utils import durable
from mlx_kimi.utils.units import format_size

_NAME_LENGTH = 24
_FILE_PATTERN = "[0-9a-f]" * _NAME_LENGTH + ".state"  # no file with another name is ever deleted
_MAX_HEADER_BYTES = 2**17  # without the entries
_HEADER_BYTES_PER_LAYER = 1024  # at most, for each entry
_MAX_ENTRIES = 8  # in a file, since each is written whole


class StateFolder:
    """A `Store` that deletes its least recently used files when it is full.

    A state that cannot be read or written causes a warning, and never fails a request.
    """

    def __init__(self, model: Model, folder: Path, max_bytes: int) -> None:
        self._model = model
        self._folder = folder
        self._max_bytes = max_bytes
        self._sequences: dict[Path, StoredSequence] = {}  # the one in each of this model's files
        paths = list(folder.glob(_FILE_PATTERN))
        for path in paths:
            with suppress(Error, IndexError):
                self._sequences[path] = StateFile(model, path).sequences()[0]
        if num_unusable := len(paths) - len(self._sequences):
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
        return [sequence.key for sequence in self._sequences.values()]

    def read(self, key: list[int] | None, select: Selector) -> list[Entry]:
        best = None if key is None else best_match(self._sequences.values(), key)
        if best is not None:
            path = next(path for path, sequence in self._sequences.items() if sequence is best)
            file = StateFile(self._model, path)
            with self._warning_on_failure(path):
                os.utime(path)  # marks it as recently used
                if not file.is_usable(best):  # forget it, so that the state that is computed in its place gets saved
                    del self._sequences[path]
                return file.read(key, select)
        return []

    def write(self, entries: list[Entry], next_turn: int | None) -> None:
        plan = self._model.plan
        key = entries[-1].key[: entries[-1].length]
        entry_bytes = plan.footprint.prefix_entry_bytes + _HEADER_BYTES_PER_LAYER * plan.footprint.layers
        shared_bytes = plan.kv_bytes(len(key)) + 8 * len(key) + _MAX_HEADER_BYTES
        count = min(len(entries), _MAX_ENTRIES, (self._max_bytes - shared_bytes) // entry_bytes)
        if count < 1:
            size = format_size(shared_bytes + entry_bytes)
            warnings.warn(f"A state of {size} is larger than the folder's cap, and is not saved.", stacklevel=2)
            return
        best = sorted(entries, key=lambda entry: (entry is not entries[-1], entry is not entries[0], entry.rank))
        entries = [entry for entry in entries if entry in best[:count]]

        digest = hashlib.sha256(json.dumps(self._model.identity()).encode() + np.array(key).tobytes()).hexdigest()
        file = StateFile(self._model, self._folder / f"{digest[:_NAME_LENGTH]}.state")
        if file.path in self._sequences:
            return
        with self._warning_on_failure(file.path), durable.writing(file.path):
            durable.make_folder(self._folder)
            self._make_room(shared_bytes + count * entry_bytes)
            file.write(entries, next_turn)
            (sequence,) = file.sequences()
            self._delete_earlier_turns(sequence)
            self._sequences[file.path] = sequence

    def _delete_earlier_turns(self, new: StoredSequence) -> None:
        """Deletes the files whose sequence a new one supersedes, if that has their shortest entry too."""
        for path, sequence in list(self._sequences.items()):
            if min(sequence.ranks) in new.ranks and sequence.is_superseded_by(new.key, new.next_turn):
                self._delete(path)

    def _make_room(self, size: int) -> None:
        """Deletes the least recently used files until `size` more bytes fit under the cap."""
        statuses = {path: path.stat() for path in self._folder.glob(_FILE_PATTERN)}
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
            size += statuses[path].st_size
            if size > self._max_bytes:
                self._delete(path)

    def _delete(self, path: Path) -> None:
        self._sequences.pop(path, None)
        path.unlink(missing_ok=True)

    @contextmanager
    def _warning_on_failure(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            self._sequences.pop(path, None)
            warnings.warn(f"Going on without a saved state: {error}", stacklevel=2)
