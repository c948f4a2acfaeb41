"""Many runs' state files in one folder, under a cap on their size. The least recently used go first."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from mlx_kimi.engine.prefix_cache import state_file
from mlx_kimi.engine.prefix_cache.cache import Snapshot
from mlx_kimi.engine.runner import Model
from mlx_kimi.errors import Error
from mlx_kimi.utils import durable
from mlx_kimi.utils.units import format_size

_OURS = "[0-9a-f]" * 24 + ".state"  # no other file is ever deleted
_HEADER = 2**17  # bytes, at most


class StateFolder:
    """A state that cannot be read or written costs a warning, and never a reply."""

    def __init__(self, model: Model, folder: Path, cap: int) -> None:
        self._model, self._folder, self._cap = model, folder, cap
        self._known: dict[Path, list[Snapshot]] = {}  # this model's, without their layers
        for path in (paths := list(folder.glob(_OURS))):
            with suppress(Error):
                self._known[path] = state_file.contents(model, path)
        if others := len(paths) - len(self._known):
            why = "are of another model or other settings, or damaged. They go when room is needed"
            warnings.warn(f"{others} of the {len(paths)} states in {folder} {why}.", stacklevel=2)
        with durable.writing(folder):
            for path in folder.glob(durable.draft_of(Path(_OURS)).name):
                path.unlink()
            self._make_room(0)

    def runs(self) -> list[list[int]]:
        return [snapshots[0].keys for snapshots in self._known.values()]

    def restore(self, keys: list[int]) -> None:
        serving = [
            (own.length, path) for path, snapshots in self._known.items() for own in snapshots if own.serves(keys)
        ]
        if serving:
            with self._or_without(path := max(serving)[1]):
                os.utime(path)
                state_file.restore(self._model, path, keys)
                if not state_file.is_usable(self._model, path):  # so that the state that replaces it is saved
                    del self._known[path]

    def save(self, keys: list[int]) -> None:
        model, run = self._model, self._model.snapshots.along(keys)
        if not run:
            return
        keys, lengths = keys[: run[-1].length], {own.length for own in run}
        name = hashlib.sha256(json.dumps(model.identity()).encode() + np.array(keys).tobytes()).hexdigest()[:24]
        size = (
            len(run) * model.plan.footprint.snapshot_bytes
            + model.plan.latent_bytes(len(keys))
            + 8 * len(keys)
            + _HEADER
        )
        if size > self._cap:
            warnings.warn(
                f"A state of {format_size(size)} is larger than the folder's cap, and is not saved.", stacklevel=2
            )
        elif (path := self._folder / f"{name}.state") not in self._known:
            with self._or_without(path), durable.writing(path):
                durable.make_folder(self._folder)
                self._make_room(size)
                state_file.save(model, path, keys)
                for earlier, snapshots in list(self._known.items()):  # of this conversation
                    if snapshots[0].length in lengths and keys[: snapshots[-1].length] == snapshots[0].keys:
                        self._delete(earlier)
                self._known[path] = state_file.contents(model, path)

    def _make_room(self, size: int) -> None:
        for status, path in sorted(
            ((p.stat(), p) for p in self._folder.glob(_OURS)), key=lambda own: -own[0].st_mtime_ns
        ):
            if (size := size + status.st_size) > self._cap:
                self._delete(path)

    def _delete(self, path: Path) -> None:
        self._known.pop(path, None)
        path.unlink(missing_ok=True)

    @contextmanager
    def _or_without(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            self._known.pop(path, None)
            warnings.warn(f"Going on without a saved state: {error}", stacklevel=2)
