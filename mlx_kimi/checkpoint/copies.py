"""Reads copies of a model's experts: a mirror on another drive, or the share that one of several Macs holds.

A copy has the same file names and offsets as the model. A copy made by `mlx_kimi.mirror` is sparse, with holes for the
experts that it lacks, and its manifest lists the experts that it has. A folder without a manifest is assumed to have
every expert of the files that it contains.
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
Checksums = dict[int, dict[int, int]]  # layer -> expert -> CRC-32 of the expert's bytes


class Manifest(NamedTuple):
    """The contents of mirror.json, which says what a mirror or a share holds and which model it was copied from."""

    model: str  # the fingerprint of the whole original model
    experts: str  # the fingerprint of the original's expert files, which are all that a mirror depends on
    share: Share | None  # None for a mirror
    finished: bool
    checksums: Checksums

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        """Reads the manifest in `folder`. Returns None if there is none."""
        if not (path := folder / MANIFEST).exists():
            return None
        stored = files.read_json(path)
        if (version := stored.get("format_version")) != FORMAT_VERSION:
            raise UnsupportedError(f"{path} has format_version {version!r}. Upgrade mlx_kimi to read it.")
        with files.parsing(path):
            layers = {
                int(layer): {int(expert): int(crc) for expert, crc in experts.items()}
                for layer, experts in stored["checksums"].items()
            }
            rank, count = map(int, stored["share"] or (0, 0))
            return cls(
                str(stored["model"]),
                str(stored["experts"]),
                Share(rank, count) if count else None,
                bool(stored["finished"]),
                layers,
            )


def read_share_manifest(folder: Path) -> Manifest | None:
    """Returns the manifest if a model's folder holds one rank's share, or None if it holds a whole model.

    A mirror or an unfinished share cannot be run as a model, so both raise.
    """
    if (manifest := Manifest.read(folder)) is None:
        return None
    if manifest.share is None:
        raise InputError(f"{folder} is a mirror, which has experts only. Give it as --mirror, beside its model.")
    if not manifest.finished:
        raise CheckpointError(f"The share in {folder} is unfinished. Run its mirror command again.")
    return manifest


def experts_fingerprint(source: Checkpoint) -> str:
    """Returns the fingerprint of a model's expert files. A share gives that of the model it was copied from."""
    manifest = Manifest.read(source.folder) if source.share else None
    return manifest.experts if manifest else hashes.of_files(source.expert_files())


def checksum(data: Iterable[np.ndarray]) -> int:
    """Returns the CRC-32 of the given buffers, concatenated."""
    total = 0
    for read in data:
        total = zlib.crc32(read.data, total)
    return total


def place_in(folder: Path, source: Checkpoint, path: Path) -> Path:
    """Returns the path that the model's file `path` has in a copy of the model in `folder`."""
    return folder / (path.relative_to(source.folder) if path.is_relative_to(source.folder) else path.name)


@dataclass
class MirrorBank(Bank):
    """One layer's routed experts as read from a mirror: the original's offsets, in the mirror's files."""

    original: Bank
    places: Mapping[Path, Path]  # original file -> its copy in the mirror
    sizes: Mapping[Path, int]  # original file -> the size of its copy
    checksums: Mapping[int, int] | None  # expert -> CRC-32; None if the mirror has no manifest

    def holds(self, expert: int) -> bool:
        """Returns whether the mirror has all of this expert's bytes."""
        if self.checksums is not None and expert not in self.checksums:
            return False
        return all(
            offset + size <= self.sizes.get(path, 0) for path, offset, size in self.original.record(expert).reads
        )

    def record(self, expert: int) -> Record:
        record = self.original.record(expert)
        return record._replace(reads=tuple(read._replace(path=self.places[read.path]) for read in record.reads))

    def max_bytes_and_reads(self) -> tuple[int, int]:
        return self.original.max_bytes_and_reads()

    def check(self, expert: int, data: list[np.ndarray], _: bool) -> None:
        """Raises if the bytes read for an expert are damaged.

        Any available checksum is verified even if the caller did not ask for that, because external drives have been
        seen to return zeros without an error.
        """
        try:
            self.original.check(expert, data, self.checksums is None)
            intact = self.checksums is None or checksum(data) == self.checksums[expert]
        except CheckpointError:
            intact = False
        if not intact:
            path = self.record(expert).reads[0].path
            way_out = "Copy it again." if self.checksums is None else "Run mlx_kimi.mirror again to repair it."
            raise CheckpointError(f"Expert {expert} of layer {self.layer} in {path} fails its checksum. {way_out}")


def open_mirror(source: Checkpoint, folder: Path) -> dict[int, MirrorBank]:
    """Checks that `folder` mirrors the model `source`, and returns the mirror's experts by layer."""
    with files.reading(folder):
        if not folder.is_dir() and folder.exists():
            folder = folder.parent
        if not folder.exists():
            raise InputError(f"The mirror {folder} does not exist. Connect its drive, or leave it out.")
        if folder.samefile(source.folder):
            raise InputError(f"The mirror {folder} is the model's own folder. Give a copy on another drive.")
        manifest = Manifest.read(folder)
        originals = source.expert_files()
        places = {path: place for path in originals if (place := place_in(folder, source, path)).is_file()}
        sizes = {path: files.size_of(place) for path, place in places.items()}
    if not places:
        raise InputError(
            f"The mirror {folder} has none of the model's expert files, such as {min(originals).name}: it is empty, "
            "or from another model. Fill one with mlx_kimi.mirror."
        )
    if manifest and manifest.experts != experts_fingerprint(source):
        raise InputError(f"The mirror {folder} is from another model. Leave it out, or fill a new one.")
    if manifest is None:
        for path in sorted(places):
            if not _is_usable_copy(source, path, places[path]):
                del sizes[path]
                warnings.warn(f"{places[path]} is unfinished, so it is not read. {files.REDOWNLOAD}", stacklevel=3)
    banks = {}
    for layer, bank in source.banks.items():
        checksums = manifest.checksums.get(layer, {}) if manifest else None
        banks[layer] = MirrorBank(layer, bank.count, bank.layout, bank, places, sizes, checksums)
    return banks


def _is_usable_copy(source: Checkpoint, path: Path, copy: Path) -> bool:
    """Returns whether `copy` can be read in place of `path`: False if it is unfinished. A different file raises.

    In a format with checksums only the first header is compared, since other damage shows when an expert is read.
    """
    copy_size = files.size_of(copy)
    original_size = files.size_of(path)
    header_size = min(copy_size, original_size, HEADER.size)
    original_header = files.read(Extent(path, 0, header_size))
    copy_header = files.read(Extent(copy, 0, header_size))
    if not copy_header.any():
        return False
    if source.share:  # A share's files have holes, so they cannot be compared.
        raise InputError(f"A share's mirror must be made by mlx_kimi.mirror, and {copy.parent} was not.")
    if np.array_equal(original_header, copy_header) and copy_size <= original_size:
        if source.has_checksums:
            return True
        if copy_size < original_size:
            return False
        if hashes.fingerprint(copy) == hashes.fingerprint(path):
            return True
    raise InputError(f"{copy} is not a copy of {path}: the mirror is from another model, or is damaged. Leave it out.")
