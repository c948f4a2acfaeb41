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
_PARTIAL_SUFFIXES = (".part", ".incomplete", ".aria2", ".crdownload", ".download")  # what downloaders leave midway
_WASTE_STATE = ".download-state"  # the file in which WASTE's downloader lists the shards that it has finished


def check_source(source: Source, progress: Progress) -> None:
    """Raise unless the source's shards can be deleted, are fully downloaded, and match any hashes from the Hub.

    Every shard on disk is checked first, because after the first deletion a bad one can no longer be worked around.
    """
    folder = source.folder
    known = hashes.published(folder)
    present = [name for name in source.headers if source.has(name)]
    if not os.access(folder, os.W_OK):
        raise WriteError(f"{folder} is read-only, so its shards cannot be reclaimed. Leave out --reclaim.")
    unhashed = [name for name in present if name not in known]
    problems = [f"it lacks {name}" for name in known if name not in source.headers and not source.has(name)]
    if unhashed:
        problems += _signs_of_partial_download(source, unhashed)
    if problems:
        raise CheckpointError(
            f"The download in {folder} is incomplete: {problems[0]}. Finish it first. {_NOTHING_DELETED}"
        )
    total = sum(source.headers[name][1] for name in present if name in known)
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress(done, total)

    for name in present:
        if name in known and not hashes.matches(folder / name, known[name], advance):
            raise CheckpointError(
                f"{folder / name} does not match the Hub's hash. {files.REDOWNLOAD} {_NOTHING_DELETED}"
            )
    if unhashed:
        warnings.warn(
            f"No hashes came with the shards in {folder}, so only their structure was checked. "
            "`mlx_kimi download` into that folder would check them against the Hub.",
            stacklevel=2,
        )


def _signs_of_partial_download(source: Source, unhashed: list[str]) -> list[str]:
    """Phrases that describe any evidence that these shards, which have no hashes, were not fully downloaded."""
    folder = source.folder
    signs = []
    for path in [*folder.iterdir(), *folder.glob(".cache/huggingface/download/*")]:
        if path.suffix in _PARTIAL_SUFFIXES and not path.name.startswith(files.LEDGER):
            signs.append(f"{path.name} is there")
    if (folder / _WASTE_STATE).exists():
        finished = files.read_small(folder / _WASTE_STATE).decode(errors="replace")
        signs += [f"{_WASTE_STATE} does not name {name}" for name in unhashed if name not in finished]
    signs += [f"{tensor} in {name} is all zeros" for name in unhashed for tensor in _zero_matrices(source, name)]
    return signs


def _zero_matrices(source: Source, name: str) -> list[str]:
    """The names of a shard's matrices that are all zeros, as they are in space that a download never filled."""
    header = shards.parse_header(source.folder / name, *source.headers[name])
    matrices = {key: entry for key, entry in header.items() if len(entry.shape) > 1 and min(entry.shape[-2:]) > 1}
    return [key for key, entry in matrices.items() if files.is_blank(entry.extent)]


def _symlink_chain(path: Path) -> list[Path]:
    """`path`, followed by each symbolic link that it leads through, and finally the real file."""
    chain = [path.parent.resolve() / path.name]
    while chain[-1].is_symlink() and len(chain) < 16:
        target = chain[-1].parent / chain[-1].readlink()
        chain.append(target.parent.resolve() / target.name)
    return chain


def _deletable_paths(path: Path) -> list[Path]:
    """A shard's path, and those of the links and files behind it that nothing else uses.

    In the Hub's cache a snapshot links to a blob, which may link to a store that all repositories share. Outside that
    cache only the link itself is deleted, because the file that it leads to is not ours.
    """
    chain = _symlink_chain(path)
    snapshots = next((parent for parent in chain[0].parents if parent.name == "snapshots"), None)
    if snapshots is None or not snapshots.parent.name.startswith("models--"):
        return chain[:1]
    cache = snapshots.parents[1]
    used_elsewhere: set[Path] = set()
    for pattern in ("*--*/snapshots/**/*", "*--*/blobs/*"):
        for other in cache.glob(pattern):
            if other not in chain and other.is_symlink():
                used_elsewhere.update(_symlink_chain(other))
    return [chain[0], *(link for link in chain[1:] if link not in used_elsewhere and link.is_relative_to(cache))]


def frees_space(path: Path) -> bool:
    """Whether deleting this shard frees its space. It does not if other symbolic or hard links keep the bytes."""
    return _deletable_paths(path) == _symlink_chain(path) and (not path.exists() or path.stat().st_nlink == 1)


def delete_shard(folder: Path, name: str) -> None:
    """Add a shard to the folder's ledger of reclaimed shards, and then delete it.

    The ledger is written first, because a missing shard that it does not list looks like an unfinished download.
    """
    if not frees_space(folder / name):
        warnings.warn(f"Other links lead to the bytes of {folder / name}, so deleting it frees no space.", stacklevel=2)
    lines = ["# format_version 1", *sorted(files.reclaimed(folder) | {name}), ""]
    durable.write(folder / files.LEDGER, "\n".join(lines).encode())
    # Delete the real file before its links. If the process is killed midway, a link remains for the next run to find.
    for link in reversed(_deletable_paths(folder / name)):
        with durable.writing(link), suppress(FileNotFoundError):
            link.unlink()
