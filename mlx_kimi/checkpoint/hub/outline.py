"""A Hub model's outline: sparse files of the true sizes that hold only their headers. Any reader can open it."""

import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import unquote

from mlx_kimi.checkpoint import files, hub, release, shards, waste
from mlx_kimi.checkpoint.gguf import header, names
from mlx_kimi.checkpoint.hub.transfer import Transfer
from mlx_kimi.errors import DownloadError

_WHOLE = (release.CONFIG, waste.MANIFEST, waste.CODEBOOKS)
_WEIGHTS = ("model*.safetensors", waste.TRUNK, "experts-L*.bin")
_ADDRESS = re.compile(
    r"(?:hf://|https://(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<build>[\w.-]+)|(?:/(?:resolve|blob)/(?P<revision>[^/]+))?/(?P<file>[^?]+\.gguf[^/?]*)(?:\?.*)?)?"
)


def is_remote(model: object) -> bool:
    """owner/name, owner/name:BUILD or owner/name/path/file.gguf, or that file's address on the Hub."""
    if not isinstance(model, str) or not (match := _ADDRESS.fullmatch(model)):
        return False
    return not Path(model.split("/")[0] if match["file"] else model).exists()


@contextmanager
def fetched(model: str) -> Iterator[Path]:
    match = _ADDRESS.fullmatch(model)
    assert match
    repo, file = match["repo"], match["file"] and unquote(match["file"])
    with tempfile.TemporaryDirectory() as scratch:
        with hub.reaching(repo):
            commit, listed = hub.listing(repo, match["revision"])
            if file and file not in listed:
                raise DownloadError(f"{repo} has no file {file}.")
            chosen = [name for name in listed if "/" not in name and any(fnmatch(name, p) for p in _WHOLE + _WEIGHTS)]
            if file or match["build"] or not set(chosen) - set(_WHOLE):
                build = next((own for own in names.builds(listed).values() if file in own), [file]) if file else None
                chosen = build or [
                    name for name in names.choose_build(listed, match["build"], repo) if names.parse(name)
                ]
                chosen += [name for name in listed if names.is_projector(name) and name not in chosen]
            folder, transfer = Path(scratch, repo), Transfer(repo, commit)
            folder.mkdir(parents=True)
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(lambda name: _outline(transfer, name, listed[name].size, folder), chosen))
        yield folder / file if file else folder


def _outline(transfer: Transfer, name: str, size: int, folder: Path) -> None:
    path, start = files.inside(folder, name, Path(transfer.repo)), bytearray()

    def read(offset: int, count: int) -> bytes:
        start.extend(data := transfer.read(name, offset, min(count, size - offset)))
        return data

    if name in _WHOLE:
        read(0, min(size, shards.LARGEST_HEADER))
    elif name.endswith(".safetensors"):
        read(8, shards.header_length(Path(name), read(0, 8), size))
    elif (own := names.parse(name)) and (own.kind != "raw" or transfer.read(name, 0, min(4, size)) == header.MAGIC):
        header.parse(Path(name), size, read)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(start)
    os.truncate(path, size)
