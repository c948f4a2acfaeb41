"""Readers. Each parses headers only, and gives a `Checkpoint`: a config and byte ranges."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files, hub, narrowed, release, waste
from mlx_kimi.checkpoint.ranges import Bank, Checkpoint, ExpertForm, Extent, Record, Tensor
from mlx_kimi.errors import CheckpointError, DownloadError, InputError

__all__ = ["Bank", "Checkpoint", "ExpertForm", "Extent", "Record", "Tensor"]

DEMO = Path(__file__).parents[1] / "demo"
WORK = ".conversion"  # in a converter's output, its own records


def local_folder(model: str | os.PathLike[str]) -> Path | None:
    """The folder that `model` names, or that holds the file it names. None means that it is a Hub id."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise InputError(f"The model must be a folder or a Hub id, not {model!r}.")
    if model == "demo":  # a folder of that name is ./demo
        return DEMO
    try:
        path = Path(model).expanduser().absolute()
        if path.exists():
            return path if path.is_dir() else path.parent
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"Cannot open {model}: {error}.") from error
    if isinstance(model, str) and hub.is_id(model):
        return None
    raise CheckpointError(f"{model} does not exist. Give a model's folder, or a Hub id such as owner/name.")


def _is_container(folder: Path) -> bool:
    return (folder / waste.MANIFEST).exists() and (
        (folder / waste.TRUNK).exists() or not (folder / release.CONFIG).exists()
    )


def is_release(folder: Path) -> bool:
    return (folder / release.CONFIG).exists() and not _is_container(folder) and not (folder / WORK).exists()


def text_folder(folder: Path) -> Path:
    """Where a model's config and tokenizer are."""
    return narrowed.source_of(folder) if (folder / narrowed.MANIFEST).exists() else folder


def read_config(folder: Path) -> dict[str, Any]:
    """The release's config, or nothing if the folder has none."""
    if _is_container(folder):
        with files.parsing(folder / waste.MANIFEST):
            return waste.release_config(files.read_json(folder / waste.MANIFEST))
    return files.read_json(folder / release.CONFIG) if (folder / release.CONFIG).exists() else {}


def open_folder(folder: Path) -> Checkpoint:
    if _is_container(folder):
        return waste.read(folder)
    if (folder / narrowed.MANIFEST).exists():
        if (source := narrowed.source_of(folder)) != text_folder(source):
            raise CheckpointError(f"The source of {folder} is itself only a trunk. Convert from the model again.")
        return narrowed.apply(open_folder(source), folder)
    if (folder / WORK).exists():
        raise CheckpointError(f"The conversion in {folder} is unfinished. Run its command again to continue it.")
    if (folder / release.CONFIG).exists():
        return release.read(folder)
    if (folder / waste.TRUNK).exists() or any(folder.glob("experts-L*.bin")):
        raise CheckpointError(f"{folder} has no {waste.MANIFEST}: its conversion or download is unfinished.")
    raise CheckpointError(
        f"{folder} has neither {release.CONFIG} nor {waste.MANIFEST}. "
        "Give the folder of a safetensors checkpoint or of a WASTE container."
    )


def open_local(model: str | os.PathLike[str]) -> Checkpoint | None:
    """A folder, or a Hub model that is whole in the cache, for which the Hub is not asked. Otherwise None."""
    if folder := local_folder(model):
        return open_folder(folder)
    return _open_cached(str(model), hub.MODEL_FILES)


def _open_cached(repo: str, needed: list[str]) -> Checkpoint | None:
    if folder := hub.cached(repo, needed):
        with suppress(CheckpointError):  # an unfinished download
            return open_folder(folder)
    return None


def open_or_download(model: str | os.PathLike[str], confirm: hub.Confirm) -> Checkpoint:
    if source := open_local(model):
        return source
    try:
        return open_folder(hub.download(str(model), hub.MODEL_FILES, confirm))
    except DownloadError:
        if source := _open_cached(str(model), [release.CONFIG]):  # it may lack only files that are not needed
            return source
        raise
