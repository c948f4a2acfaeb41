"""Filling a mirror, or writing one rank's share. `checkpoint/copies.py` reads them."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import Bank, Checkpoint, Extent, copies, files, hashes
from mlx_kimi.checkpoint.copies import Manifest
from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.errors import CheckpointError, InputError, WriteError
from mlx_kimi.utils import durable
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import Progress, format_size

_HOLE = 2**26  # APFS fills those of less than about 32 MiB
_BLOCK = 4096  # a file's space is taken in these


@awake()
def fill(
    model: str,
    folder: Path,
    size: int | None,
    beside: Sequence[Path],
    share: Share | None,
    progress: Progress,
) -> dict[str, Any]:
    """It can be run again, to continue, to repair or with a larger `size`. Experts count once they are on the drive."""
    source = checkpoint.open_path(checkpoint.require_local(model).origin)  # not a saved trunk, but its source
    if share:
        source.require_whole()
    others = [copies.open_mirror(source, other) for other in beside]
    with durable.working_in(folder, "fill it"):
        manifest = _begin(source, folder, share)
        wanted = _choose(source, manifest, size, others)
        done, total = 0, sum(len(wanted[layer]) * _cost(bank) for layer, bank in source.banks.items())
        rest = _all_but_experts(source) if share else []
        there = sum(x.size for x in rest if copies.place_in(folder, source, x.path).exists())  # written over
        total += sum(extent.size for extent in rest)
        if (share or source.share or beside or (size and source.entry)) and total > _HOLE and not _keeps_holes(folder):
            raise WriteError(
                f"The drive of {folder} keeps no holes in files, which this copy needs. Format it as APFS."
            )
        if total - there > (free := shutil.disk_usage(folder).free):
            raise WriteError(f"{format_size(total)} is to be copied, and {folder} has {format_size(free)} free.")
        _save(folder, manifest)
        for extent in rest:
            _write(source, folder, extent, hashes.blocks(extent))
            progress(done := done + extent.size, total)
        for layer, bank in source.banks.items():
            for expert in wanted[layer]:
                manifest.checksums.setdefault(layer, {})[expert] = _copy(source, folder, bank, expert)
                progress(done := done + _cost(bank), total)
            if wanted[layer]:
                _flush(source, folder, bank.files())
                _save(folder, manifest)
        _flush(source, folder, _paths(source) if share else [], whole_size=True)
        _save(folder, manifest._replace(finished=True))
    counts = {bank.layer: len(manifest.checksums.get(bank.layer, ())) for bank in source.banks.values()}
    return {
        "format_version": 1,
        "out": str(folder),
        "experts": sum(counts.values()),
        "all_experts": sum(bank.count for bank in source.banks.values()),
        "expert_bytes": sum(count * source.banks[layer].extent()[0] for layer, count in counts.items()),
        "disk_bytes": sum(512 * path.stat().st_blocks for path in folder.rglob("*")),
    }


def _begin(source: Checkpoint, folder: Path, share: Share | None) -> Manifest:
    fresh = Manifest(hashes.of_model(source), copies.experts_fingerprint(source), share, False, {})
    found = Manifest.read(folder)
    ours = durable.draft_of(folder / copies.MANIFEST)
    if found is None and any(not path.name.startswith(".") and path != ours for path in folder.iterdir()):
        raise InputError(f"{folder} is not empty, and is not a mirror. Give a new folder.")
    if found and (found.experts != fresh.experts or (share and found.model != fresh.model)):
        raise InputError(f"{folder} holds another model. Give a new folder.")
    if found and found.share != share:
        raise InputError(f"{folder} holds {'another share' if found.share else 'a mirror'}. Give a new folder.")
    checksums = found.checksums if found else {}
    for layer, bank in source.banks.items():
        checksums[layer] = {
            e: crc for e, crc in checksums.get(layer, {}).items() if _stored(source, folder, bank, e) == crc
        }
    return fresh._replace(checksums=checksums)


def _stored(source: Checkpoint, folder: Path, bank: Bank, expert: int) -> int | None:
    """The checksum of what the copy holds."""
    pieces = (piece for read in bank.record(expert).reads for piece in files.pieces(read))
    with suppress(CheckpointError):
        return copies.checksum(files.read(p._replace(path=copies.place_in(folder, source, p.path))) for p in pieces)
    return None


def _keeps_holes(folder: Path) -> bool:
    with durable.writing(folder), tempfile.TemporaryFile(dir=folder) as file:
        os.pwrite(file.fileno(), b"1", _HOLE)
        durable.flush(file.fileno())
        return 512 * os.fstat(file.fileno()).st_blocks < _HOLE // 2


def _cost(bank: Bank) -> int:
    size, reads = bank.extent()
    return size if reads == 1 and size % _BLOCK == 0 else size + _BLOCK * reads


def _choose(
    source: Checkpoint, manifest: Manifest, size: int | None, others: list[dict[int, copies.MirrorBank]]
) -> dict[int, list[int]]:
    """The experts to add. Layers take turns, since each layer's reads wait for the slowest drive.

    They go in their files' order, so that few holes are left, and those that the other mirrors lack go first.
    """
    queues = {}
    for layer, bank in source.banks.items():
        part = manifest.share or source.share
        absent = set(part.experts(bank.count) if part else range(bank.count)) - manifest.checksums.get(layer, {}).keys()
        order = {e: (sum(other[layer].holds(e) for other in others), bank.record(e).reads[0].offset) for e in absent}
        queues[layer] = sorted(absent, key=order.__getitem__)
    if size is None:
        return queues
    held = {layer: len(manifest.checksums.get(layer, ())) for layer in queues}
    left, chosen = (
        size - sum(held[n] * _cost(bank) for n, bank in source.banks.items()),
        {n: list[int]() for n in queues},
    )
    for _, layer, expert in sorted((held[n] + turn, n, e) for n, own in queues.items() for turn, e in enumerate(own)):
        if (left := left - _cost(source.banks[layer])) >= 0:
            chosen[layer].append(expert)
    if not any(chosen.values()) and not any(held.values()):
        raise InputError(f"A size of {format_size(size)} is too small for even one expert.")
    return chosen


def _paths(source: Checkpoint) -> set[Path]:
    """All that the model needs."""
    paths = source.files()
    if source.entry:
        return paths | {*checkpoint.gguf_files(source.entry)}
    beside = (path for path in source.folder.iterdir() if path.is_file() and not path.name.startswith("."))
    return paths | {p for p in beside if p.suffix not in (".safetensors", ".gguf") and p.name != copies.MANIFEST}


def _all_but_experts(source: Checkpoint) -> list[Extent]:
    reads = (read for bank in source.banks.values() for e in range(bank.count) for read in bank.record(e).reads)
    taken: dict[Path, list[Extent]] = {Path(path): [] for path in _paths(source)}
    for piece in (piece for read in reads for piece in files.pieces(read)):
        taken[piece.path].append(piece)
    gaps = []
    for path, own in taken.items():
        end = 0
        for _, offset, size in [*sorted(own, key=lambda piece: piece.offset), Extent(path, files.size_of(path), 0)]:
            gaps += [Extent(path, end, offset - end)] * (offset > end or not own)
            end = offset + size
    return gaps


def _copy(source: Checkpoint, folder: Path, bank: Bank, expert: int) -> int:
    reads = bank.record(expert).reads
    data = [files.read(read) for read in reads]
    bank.check(expert, data, True)
    for read, left in zip(reads, data, strict=True):
        for piece in files.pieces(read):
            _write(source, folder, piece, [left[: piece.size]])
            left = left[piece.size :]
    return copies.checksum(data)


def _write(source: Checkpoint, folder: Path, extent: Extent, blocks: Iterable[np.ndarray]) -> None:
    path = copies.place_in(folder, source, extent.path)
    durable.make_folder(path.parent)
    with durable.writing(path), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        files.bypass_mac_cache(file.fileno())
        file.seek(extent.offset)
        file.writelines(block.data for block in blocks)


def _flush(source: Checkpoint, folder: Path, originals: Iterable[Path], whole_size: bool = False) -> None:
    for original in originals:
        with durable.writing(path := copies.place_in(folder, source, original)), path.open("ab") as file:
            if whole_size:
                file.truncate(files.size_of(original))
            durable.flush(file.fileno())


def _save(folder: Path, manifest: Manifest) -> None:
    stored = {"format_version": copies.FORMAT_VERSION, **manifest._asdict()}
    durable.write(folder / copies.MANIFEST, json.dumps(stored, separators=(",", ":")).encode())
