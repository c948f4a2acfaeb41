"""Writing a mirror (a copy of experts on another drive) or a share (the part of a model that one Mac of several needs).

A copy keeps the model's file names and offsets. Its files are sparse, with holes where experts were left out.
`checkpoint/copies.py` reads both kinds.
"""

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

_TEST_HOLE_BYTES = 2**26  # the hole that tests a drive for sparse files; APFS fills holes of under about 32 MiB
_BLOCK_BYTES = 4096  # the unit in which a file system allocates space


@awake()
def fill(
    model: str,
    folder: Path,
    size: int | None,
    beside: Sequence[Path],
    share: Share | None,
    progress: Progress,
) -> dict[str, Any]:
    """Copy up to `size` bytes of a model's experts into `folder`, and return the report that `--json` prints.

    Experts that the mirrors in `beside` lack are preferred. With `share`, one rank's experts are copied together with
    all the rest of the model. Run it again to resume, to repair damage, or to grow the copy to a larger `size`. The
    manifest lists an expert only after its bytes have been flushed to the drive.
    """
    source = checkpoint.open_path(checkpoint.require_local(model).origin)  # For a saved trunk, this opens its source.
    if share:
        source.require_whole()
    other_mirrors = [copies.open_mirror(source, other) for other in beside]
    with durable.working_in(folder, "fill it"):
        manifest = _open_manifest(source, folder, share)
        wanted = _choose_experts(source, manifest, size, other_mirrors)
        extents = _extents_outside_experts(source) if share else []
        total = sum(len(wanted[layer]) * _disk_bytes_per_expert(bank) for layer, bank in source.banks.items())
        total += sum(extent.size for extent in extents)
        overwritten = sum(extent.size for extent in extents if copies.place_in(folder, source, extent.path).exists())
        needs_holes = share or source.share or beside or (size and source.entry)
        if needs_holes and total > _TEST_HOLE_BYTES and not _supports_sparse_files(folder):
            raise WriteError(
                f"The drive of {folder} does not support sparse files, which this copy needs. Format it as APFS."
            )
        free = shutil.disk_usage(folder).free
        if total - overwritten > free:
            raise WriteError(f"{format_size(total)} is to be copied, and {folder} has {format_size(free)} free.")
        _save_manifest(folder, manifest)
        done = 0
        for extent in extents:
            _write(source, folder, extent, hashes.blocks(extent))
            done += extent.size
            progress(done, total)
        for layer, bank in source.banks.items():
            for expert in wanted[layer]:
                manifest.checksums.setdefault(layer, {})[expert] = _copy_expert(source, folder, bank, expert)
                done += _disk_bytes_per_expert(bank)
                progress(done, total)
            if wanted[layer]:
                _flush(source, folder, bank.files())
                _save_manifest(folder, manifest)
        if share:
            _flush(source, folder, _model_files(source), full_length=True)
        _save_manifest(folder, manifest._replace(finished=True))
    counts = {bank.layer: len(manifest.checksums.get(bank.layer, ())) for bank in source.banks.values()}
    return {
        "format_version": 1,
        "out": str(folder),
        "experts": sum(counts.values()),
        "all_experts": sum(bank.count for bank in source.banks.values()),
        "expert_bytes": sum(count * source.banks[layer].max_bytes_and_reads()[0] for layer, count in counts.items()),
        "disk_bytes": sum(512 * path.stat().st_blocks for path in folder.rglob("*")),
    }


def _open_manifest(source: Checkpoint, folder: Path, share: Share | None) -> Manifest:
    """The manifest to continue from, listing only the experts whose copies still match their checksums.

    Raises if `folder` holds anything but an earlier copy of the same kind, made from the same model.
    """
    fresh = Manifest(hashes.of_model(source), copies.experts_fingerprint(source), share, False, {})
    found = Manifest.read(folder)
    temporary = durable.partial_path(folder / copies.MANIFEST)
    if found is None and any(not path.name.startswith(".") and path != temporary for path in folder.iterdir()):
        raise InputError(f"{folder} is not empty, and is not a mirror. Give a new folder.")
    if found and (found.experts != fresh.experts or (share and found.model != fresh.model)):
        raise InputError(f"{folder} holds another model. Give a new folder.")
    if found and found.share != share:
        raise InputError(f"{folder} holds {'another share' if found.share else 'a mirror'}. Give a new folder.")
    checksums = found.checksums if found else {}
    for layer, bank in source.banks.items():
        checksums[layer] = {
            expert: crc
            for expert, crc in checksums.get(layer, {}).items()
            if _checksum_of_copy(source, folder, bank, expert) == crc
        }
    return fresh._replace(checksums=checksums)


def _checksum_of_copy(source: Checkpoint, folder: Path, bank: Bank, expert: int) -> int | None:
    """The checksum of an expert's bytes in `folder`, or None if they cannot be read."""
    originals = (piece for read in bank.record(expert).reads for piece in files.pieces(read))
    copied = (piece._replace(path=copies.place_in(folder, source, piece.path)) for piece in originals)
    with suppress(CheckpointError):
        return copies.checksum(files.read(piece) for piece in copied)
    return None


