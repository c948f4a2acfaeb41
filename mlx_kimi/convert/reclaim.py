"""Deleting source shards that a conversion no longer needs."""

import os
import warnings
from contextlib import suppress
from pathlib import Path

from mlx_kimi.checkpoint import files, hashes, shards
from mlx_kimi.convert.source import Source
from mlx_kimi.errors import CheckpointError, WriteError
from mlx_kimi.utils import durable
from mlx_kimi.utils.units import Progress

_NOTHING_DELETED = "No shard was deleted."
_UNFINISHED = (".part", ".incomplete", ".aria2", ".crdownload", ".download")
_WASTE_STATE = ".download-state"


def require_sound(source: Source, progress: Progress) -> None:
    """Checks every shard that is here, since after the first deletion a bad one can no longer be worked around."""
    folder, known = source.folder, hashes.published(source.folder)
    present = [name for name in source.headers if source.has(name)]
    if not os.access(folder, os.W_OK):
        raise WriteError(f"{folder} is read-only, so its shards cannot be reclaimed. Leave out --reclaim.")
    unhashed = [name for name in present if name not in known]
    signs = [f"it lacks {name}" for name in known if name not in source.headers and not source.has(name)]
    if unhashed:
        notes = [*folder.iterdir(), *folder.glob(".cache/huggingface/download/*")]
        signs += [
            f"{p.name} is there" for p in notes if p.suffix in _UNFINISHED and not p.name.startswith(files.LEDGER)
        ]
        if (folder / _WASTE_STATE).exists():
            finished = files.read_small(folder / _WASTE_STATE).decode(errors="replace")
            signs += [f"{_WASTE_STATE} does not name {name}" for name in unhashed if name not in finished]
        signs += [f"{tensor} in {name} is all zeros" for name in unhashed for tensor in _blank(source, name)]
    if signs:
        raise CheckpointError(
            f"The download in {folder} is incomplete: {signs[0]}. Finish it first. {_NOTHING_DELETED}"
        )
    total, done = sum(source.headers[name][1] for name in present if name in known), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress(done, total)

    for name in present:
        if name in known and not hashes.matches(folder / name, known[name], advance):
            raise CheckpointError(f"{folder / name} does not match the Hub's hash. {files.AGAIN} {_NOTHING_DELETED}")
    if unhashed:
        warnings.warn(
            f"No hashes came with the shards in {folder}, so only their structure was checked. "
            "`mlx_kimi download` into that folder would check them against the Hub.",
            stacklevel=2,
        )


def _blank(source: Source, name: str) -> list[str]:
    header = shards.parse_header(source.folder / name, *source.headers[name])
    matrices = {key: entry for key, entry in header.items() if len(entry.shape) > 1 and min(entry.shape[-2:]) > 1}
    return [key for key, entry in matrices.items() if files.is_blank(entry.extent)]


def _chain(path: Path) -> list[Path]:
    """A link, and all that it leads through."""
    chain = [path.parent.resolve() / path.name]
    while chain[-1].is_symlink() and len(chain) < 16:
        target = chain[-1].parent / chain[-1].readlink()
        chain.append(target.parent.resolve() / target.name)
    return chain


def _own(path: Path) -> list[Path]:
    """The start of a shard's chain that nothing else uses.

    In the Hub's cache a snapshot links to a blob, which may link to a store that all repositories share. Any other
    link leads to a file that is not ours to delete.
    """
    chain = _chain(path)
    snapshots = next((parent for parent in chain[0].parents if parent.name == "snapshots"), None)
    if snapshots is None or not snapshots.parent.name.startswith("models--"):
        return chain[:1]
    cache = snapshots.parents[1]
    others = (p for pattern in ("*--*/snapshots/**/*", "*--*/blobs/*") for p in cache.glob(pattern) if p not in chain)
    used = {link for other in others if other.is_symlink() for link in _chain(other)}
    return [chain[0], *(link for link in chain[1:] if link not in used and link.is_relative_to(cache))]


def frees_space(path: Path) -> bool:
    """Not if other links keep the bytes."""
    return _own(path) == _chain(path) and (not path.exists() or path.stat().st_nlink == 1)


def release(folder: Path, name: str) -> None:
    """The ledger comes first: a shard that is gone and not named there looks like an unfinished download."""
    if not frees_space(folder / name):
        warnings.warn(f"Other links lead to the bytes of {folder / name}, so deleting it frees no space.", stacklevel=2)
    lines = ["# format_version 1", *sorted(files.reclaimed(folder) | {name}), ""]
    durable.write(folder / files.LEDGER, "\n".join(lines).encode())
    # The bytes first, so that after a kill the link still leads a rerun here.
    for link in reversed(_own(folder / name)):
        with durable.writing(link), suppress(FileNotFoundError):
            link.unlink()
