"""A Hub model's outline: sparse files of the true sizes that hold only their headers. Any reader can open it."""

import os
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from mlx_kimi.checkpoint import files, hub, release, shards, waste
from mlx_kimi.checkpoint.waste_bank import HEADER

_WHOLE = (release.CONFIG, waste.MANIFEST, waste.CODEBOOKS)
_WEIGHTS = ("model*.safetensors", waste.TRUNK, "experts-L*.bin")


def fetch(repo: str, scratch: Path) -> Path:
    import huggingface_hub

    commit, sizes = hub.listing(repo)
    folder = scratch / repo
    folder.mkdir(parents=True)

    def start_of(name: str, count: int) -> bytes:
        """Stops there, even if the server ignores the range."""
        headers = {**huggingface_hub.utils.build_hf_headers(), "Range": f"bytes=0-{count - 1}"}
        url, data = huggingface_hub.hf_hub_url(repo, name, revision=commit), bytearray()
        with huggingface_hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=60
        ) as response:
            response.raise_for_status()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= count:
                    break
        return bytes(data[:count])

    def outline(name: str) -> None:
        count = sizes[name] if name in _WHOLE else HEADER.size
        if name.endswith(".safetensors"):
            count = 8 + int.from_bytes(start_of(name, 8), "little")
        path = files.inside(folder, name, Path(repo))
        path.write_bytes(start_of(name, min(count, shards.LARGEST_HEADER)))
        os.truncate(path, sizes[name])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(outline, [name for name in sizes if any(fnmatch(name, p) for p in _WHOLE + _WEIGHTS)]))
    return folder
