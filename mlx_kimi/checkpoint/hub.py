"""Models on the Hugging Face Hub. Only data files are fetched, never code."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from mlx_kimi.errors import DownloadError, Error
from mlx_kimi.units import GB, format_size

ASK_ABOVE = 20 * GB
TIMEOUT = 5  # seconds for the Hub's first answer
TEXT_FILES = ["*.json", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
MODEL_FILES = [*TEXT_FILES, "model*.safetensors", "trunk.bin", "codebooks.bin", "experts-L*.bin"]

Confirm = Callable[[str], bool]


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


def listing(repo: str) -> tuple[str, dict[str, int]]:
    """The newest commit, and the size of each file at the top of it."""
    import huggingface_hub

    with reaching(repo):
        api = huggingface_hub.HfApi()
        commit = api.model_info(repo, timeout=TIMEOUT).sha or "main"
        tree = api.list_repo_tree(repo, revision=commit)
        return commit, {file.path: file.size for file in tree if isinstance(file, huggingface_hub.RepoFile)}


def download(repo: str, patterns: list[str], confirm: Confirm) -> Path:
    import huggingface_hub

    commit, sizes = listing(repo)
    names = [name for name in sizes if any(fnmatch(name, pattern) for pattern in patterns)]
    absent = [n for n in names if not isinstance(huggingface_hub.try_to_load_from_cache(repo, n, revision=commit), str)]
    size, cache = sum(sizes[name] for name in absent), Path(huggingface_hub.constants.HF_HUB_CACHE)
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
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise DownloadError(
            f"{repo} is not a folder here, and the Hub did not supply it ({reason}). "
            "Check the name and the network, and run `hf auth login` if the model is gated."
        ) from error
