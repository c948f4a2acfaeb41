"""The journal that lets an interrupted conversion resume, and the checksummed writes that it records."""

import os
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_kimi.checkpoint import WORK, Extent, files, hashes
from mlx_kimi.errors import InputError
from mlx_kimi.utils import durable

FORMAT_VERSION = 1


class Piece(NamedTuple):
    """A byte range of an output file, with the checksum of what was written there."""

    file: str
    offset: int
    size: int
    crc32: int

    def is_intact(self, folder: Path) -> bool:
        """Whether the range matches its checksum when it is read from the drive itself, and not from the page cache."""
        if not self.exists(folder):
            return False
        path = folder / self.file
        if sys.platform == "linux":  # On macOS the write bypassed the page cache, so there is nothing to evict.
            with files.reading(path), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return hashes.crc32(Extent(path, self.offset, self.size)) == self.crc32

    def exists(self, folder: Path) -> bool:
        """Whether the file is in `folder`, and is long enough to hold the range."""
        return (folder / self.file).is_file() and (folder / self.file).stat().st_size >= self.offset + self.size


def write_piece(path: Path, offset: int, chunks: Iterable[bytes | np.ndarray], temporary: bool = False) -> Piece:
    """Write `chunks` into a file at `offset`, and flush them to the drive.

    With `temporary`, the file has a temporary name until `Journal.publish` renames it to `path`.
    """
    end = offset
    crc = 0
    with durable.writing(path):
        descriptor = os.open(durable.partial_path(path) if temporary else path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            files.bypass_mac_cache(descriptor)
            for chunk in chunks:
                data = memoryview(
                    chunk if isinstance(chunk, bytes) else np.ascontiguousarray(chunk).ravel().view("u1").data
                )
                crc = zlib.crc32(data, crc)
                while data:
                    count = os.pwrite(descriptor, data, end)
                    data = data[count:]
                    end += count
            durable.flush(descriptor)
        finally:
            os.close(descriptor)
    return Piece(path.name, offset, end - offset, crc)


class Journal:
    """The record, kept on disk, of a conversion's settings, its source files and its finished steps.

    A step is recorded only after its output is on the drive. Opening a journal with other settings raises.
    """

    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        self.out = out
        self.path = out / WORK / "journal.json"
        self.exists = self.path.exists()  # whether an earlier run left the journal; saving does not change this
        fresh: Any = {"format_version": FORMAT_VERSION, "settings": settings, "source": {}, "steps": {}}
        self._state: dict[str, Any] = files.read_json(self.path) if self.exists else fresh
        with files.parsing(self.path):
            if self._state["format_version"] != FORMAT_VERSION:
                raise ValueError(f"its format_version is {self._state['format_version']!r}")
            self.fingerprints: dict[str, str] = self._state["source"]  # each source file's fingerprint, by name
            self._steps: dict[str, Any] = self._state["steps"]
            before = self._state["settings"]
            self.trunk_method: int = before.get("trunk_method", 1)
            if changed := [name for name in settings if name != "trunk_method" and before[name] != settings[name]]:
                listed = ", ".join(
                    f"--{name.replace('_', '-')} was {before[name]}, not {settings[name]}" for name in changed
                )
                raise InputError(
                    f"{out} was begun with other options: {listed}. Repeat those, or choose another --out."
                )

    def __contains__(self, step: str) -> bool:
        return step in self._steps

    def pieces(self, step: str) -> list[Piece]:
        """The byte ranges that a finished step wrote."""
        return [Piece(*piece) for piece in self._steps[step]["pieces"]]

    def error(self, step: str) -> float:
        """The relative quantization error of the weights that a finished step wrote."""
        return self._steps[step]["error"]

    def match_source(self, fingerprints: dict[str, str]) -> None:
        """Remember the fingerprints of source files not seen before, and raise if a known file has changed."""
        for name, fingerprint in fingerprints.items():
            if self.fingerprints.setdefault(name, fingerprint) != fingerprint:
                raise InputError(
                    f"{self.out} was begun from another source: its {name} differs. Give that source, or another --out."
                )

    def record(self, step: str, pieces: list[Piece], error: float) -> None:
        """Mark a step as finished, save the journal, and give the step's files their final names."""
        with durable.writing(self.out):
            durable.flush_folder(self.out)
        self._steps[step] = {"pieces": pieces, "error": error}
        self.save()
        self.publish(step)

    def publish(self, step: str) -> None:
        """Rename a recorded step's temporary files. So an experts file that has its final name is always complete."""
        for path in {self.out / piece.file for piece in self.pieces(step)}:
            if durable.partial_path(path).exists():
                durable.publish(path)

    def forget(self, step: str) -> None:
        """Mark a step as unfinished, so that it runs again. This does not save the journal."""
        del self._steps[step]

    def save(self) -> None:
        durable.make_folder(self.path.parent)
        durable.write(self.path, durable.as_json(self._state))
