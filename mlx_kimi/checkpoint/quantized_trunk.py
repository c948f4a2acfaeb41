"""A trunk that `convert --trunk-only` saved: the matrices that loading would narrow, tied to their source."""

import hashlib
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files, hashes
from mlx_kimi.checkpoint.ranges import Checkpoint, Extent, Tensor
from mlx_kimi.errors import CheckpointError, Error, UnsupportedError
from mlx_kimi.quants import Affine
from mlx_kimi.quants.affine import GROUPS
from mlx_kimi.utils import user_cache

MANIFEST, TRUNK = "narrowed.json", "trunk.bin"
FORMAT_VERSION = 1


def manifest_of(folder: Path) -> dict[str, Any]:
    manifest = files.read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise UnsupportedError(f"{folder / MANIFEST} has format_version {version!r}. Upgrade mlx_kimi to read it.")
    return manifest


def source_of(folder: Path) -> Path:
    """The relative path comes first, since a drive is not always mounted in the same place."""
    with files.parsing(folder / MANIFEST):
        places = [folder / path for path in manifest_of(folder)["source"]]
    if found := next((place for place in places if place.exists()), None):
        return found.parent.resolve() / found.name if found.is_file() else found.resolve()  # a part may be a link
    raise CheckpointError(f"{folder} holds only a trunk, and its source {places[-1]} is missing. Reconnect its drive.")


def apply(source: Checkpoint, folder: Path) -> Checkpoint:
    """The source, with the saved matrices in place of its own."""
    manifest, trunk, size = manifest_of(folder), dict(source.trunk), files.size_of(folder / TRUNK)
    with files.parsing(folder / MANIFEST):
        for name, fingerprint in manifest["fingerprints"].items():
            path = files.inside(source.folder, name, folder / MANIFEST)
            if not path.exists() or hashes.fingerprint(path) != fingerprint:
                raise CheckpointError(
                    f"The trunk in {folder} was made from another {path}. Delete it and convert again."
                )
        for entry in manifest["trunk"]:
            own, encoding = trunk[entry["name"]], Affine(entry["bits"], entry["group"])
            extents, end = [], entry["off"]
            whole = all(type(entry[key]) is int and entry[key] >= 0 for key in ("bits", "group", "off"))
            if (
                not whole
                or encoding.bits not in (4, 5, 6, 8)
                or encoding.group not in GROUPS
                or own.cols % encoding.group
            ):
                raise ValueError(f"{entry['name']} cannot have those bits, group and offset")
            for part in encoding.parts(own.rows, own.cols):
                extents.append(Extent(folder / TRUNK, end, part.nbytes))
                end += part.nbytes
            if end > size:
                raise files.too_short(folder / TRUNK, size, end)
            trunk[entry["name"]] = Tensor(own.shape, encoding, tuple(extents))
    return replace(source, trunk=trunk, fingerprint=source.share and source.fingerprint)


def remember(folder: Path) -> None:
    """So that it is found from its source, which may be read-only."""
    name = hashlib.sha256(bytes(folder)).hexdigest()[:16]
    user_cache.write_json(user_cache.folder() / "trunks" / f"{name}.json", {"format_version": 1, "folder": str(folder)})


def saved_for(source: Checkpoint) -> dict[int, Path]:
    """By width: those in the source's own folder, and those that were remembered."""
    folders, found = [path.parent for path in source.folder.glob(f"*/{MANIFEST}")], {}
    for pointer in user_cache.folder().glob("trunks/*.json"):
        with suppress(Error, KeyError, TypeError):
            folders.append(Path(files.read_json(pointer)["folder"]))
    for folder in folders:
        with suppress(Error, KeyError, OSError):
            if source_of(folder).samefile(source.origin):
                found[manifest_of(folder)["bits"]] = folder
    return found


def with_saved(source: Checkpoint, bits: int, chosen_by_user: bool) -> Checkpoint:
    """The source itself, if no trunk of this width was saved from it."""
    saved = saved_for(source)
    if bits in saved:
        try:
            return apply(source, saved[bits])
        except CheckpointError as error:
            warnings.warn(f"{error} Narrowing the source's trunk instead.", stacklevel=3)
    elif saved and not chosen_by_user:
        message = f"The trunk is being narrowed to {bits} bits. Give trunk_bits {max(saved)} to load the saved one."
        warnings.warn(message, stacklevel=3)
    return source
