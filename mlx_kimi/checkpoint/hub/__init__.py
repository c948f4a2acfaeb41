"""Models on the Hugging Face Hub. Only data files are fetched, never code."""

import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from mlx_kimi.checkpoint import hashes
from mlx_kimi.errors import DownloadError, Error
from mlx_kimi.utils.units import GB, format_size

ASK_ABOVE = 20 * GB
TIMEOUT = 5  # seconds for the Hub's first answer
_TRIES = 8
TEXT_FILES = ["*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
MODEL_FILES = [*TEXT_FILES, "model*.safetensors", "trunk.bin", "codebooks.bin", "experts-L*.bin"]

Confirm = Callable[[str], bool]


class File(NamedTuple):
    size: int
    hash: str | None


def is_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) is not None


def ask_at_terminal(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def cached(repo: str, patterns: list[str]) -> Path | None:
    """The snapshot in the Hub's cache, if it is complete. The Hub is not asked."""
    try:
        return _snapshot(repo, patterns, offline=True)
    except (OSError, ValueError):
        return None


def reason(error: Exception) -> str:
    """Without the query of a signed address."""
    return re.sub(r"\?\S+", "", (str(error).strip().splitlines() or [type(error).__name__])[0]).rstrip(".")


def wait_after(error: Exception, failures: int) -> float | None:
    """Seconds until the next try, or None if that would not help. A busy server is given as long as it asks for."""
    response = getattr(error, "response", None)
    status, headers = getattr(response, "status_code", 500), getattr(response, "headers", {})
    if (status < 500 and status not in (408, 429)) or failures > (30 if status == 429 else _TRIES):
        return None
    asked = re.match(r"(\d+)$", headers.get("Retry-After", "")) or re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return min(int(asked[1]), 900) if asked else min(2.0 ** (failures - 3), 60) * (failures > 1)


def _ask(repo: str, question: Callable[[Any], Any]) -> Any:
    """Waits for a Hub that says it is busy, but not for one that cannot be reached."""
    import huggingface_hub

    failures = count(1)
    with reaching(repo):
        while True:
            try:
                return question(huggingface_hub.HfApi())
            except huggingface_hub.errors.HfHubHTTPError as error:
                if (seconds := wait_after(error, next(failures))) is None:
                    raise
                time.sleep(seconds)


def commit_of(repo: str, revision: str | None) -> str:
    return _ask(repo, lambda api: api.model_info(repo, revision=revision, timeout=TIMEOUT)).sha or revision or "main"


def listing(repo: str, revision: str | None = None) -> tuple[str, dict[str, File]]:
    """The commit, and its files."""
    commit, found = commit_of(repo, revision), {}
    for entry in _ask(repo, lambda api: list(api.list_repo_tree(repo, revision=commit, recursive=True))):
        if hasattr(entry, "blob_id"):
            digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
            found[entry.path] = File(entry.size, digest if hashes.is_hash(digest) else None)
    return commit, found


def download(repo: str, patterns: list[str], confirm: Confirm) -> Path:
    import huggingface_hub

    commit, listed = listing(repo)
    names = [name for name in listed if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)]
    if patterns is MODEL_FILES and any(".gguf" in name for name in listed) and not any(map(_is_weights, names)):
        raise DownloadError(f"{repo} holds GGUF builds. Fetch one with `mlx_kimi download`, and give its folder.")
    absent = [n for n in names if not isinstance(huggingface_hub.try_to_load_from_cache(repo, n, revision=commit), str)]
    size, cache = sum(listed[name].size for name in absent), Path(huggingface_hub.constants.HF_HUB_CACHE)
    if size > ASK_ABOVE and not confirm(f"Download {format_size(size)} of {repo} into {cache}?"):
        raise DownloadError(
            f"{repo} needs a download of {format_size(size)}, which was not confirmed. "
            "Pass --yes, or confirm=lambda question: True in Python."
        )
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if size > free:
        raise DownloadError(
            f"{repo} needs {format_size(size)}, and {cache} has {format_size(free)} free. "
            "Set HF_HUB_CACHE to a folder on a larger drive."
        )
    with reaching(repo):
        return _snapshot(repo, patterns, offline=False)


def _is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def _snapshot(repo: str, patterns: list[str], offline: bool) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=offline))


@contextmanager
def reaching(repo: str) -> Iterator[None]:
    """Turns the many exceptions of the Hub's client and of its HTTP library into ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise DownloadError(
            f"{repo} is not a folder here, and the Hub did not supply it ({reason(error)}). "
            "Check the name and the network, and run `hf auth login` if the model is gated."
        ) from error
