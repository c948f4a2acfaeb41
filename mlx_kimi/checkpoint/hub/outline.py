"""Makes a local "outline" of a Hub model: sparse files that have the true sizes but hold only the headers.

Any checkpoint reader can open an outline, so a model can be inspected or planned without downloading its weights.
"""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from mlx_kimi.checkpoint import files, hub, release, shards, waste
from mlx_kimi.checkpoint.gguf import header, names
from mlx_kimi.checkpoint.hub.address import Address
from mlx_kimi.checkpoint.hub.transfer import Transfer
from mlx_kimi.errors import DownloadError

_SMALL_FILES = (release.CONFIG, waste.MANIFEST, waste.CODEBOOKS)  # small files that are fetched in full
_WEIGHT_FILES = ("model*.safetensors", waste.TRUNK, "experts-L*.bin")


@contextmanager
def fetched(model: str) -> Iterator[Path]:
    """Yields the path of a temporary outline of `model`, which must be an `Address`."""
    address = Address.parse(model)
    assert address
    repo, build, revision, file = address
    with tempfile.TemporaryDirectory() as scratch:
        with hub.reaching(repo):
            commit, listed = hub.listing(repo, revision)
            chosen = _choose_files(repo, listed, file, build)
            folder = Path(scratch, repo)
            folder.mkdir(parents=True)
            transfer = Transfer(repo, commit)
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(lambda name: _write_outline(transfer, name, listed[name].size, folder), chosen))
        yield folder / file if file else folder


def _choose_files(repo: str, listed: dict[str, hub.File], file: str | None, build: str | None) -> list[str]:
    """Returns the files to outline: a safetensors model or container, or else one GGUF build and the projectors."""
    if file and file not in listed:
        raise DownloadError(f"{repo} has no file {file}.")
    if not file and not build:
        patterns = _SMALL_FILES + _WEIGHT_FILES
        chosen = [name for name in listed if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)]
        if any(name not in _SMALL_FILES for name in chosen):
            return chosen
    if file:
        chosen = next((parts for parts in names.builds(listed).values() if file in parts), [file])
    else:
        chosen = [name for name in names.choose_build(listed, build, repo) if names.parse(name)]
    return chosen + [name for name in listed if names.is_projector(name) and name not in chosen]


def _write_outline(transfer: Transfer, name: str, size: int, folder: Path) -> None:
    """Fetches one file's header (or all of a small file), and writes it as a sparse file of `size` bytes."""
    path = files.inside(folder, name, Path(transfer.repo))
    received = bytearray()

    def read(offset: int, count: int) -> bytes:
        data = transfer.read(name, offset, min(count, size - offset))
        received.extend(data)
        return data

    if name in _SMALL_FILES:
        read(0, min(size, shards.MAX_HEADER_BYTES))
    elif name.endswith(".safetensors"):
        header_length = shards.header_length(Path(name), read(0, 8), size)
        read(8, header_length)
    elif gguf_name := names.parse(name):
        # Of a GGUF's raw parts, only the first has a header.
        has_header = gguf_name.kind != "raw" or transfer.read(name, 0, min(4, size)) == header.MAGIC
        if has_header:
            header.parse(Path(name), size, read)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(received)
    os.truncate(path, size)
