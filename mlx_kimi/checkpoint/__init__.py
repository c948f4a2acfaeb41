"""Opens a model in any supported format as a `Checkpoint`: its config and the byte ranges of its weights.

Only headers are read. The formats are safetensors (a "release"), GGUF (a "build") and the WASTE engine's format (a
"container"). The "trunk" is all of the text model's weights except the routed experts.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import copies, files, gguf, hub, quantized_trunk, release, shards, waste
from mlx_kimi.checkpoint.gguf import build, header, names
from mlx_kimi.checkpoint.hub.address import Address
from mlx_kimi.checkpoint.ranges import Bank, Checkpoint, Extent, Record, Tensor
from mlx_kimi.errors import CheckpointError, DownloadError, InputError
from mlx_kimi.utils.paths import expanded

__all__ = ["Bank", "Checkpoint", "Extent", "Record", "Tensor"]

DEMO = Path(__file__).parents[1] / "demo"
WORK = ".conversion"  # the subfolder in which a conversion records its progress


def local_path(model: str | os.PathLike[str]) -> Path | None:
    """Returns the GGUF file that `model` names, or else the model's folder. Returns None if it is only on the Hub."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise InputError(f"The model must be a folder or a Hub id, not {model!r}.")
    if model == "demo":  # A user's folder of that name must be given as ./demo.
        return DEMO
    try:
        path = expanded(model).absolute()
        if (path / "refs/main").is_file() and (path / "snapshots").is_dir():  # a repository in the Hub's cache
            path = path / "snapshots" / (path / "refs/main").read_text("utf-8", "replace").strip()
        if path.exists():
            path = _follow_link_to_part(path)
            return path if path.is_dir() or _is_gguf(path) else path.parent
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"Cannot open {model}: {error}.") from error
    if address := Address.parse(model):
        return address.find()
    raise CheckpointError(
        f"{model} does not exist. Give a model's folder, a name from `mlx_kimi models`, or a Hub id such as owner/name."
    )


def _follow_link_to_part(path: Path) -> Path:
    """Resolves a symlink to one part of a multi-part GGUF. Any other path is returned unchanged.

    The other parts are found by the real part's name and folder, which the link does not have.
    """
    target = path
    while True:
        name = names.parse(target.name)
        if name and name.kind != "whole":
            return target
        if not target.is_symlink():
            return path
        target = target.parent / target.readlink()


def _is_gguf(path: Path) -> bool:
    if names.parse(path.name):
        return True
    with path.open("rb") as file:
        return file.read(4) == header.MAGIC


def gguf_files(path: Path) -> list[Path]:
    """Returns the files of the GGUF build at `path`, which is a folder or one of those files.

    The list is empty if the folder holds a model in another format, even if there are GGUF files beside it.
    """
    other_formats = (waste.MANIFEST, waste.TRUNK, quantized_trunk.MANIFEST, shards.INDEX, "model*.safetensors")
    if any(any(path.glob(pattern)) for pattern in other_formats):
        return []
    return build.find(path)


def _is_container(folder: Path) -> bool:
    return (folder / waste.MANIFEST).exists() and (
        (folder / waste.TRUNK).exists() or not (folder / release.CONFIG).exists()
    )


def is_release(folder: Path) -> bool:
    """Returns whether `folder` is a safetensors checkpoint, and not a conversion, a mirror or a GGUF build."""
    return (folder / release.CONFIG).exists() and not (
        _is_container(folder) or (folder / WORK).exists() or (folder / copies.MANIFEST).exists() or gguf_files(folder)
    )


def text_path(folder: Path) -> Path:
    """Returns the path that has a model's config and tokenizer. For a saved quantized trunk, that is its source."""
    return quantized_trunk.source_of(folder) if (folder / quantized_trunk.MANIFEST).exists() else folder


