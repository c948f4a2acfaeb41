"""Lists and downloads models on the Hugging Face Hub. Only data files are fetched, never code."""

import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from mlx_kimi.checkpoint import hashes
from mlx_kimi.errors import DownloadError, Error
from mlx_kimi.utils import ipython
from mlx_kimi.utils.units import GB, format_size

ASK_ABOVE = 20 * GB  # A larger download needs the user's confirmation.
TIMEOUT = 5  # seconds to wait for the Hub's first answer
_MAX_RETRIES = 8
_MAX_RETRIES_WHEN_RATE_LIMITED = 30
TEXT_FILES = ["*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
MODEL_FILES = [*TEXT_FILES, "model*.safetensors", "trunk.bin", "codebooks.bin", "experts-L*.bin"]

Confirm = Callable[[str], bool]  # asks the user a yes-or-no question


class HoldsBuildsError(DownloadError):
    """A repository has GGUF builds in place of the safetensors that were looked for."""


class File(NamedTuple):
    """The size of a file in a Hub repository, and its hash if the Hub gives one."""

    size: int
    hash: str | None


def is_id(name: str) -> bool:
    """Returns whether `name` has the shape of a Hub repository id, owner/name."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) is not None


def ask_at_terminal(question: str) -> bool:
    """Asks a yes-or-no question on the terminal, or in the notebook. With neither, the answer is no."""
    if ipython.in_notebook():
        with suppress(NotImplementedError):  # which IPython raises if nobody can type, as when a program runs the cells
            return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def cached(repo: str, patterns: list[str]) -> Path | None:
    """Returns the repository's snapshot folder in the local Hub cache, or None if it is absent or incomplete.

    The network is not used.
    """
    try:
        return _snapshot(repo, patterns, offline=True)
    except (OSError, ValueError):
        return None


def reason(error: Exception) -> str:
    """Returns the first line of an error's message without URL query strings, which may hold a signature."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return re.sub(r"\?\S+", "", lines[0]).rstrip(".")


def wait_after(error: Exception, failures: int) -> float | None:
    """Returns the seconds to wait before retrying a request that has failed `failures` times, or None to give up.

    A busy server gets the delay that it asks for, up to 15 minutes. Otherwise the delay grows exponentially.
    """
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", 500)
    headers = getattr(response, "headers", {})
    if status < 500 and status not in (408, 429):
        return None
    if failures > (_MAX_RETRIES_WHEN_RATE_LIMITED if status == 429 else _MAX_RETRIES):
        return None
    asked = re.match(r"(\d+)$", headers.get("Retry-After", "")) or re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    if asked:
        return min(int(asked[1]), 900)
    return min(2.0 ** (failures - 3), 60) if failures > 1 else 0.0


def _call_api(repo: str, request: Callable[[Any], Any]) -> Any:
    """Returns `request(HfApi())`. It retries while the Hub says that it is busy, but not if it cannot be reached."""
    import huggingface_hub

    failures = count(1)
    with reaching(repo):
        while True:
            try:
                return request(huggingface_hub.HfApi())
            except huggingface_hub.errors.HfHubHTTPError as error:
                if (seconds := wait_after(error, next(failures))) is None:
                    raise
                time.sleep(seconds)


def commit_of(repo: str, revision: str | None) -> str:
    """Asks the Hub which commit a branch or tag points to. None means the default branch."""
    info = _call_api(repo, lambda api: api.model_info(repo, revision=revision, timeout=TIMEOUT))
    return info.sha or revision or "main"


def listing(repo: str, revision: str | None = None) -> tuple[str, dict[str, File]]:
    """Returns the commit of `revision`, and the repository's files at that commit by path."""
    commit = commit_of(repo, revision)
    found = {}
    for entry in _call_api(repo, lambda api: list(api.list_repo_tree(repo, revision=commit, recursive=True))):
        if hasattr(entry, "blob_id"):
            digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
            found[entry.path] = File(entry.size, digest if hashes.is_hash(digest) else None)
    return commit, found


def download_to_cache(repo: str, patterns: list[str], confirm: Confirm) -> Path:
    """Downloads a repository's top-level files that match `patterns` into the Hub's cache, and returns their folder.

    It first checks the free space, and asks `confirm` if the download is large.
    """
    import huggingface_hub

    commit, listed = listing(repo)
    names = [name for name in listed if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)]
    if patterns is MODEL_FILES and any(".gguf" in name for name in listed) and not any(map(_is_weights, names)):
        raise HoldsBuildsError(f"{repo} holds GGUF builds. Fetch one with `mlx_kimi download`, and give its folder.")
    size = 0
    for name in names:
        if not isinstance(huggingface_hub.try_to_load_from_cache(repo, name, revision=commit), str):
            size += listed[name].size
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    require_consent(repo, size, cache, confirm)
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if size > free:
        raise DownloadError(
            f"{repo} needs {format_size(size)}, and {cache} has {format_size(free)} free. "
            "Set HF_HUB_CACHE to a folder on a larger drive."
        )
    with reaching(repo):
        return _snapshot(repo, patterns, offline=False)


def require_consent(model: str, size: int, folder: Path, confirm: Confirm) -> None:
    if size > ASK_ABOVE and not confirm(f"Download {format_size(size)} of {model} into {folder}?"):
        raise DownloadError(
            f"{model} needs a download of {format_size(size)}, which was not confirmed. "
            "Pass --yes, or confirm=lambda question: True in Python."
        )


def _is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def _snapshot(repo: str, patterns: list[str], offline: bool) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=offline))


@contextmanager
def reaching(repo: str) -> Iterator[None]:
    """Turns any exception from the Hub's client or its HTTP library into a DownloadError that names `repo`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise DownloadError(
            f"{repo} is not a folder here, and the Hub did not supply it ({reason(error)}). "
            "Check the name and the network, and run `hf auth login` if the model is gated."
        ) from error
