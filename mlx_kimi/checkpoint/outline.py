"""A Hub model's outline: sparse files of the true sizes that hold only their headers. Any reader can open it."""

import os
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from mlx_kimi.checkpoint import files, hub, release, shards, waste
from mlx_kimi.checkpoint.transfer import Transfer

_WHOLE = (release.CONFIG, waste.MANIFEST, waste.CODEBOOKS)
_WEIGHTS = ("model*.safetensors", waste.TRUNK, "experts-L*.bin")


def fetch(repo: str, scratch: Path) -> Path:
    commit, listed = hub.listing(repo)
    sizes, transfer = {name: file.size for name, file in listed.items() if "/" not in name}, Transfer(repo, commit)
    folder = scratch / repo
    folder.mkdir(parents=True)

    def start_of(name: str, count: int) -> bytes:
        return transfer.start_of(name, min(count, sizes[name]))

    def outline(name: str) -> None:
        count = sizes[name] if name in _WHOLE else 0
        if name.endswith(".safetensors"):
            count = 8 + int.from_bytes(start_of(name, 8), "little")
        path = files.inside(folder, name, Path(repo))
        path.write_bytes(start_of(name, min(count, shards.LARGEST_HEADER)))
        os.truncate(path, sizes[name])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(outline, [name for name in sizes if any(fnmatch(name, p) for p in _WHOLE + _WEIGHTS)]))
    return folder
