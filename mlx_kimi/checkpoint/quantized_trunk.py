"""Reads a quantized trunk (the non-expert weights) that `convert --trunk-only` saved.

The folder holds only the matrices that loading would otherwise have to quantize. Its manifest points to the source
model, which supplies everything else.
"""

import hashlib
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files, hashes, waste
from mlx_kimi.checkpoint.ranges import Checkpoint, Extent, Tensor
from mlx_kimi.errors import CheckpointError, Error, UnsupportedError
from mlx_kimi.quants import Affine
from mlx_kimi.quants.affine import GROUPS
from mlx_kimi.utils import user_cache

MANIFEST, TRUNK = "narrowed.json", "trunk.bin"
FORMAT_VERSION = 1
METHOD = 2  # of quantizing a trunk to 4 bits. Method 1 gave keys and values no more bits, and searched for no scales.


def manifest_of(folder: Path) -> dict[str, Any]:
    """Reads the manifest of the saved trunk in `folder`, and checks its format version."""
    manifest = files.read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise UnsupportedError(f"{folder / MANIFEST} has format_version {version!r}. Upgrade mlx_kimi to read it.")
    return manifest


def source_of(folder: Path) -> Path:
    """Returns the path of the model from which the trunk in `folder` was made.

    The manifest's relative path is tried first, since a drive is not always mounted in the same place.
    """
    with files.parsing(folder / MANIFEST):
        candidates = [folder / path for path in manifest_of(folder)["source"]]
    for candidate in candidates:
        if candidate.is_file():  # A GGUF part may be a symlink, and must keep the name that leads to the other parts.
            return candidate.parent.resolve() / candidate.name
        if candidate.exists():
            return candidate.resolve()
    raise CheckpointError(
        f"{folder} holds only a trunk, and its source {candidates[-1]} is missing. Reconnect its drive."
    )


def apply(source: Checkpoint, folder: Path) -> Checkpoint:
    """Returns a copy of `source` that reads its quantized trunk matrices from the saved trunk in `folder`."""
    manifest = manifest_of(folder)
    trunk = dict(source.trunk)
    file_size = files.size_of(folder / TRUNK)
    with files.parsing(folder / MANIFEST):
        for name, fingerprint in manifest["fingerprints"].items():
            path = files.inside(source.folder, name, folder / MANIFEST)
            if not path.exists() or hashes.fingerprint(path) != fingerprint:
                raise CheckpointError(
                    f"The trunk in {folder} was made from another {path}. Delete it and convert again."
                )
        for entry in manifest["trunk"]:
            trunk[entry["name"]] = _saved_tensor(entry, trunk[entry["name"]], folder / TRUNK, file_size)
    return replace(source, trunk=trunk, fingerprint=source.fingerprint if source.share else None)


def _saved_tensor(entry: dict[str, Any], original: Tensor, path: Path, file_size: int) -> Tensor:
    """Validates one manifest entry, and returns the quantized tensor that replaces `original`."""
    encoding = Affine(entry["bits"], entry["group"])
    end = entry["off"]
    if (
        not all(type(entry[key]) is int and entry[key] >= 0 for key in ("bits", "group", "off"))
        or encoding.bits not in (4, 5, 6, 8)
        or encoding.group not in GROUPS
        or original.cols % encoding.group
    ):
        raise ValueError(f"{entry['name']} cannot have those bits, group and offset")
    extents = []
    for part in encoding.parts(original.rows, original.cols):
        extents.append(Extent(path, end, part.nbytes))
        end += part.nbytes
    if end > file_size:
        raise files.too_short(path, file_size, end)
    checksum = waste.checksum_of(entry, extents, f"Delete the saved trunk {path.parent}, or convert it again.")
    return replace(original, encoding=encoding, extents=tuple(extents), checksum=checksum)  # Its rows keep their order.


def remember(folder: Path) -> None:
    """Records a saved trunk's folder in the user's cache, so that loading the source model finds it.

    The record cannot go into the source's folder, which may be read-only.
    """
    name = hashlib.sha256(bytes(folder)).hexdigest()[:16]
    user_cache.write_json(user_cache.folder() / "trunks" / f"{name}.json", {"format_version": 1, "folder": str(folder)})


def saved_for(source: Checkpoint) -> dict[int, Path]:
    """Returns the folders of the trunks saved from `source`, keyed by bits per weight.

    It looks in the source's subfolders and in the folders that `remember` recorded.
    """
    folders = [path.parent for path in source.folder.glob(f"*/{MANIFEST}")]
    for pointer in user_cache.folder().glob("trunks/*.json"):
        with suppress(Error, KeyError, TypeError):
            folders.append(Path(files.read_json(pointer)["folder"]))
    found = {}
    for folder in folders:
        with suppress(Error, KeyError, OSError):
            if source_of(folder).samefile(source.origin):
                found[manifest_of(folder)["bits"]] = folder
    return found


def arithmetic(manifest: dict[str, Any]) -> str:
    """Names the way in which a saved 4-bit trunk was quantized, for saved state to record. Method 1 has no name."""
    method = manifest.get("trunk_method", 1)
    return "" if method == 1 else f"trunk method {method} {manifest.get('calibrate') or ''}".strip()


def with_saved(source: Checkpoint, bits: int, chosen_by_user: bool) -> tuple[Checkpoint, dict[str, Any]]:
    """Returns `source` with its saved `bits`-bit trunk applied, and that trunk's manifest.

    If no usable one was saved, the source is unchanged, and the manifest only says how loading will quantize it.
    """
    saved = saved_for(source)
    if bits in saved:
        try:
            return apply(source, saved[bits]), manifest_of(saved[bits])
        except CheckpointError as error:
            warnings.warn(f"{error} Quantizing the source's trunk instead.", stacklevel=3)
    elif saved and not chosen_by_user:
        message = f"The trunk is being quantized to {bits} bits. Give trunk_bits {max(saved)} to load the saved one."
        warnings.warn(message, stacklevel=3)
    return source, {"trunk_method": METHOD}