def read_config(folder: Path) -> dict[str, Any]:
    """Returns the model's config as in config.json, or {} if there is none. A GGUF gives only the tokenizer's keys."""
    if paths := gguf_files(folder):
        return gguf.text_config(build.Build(paths))
    if _is_container(folder):
        with files.parsing(folder / waste.MANIFEST):
            return waste.release_config(files.read_json(folder / waste.MANIFEST))
    return files.read_json(folder / release.CONFIG) if (folder / release.CONFIG).exists() else {}


def open_path(path: Path, mmproj: Path | None = None) -> Checkpoint:
    """Opens the model in a local folder or GGUF file. `mmproj` is the vision projector file of a GGUF build."""
    manifest = copies.read_share_manifest(path if path.is_dir() else path.parent)
    source = _read(path, mmproj)
    if manifest is None:
        return source
    return replace(source, share=manifest.share, fingerprint=manifest.model)


def _read(folder: Path, mmproj: Path | None) -> Checkpoint:
    """Detects the model's format and calls that format's reader."""
    if paths := gguf_files(folder):
        return gguf.read(paths, mmproj)
    if mmproj and not (folder / quantized_trunk.MANIFEST).exists():
        raise InputError(f"mmproj is for GGUF builds, and {folder} is not one. Leave it out.")
    if _is_container(folder):
        return waste.read(folder)
    if (folder / quantized_trunk.MANIFEST).exists():
        if (source := quantized_trunk.source_of(folder)) != text_path(source):
            raise CheckpointError(f"The source of {folder} is itself only a trunk. Convert from the model again.")
        return quantized_trunk.apply(open_path(source, mmproj), folder)
    if (folder / WORK).exists():
        raise CheckpointError(f"The conversion in {folder} is unfinished. Run its command again to continue it.")
    if (folder / release.CONFIG).exists():
        return release.read(folder)
    if (folder / waste.TRUNK).exists() or any(folder.glob("experts-L*.bin")):
        raise CheckpointError(f"{folder} has no {waste.MANIFEST}: its conversion or download is unfinished.")
    raise CheckpointError(
        f"{folder} has neither {release.CONFIG} nor {waste.MANIFEST}. "
        "Give the folder of a safetensors checkpoint, a container or a GGUF build."
    )


def open_local(model: str | os.PathLike[str], mmproj: str | os.PathLike[str] | None = None) -> Checkpoint | None:
    """Opens a local model, or a Hub model that is fully cached. Returns None otherwise, and never uses the network."""
    if folder := local_path(model):
        return open_path(folder, None if mmproj is None else expanded(mmproj).absolute())
    return _open_cached(str(model), hub.MODEL_FILES) if hub.is_id(str(model)) else None


def require_local(model: str | os.PathLike[str], mmproj: str | os.PathLike[str] | None = None) -> Checkpoint:
    """Opens a model as `open_local` does, but raises if the model would have to be downloaded."""
    if source := open_local(model, mmproj):
        return source
    raise InputError(f"{model} is not a folder here, and is not whole in the Hub's cache. Download it first.")


def is_remote(model: object) -> bool:
    """Returns whether `model` names something on the Hub that cannot be opened without a download."""
    return Address.parse(model) is not None and open_local(str(model)) is None


def _open_cached(repo: str, needed: list[str]) -> Checkpoint | None:
    if folder := hub.cached(repo, needed):
        with suppress(CheckpointError):  # The download may be unfinished.
            return open_path(folder)
    return None


def open_or_download(
    model: str | os.PathLike[str], confirm: hub.Confirm, mmproj: str | os.PathLike[str] | None = None
) -> Checkpoint:
    """Opens a model, first downloading it into the Hub's cache if needed. `confirm` approves a large download."""
    if source := open_local(model, mmproj):
        return source
    try:
        return open_path(hub.download_to_cache(str(model), hub.MODEL_FILES, confirm))
    except DownloadError as error:
        if (folder := hub.cached(str(model), [release.CONFIG])) is None:
            raise
        try:
            return open_path(folder)  # The cached copy may lack only files that are not needed.
        except CheckpointError as cause:
            raise DownloadError(f"{error} In the cache: {cause}") from error
