"""Copies of a model's experts: a mirror on another drive, or the share of one of several Macs.

A copy has the model's file names and offsets. One that `mlx_kimi.mirror` made has holes for the experts that it lacks,
and a manifest that lists the others. Any other folder is taken to have all the experts of the files that it has.
"""

import warnings
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_kimi.checkpoint import files, hashes
from mlx_kimi.checkpoint.ranges import Bank, Checkpoint, Extent, Record, Share
from mlx_kimi.checkpoint.waste_bank import HEADER
from mlx_kimi.errors import CheckpointError, InputError, UnsupportedError

MANIFEST = "mirror.json"
FORMAT_VERSION = 1
Checksums = dict[int, dict[int, int]]  # by layer and expert


class Manifest(NamedTuple):
    model: str  # the fingerprint of the whole
    experts: str  # and of its experts' files, which is all that a mirror depends on
    share: Share | None
    finished: bool
    checksums: Checksums

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        if not (path := folder / MANIFEST).exists():
            return None
        stored = files.read_json(path)
        if (version := stored.get("format_version")) != FORMAT_VERSION:
            raise UnsupportedError(f"{path} has format_version {version!r}. Upgrade mlx_kimi to read it.")
        with files.parsing(path):
            layers = {int(n): {int(e): int(crc) for e, crc in own.items()} for n, own in stored["checksums"].items()}
            rank, count = map(int, stored["share"] or (0, 0))
            return cls(
                str(stored["model"]),
                str(stored["experts"]),
                Share(rank, count) if count else None,
                bool(stored["finished"]),
                layers,
            )


def share_in(folder: Path) -> Manifest | None:
    """For a folder that is given as the model. None if it is a whole one."""
    if (manifest := Manifest.read(folder)) is None:
        return None
    if manifest.share is None:
        raise InputError(f"{folder} is a mirror, which has experts only. Give it as --mirror, beside its model.")
    if not manifest.finished:
        raise CheckpointError(f"The share in {folder} is unfinished. Run its mirror command again.")
    return manifest


def experts_fingerprint(source: Checkpoint) -> str:
    own = Manifest.read(source.folder) if source.share else None
    return own.experts if own else hashes.of_files(source.expert_files())


def checksum(data: Iterable[np.ndarray]) -> int:
    total = 0
    for read in data:
        total = zlib.crc32(read.data, total)
    return total


def place_in(folder: Path, source: Checkpoint, path: Path) -> Path:
    return folder / (path.relative_to(source.folder) if path.is_relative_to(source.folder) else path.name)


@dataclass
class MirrorBank(Bank):
    original: Bank
    places: Mapping[Path, Path]  # of the original's files
    sizes: Mapping[Path, int]  # of those places
    checksums: Mapping[int, int] | None

    def holds(self, expert: int) -> bool:
        return (self.checksums is None or expert in self.checksums) and all(
            offset + size <= self.sizes.get(path, 0) for path, offset, size in self.original.record(expert).reads
        )

    def record(self, expert: int) -> Record:
        record = self.original.record(expert)
        return record._replace(reads=tuple(read._replace(path=self.places[read.path]) for read in record.reads))

    def extent(self) -> tuple[int, int]:
        return self.original.extent()

    def check(self, expert: int, data: list[np.ndarray], _: bool) -> None:
        """Always by checksum, where there is one: external drives have been seen to return zeros without an error."""
        try:
            self.original.check(expert, data, self.checksums is None)
            sound = self.checksums is None or checksum(data) == self.checksums[expert]
        except CheckpointError:
            sound = False
        if not sound:
            path = self.record(expert).reads[0].path
            way_out = "Copy it again." if self.checksums is None else "Run mlx_kimi.mirror again to repair it."
            raise CheckpointError(f"Expert {expert} of layer {self.layer} in {path} fails its checksum. {way_out}")


def open_mirror(source: Checkpoint, folder: Path) -> dict[int, MirrorBank]:
    with files.reading(folder):
        folder = folder if folder.is_dir() or not folder.exists() else folder.parent
        if not folder.exists():
            raise InputError(f"The mirror {folder} does not exist. Connect its drive, or leave it out.")
        if folder.samefile(source.folder):
            raise InputError(f"The mirror {folder} is the model's own folder. Give a copy on another drive.")
        manifest, originals = Manifest.read(folder), source.expert_files()
        places = {path: place for path in originals if (place := place_in(folder, source, path)).is_file()}
        sizes = {path: files.size_of(place) for path, place in places.items()}
    if not places:
        raise InputError(
            f"The mirror {folder} has none of the model's expert files, such as {min(originals).name}: it is empty, "
            "or from another model. Fill one with mlx_kimi.mirror."
        )
    if manifest and manifest.experts != experts_fingerprint(source):
        raise InputError(f"The mirror {folder} is from another model. Leave it out, or fill a new one.")
    for path in () if manifest else sorted(places):
        if not _is_copy(source, path, places[path]):
            del sizes[path]
            warnings.warn(f"{places[path]} is unfinished, so it is not read. {files.AGAIN}", stacklevel=3)
    return {
        layer: MirrorBank(
            layer, bank.count, bank.layout, bank, places, sizes, manifest.checksums.get(layer, {}) if manifest else None
        )
        for layer, bank in source.banks.items()
    }


def _is_copy(source: Checkpoint, path: Path, place: Path) -> bool:
    """False if it is unfinished. A record's header holds its checksum, so damage behind it shows when it is read."""
    size, whole = files.size_of(place), files.size_of(path)
    ours, theirs = (files.read(Extent(own, 0, min(size, whole, HEADER.size))) for own in (path, place))
    if not theirs.any():
        return False
    if source.share:  # it has holes, so its files cannot be compared
        raise InputError(f"A share's mirror must be made by mlx_kimi.mirror, and {place.parent} was not.")
    if np.array_equal(ours, theirs) and size <= whole:
        if source.has_checksums or size < whole:
            return source.has_checksums
        if hashes.fingerprint(place) == hashes.fingerprint(path):
            return True
    raise InputError(f"{place} is not a copy of {path}: the mirror is from another model, or is damaged. Leave it out.")
