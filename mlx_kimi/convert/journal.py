"""What a conversion has finished, and the bytes that it wrote. An entry is made only once those are on the device."""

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
    file: str
    offset: int
    size: int
    crc32: int

    def is_intact(self, folder: Path) -> bool:
        """As read from the device, not from the file cache."""
        path, crc = folder / self.file, 0
        if not self.is_there(folder):
            return False
        if sys.platform == "linux":  # on macOS, it was written past the cache
            with files.reading(path), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for block in hashes.blocks(Extent(path, self.offset, self.size)):
            crc = zlib.crc32(block.data, crc)
        return crc == self.crc32

    def is_there(self, folder: Path) -> bool:
        return (folder / self.file).is_file() and (folder / self.file).stat().st_size >= self.offset + self.size


def write_piece(path: Path, offset: int, chunks: Iterable[bytes | np.ndarray], draft: bool = False) -> Piece:
    """Flushed to the device."""
    end, crc = offset, 0
    with durable.writing(path):
        descriptor = os.open(durable.draft_of(path) if draft else path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            files.bypass_mac_cache(descriptor)
            for chunk in chunks:
                data = memoryview(
                    chunk if isinstance(chunk, bytes) else np.ascontiguousarray(chunk).ravel().view("u1").data
                )
                crc = zlib.crc32(data, crc)
                while data:
                    count = os.pwrite(descriptor, data, end)
                    data, end = data[count:], end + count
            durable.flush(descriptor)
        finally:
            os.close(descriptor)
    return Piece(path.name, offset, end - offset, crc)


class Journal:
    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        self.out, self.path = out, out / WORK / "journal.json"
        self.exists = self.path.exists()
        fresh: Any = {"format_version": FORMAT_VERSION, "settings": settings, "source": {}, "steps": {}}
        self._state: dict[str, Any] = files.read_json(self.path) if self.exists else fresh
        with files.parsing(self.path):
            if self._state["format_version"] != FORMAT_VERSION:
                raise ValueError(f"its format_version is {self._state['format_version']!r}")
            self.source: dict[str, str] = self._state["source"]  # fingerprints, by file
            self._steps: dict[str, Any] = self._state["steps"]
            before = self._state["settings"]
            if changed := [name for name in settings if before[name] != settings[name]]:
                listed = ", ".join(f"--{n.replace('_', '-')} was {before[n]}, not {settings[n]}" for n in changed)
                raise InputError(
                    f"{out} was begun with other options: {listed}. Repeat those, or choose another --out."
                )

    def __contains__(self, step: str) -> bool:
        return step in self._steps

    def pieces(self, step: str) -> list[Piece]:
        return [Piece(*piece) for piece in self._steps[step]["pieces"]]

    def error(self, step: str) -> float:
        return self._steps[step]["error"]

    def match_source(self, fingerprints: dict[str, str]) -> None:
        if other := [name for name, value in fingerprints.items() if self.source.setdefault(name, value) != value]:
            raise InputError(
                f"{self.out} was begun from another source: its {other[0]} differs. Give that source, or another --out."
            )

    def record(self, step: str, pieces: list[Piece], error: float) -> None:
        with durable.writing(self.out):
            durable.flush_folder(self.out)
        self._steps[step] = {"pieces": pieces, "error": error}
        self.save()
        self.publish(step)

    def publish(self, step: str) -> None:
        """A bank gets its name after its entry, so a file of that name is always a finished one."""
        for path in {self.out / piece.file for piece in self.pieces(step)}:
            if durable.draft_of(path).exists():
                durable.publish(path)

    def forget(self, step: str) -> None:
        del self._steps[step]

    def save(self) -> None:
        durable.make_folder(self.path.parent)
        durable.write(self.path, durable.as_json(self._state))