def _supports_sparse_files(folder: Path) -> bool:
    with durable.writing(folder), tempfile.TemporaryFile(dir=folder) as file:
        os.pwrite(file.fileno(), b"1", _TEST_HOLE_BYTES)
        durable.flush(file.fileno())
        return 512 * os.fstat(file.fileno()).st_blocks < _TEST_HOLE_BYTES // 2


def _disk_bytes_per_expert(bank: Bank) -> int:
    """The space that one copied expert takes, allowing an extra block for each unaligned byte range."""
    size, reads = bank.max_bytes_and_reads()
    return size if reads == 1 and size % _BLOCK_BYTES == 0 else size + _BLOCK_BYTES * reads


def _choose_experts(
    source: Checkpoint, manifest: Manifest, size: int | None, other_mirrors: list[dict[int, copies.MirrorBank]]
) -> dict[int, list[int]]:
    """The experts to add to the copy, by layer, so that it holds at most `size` bytes of them.

    The layers get equal numbers of experts, because each layer's reads wait for the slowest drive. Within a layer,
    experts that the other mirrors lack come first. Otherwise they are taken in file order, which leaves few holes.
    """
    share = manifest.share or source.share
    candidates = {}
    for layer, bank in source.banks.items():
        experts = share.experts(bank.count) if share else range(bank.count)
        missing = set(experts) - manifest.checksums.get(layer, {}).keys()
        priority = {}
        for expert in missing:
            other_copies = sum(mirror[layer].holds(expert) for mirror in other_mirrors)
            priority[expert] = other_copies, bank.record(expert).reads[0].offset
        candidates[layer] = sorted(missing, key=priority.__getitem__)
    if size is None:
        return candidates
    held = {layer: len(manifest.checksums.get(layer, ())) for layer in candidates}
    bytes_left = size - sum(held[layer] * _disk_bytes_per_expert(bank) for layer, bank in source.banks.items())
    # Every layer gets its nth expert before any layer gets one more.
    round_robin = sorted(
        (count, layer, expert) for layer in candidates for count, expert in enumerate(candidates[layer], held[layer])
    )
    chosen: dict[int, list[int]] = {layer: [] for layer in candidates}
    for _, layer, expert in round_robin:
        bytes_left -= _disk_bytes_per_expert(source.banks[layer])
        if bytes_left >= 0:
            chosen[layer].append(expert)
    if not any(chosen.values()) and not any(held.values()):
        raise InputError(f"A size of {format_size(size)} is too small for even one expert.")
    return chosen


def _model_files(source: Checkpoint) -> set[Path]:
    """Every file that the model needs: its weights, and small files such as its config and tokenizer."""
    paths = source.files()
    if source.entry:
        return paths | {*checkpoint.gguf_files(source.entry)}
    visible = (path for path in source.folder.iterdir() if path.is_file() and not path.name.startswith("."))
    return paths | {
        path for path in visible if path.suffix not in (".safetensors", ".gguf") and path.name != copies.MANIFEST
    }


def _extents_outside_experts(source: Checkpoint) -> list[Extent]:
    """The byte ranges of the model's files that belong to no routed expert."""
    expert_extents: dict[Path, list[Extent]] = {Path(path): [] for path in _model_files(source)}
    for bank in source.banks.values():
        for expert in range(bank.count):
            for read in bank.record(expert).reads:
                for piece in files.pieces(read):
                    expert_extents[piece.path].append(piece)
    gaps = []
    for path, extents in expert_extents.items():
        end_of_file = Extent(path, files.size_of(path), 0)
        end = 0
        for _, offset, size in [*sorted(extents, key=lambda extent: extent.offset), end_of_file]:
            if offset > end or not extents:  # A file without experts is copied even if it is empty.
                gaps.append(Extent(path, end, offset - end))
            end = offset + size
    return gaps


def _copy_expert(source: Checkpoint, folder: Path, bank: Bank, expert: int) -> int:
    """Read and check one expert, write it into the copy, and return its checksum."""
    reads = bank.record(expert).reads
    data = [files.read(read) for read in reads]
    bank.check(expert, data, True)
    for read, remaining in zip(reads, data, strict=True):
        for piece in files.pieces(read):
            _write(source, folder, piece, [remaining[: piece.size]])
            remaining = remaining[piece.size :]
    return copies.checksum(data)


def _write(source: Checkpoint, folder: Path, extent: Extent, blocks: Iterable[np.ndarray]) -> None:
    """Write `blocks` into the copy, at the file name and offset that `extent` has in the source."""
    path = copies.place_in(folder, source, extent.path)
    durable.make_folder(path.parent)
    with durable.writing(path), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        files.bypass_mac_cache(file.fileno())
        file.seek(extent.offset)
        file.writelines(block.data for block in blocks)


def _flush(source: Checkpoint, folder: Path, originals: Iterable[Path], full_length: bool = False) -> None:
    """Flush the copies of these source files to the drive. With `full_length`, give each its original's size first."""
    for original in originals:
        path = copies.place_in(folder, source, original)
        with durable.writing(path), path.open("ab") as file:
            if full_length:
                file.truncate(files.size_of(original))
            durable.flush(file.fileno())


def _save_manifest(folder: Path, manifest: Manifest) -> None:
    stored = {"format_version": copies.FORMAT_VERSION, **manifest._asdict()}
    durable.write(folder / copies.MANIFEST, json.dumps(stored, separators=(",", ":")).encode())
