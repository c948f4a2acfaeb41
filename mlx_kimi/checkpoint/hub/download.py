"""Downloads one commit of a Hub repository into a folder, resumably. Nothing is written outside that folder."""

import shutil
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files, hashes, hub
from mlx_kimi.checkpoint.gguf import projector
from mlx_kimi.checkpoint.gguf.names import builds, choose_build, is_projector
from mlx_kimi.checkpoint.hub.transfer import Transfer
from mlx_kimi.errors import DownloadError, InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import Progress, format_size

FORMAT_VERSION = 1
_PARALLEL_FILES = 4
_MAX_EDITED_BYTES = 2**16  # A changed file below this size may hold the user's edits. A larger one is damaged.


class Download:
    """A resumable download of a Hub repository into a folder. The caller must hold the folder's lock.

    A record file in the folder pins the commit, and lists the files that have already been verified.
    """

    def __init__(self, repo: str, folder: Path, revision: str | None = None, build: str | None = None) -> None:
        self.repo = repo
        self.folder = folder
        self._lock = threading.Lock()
        path = folder / hashes.RECORD
        self._record: dict[str, Any] = files.read_json(path) if path.exists() else {}
        with files.parsing(path):
            if self._record:
                self._refuse_another(revision)
            if not self._record or build not in (None, self._record["build"]):
                self._list(revision, build)
            self.commit: str = self._record["commit"]
            self.files = {name: hub.File(file["size"], file["hash"]) for name, file in self._record["files"].items()}
        self._paths = {name: files.inside(folder, name, Path(repo)) for name in self.files}

    @property
    def has_begun(self) -> bool:
        return (self.folder / hashes.RECORD).exists()

    @property
    def entry(self) -> str:
        """The path within the folder by which the model is opened: a GGUF build's first file, or else "."."""
        return next((name for name in self.files if ".gguf" in name.lower()), ".")

    def keep_only_what_runs(self) -> None:
        """Leaves out the files that running the model does not take: code, pictures, and all but the best projector."""
        top_level = [name for name in self.files if "/" not in name]
        needed = [name for name in top_level if any(fnmatch(name, pattern) for pattern in hub.MODEL_FILES)]
        parts = next(iter(builds(self.files).values()), [])
        if parts and (self._record["build"] or not any(name.endswith(".safetensors") for name in needed)):
            needed = parts + sorted(filter(is_projector, self.files), key=projector.precision_rank)[:1]
        self.files = {name: self.files[name] for name in needed}
        self._record["files"] = {name: file._asdict() for name, file in self.files.items()}

    def remaining(self, name: str) -> int:
        """Returns how many bytes of a file have yet to be downloaded."""
        path = self._paths[name]
        if not path.exists():
            path = durable.partial_path(path)
        downloaded = path.stat().st_size if path.exists() else 0
        return max(0, self.files[name].size - downloaded)

    def fetch(self, names: Iterable[str], progress: Progress = lambda done, total: None) -> None:
        """Downloads and verifies the named files, smallest first and several at a time. Verified files are skipped."""
        names = sorted((name for name in names if not self._checked(name)), key=lambda name: self.files[name].size)
        total = sum(map(self.remaining, names))
        done = 0
        transfer = Transfer(self.repo, self.commit)
        if total > (free := shutil.disk_usage(self.folder).free):
            raise DownloadError(
                f"{self.repo} needs {format_size(total)} more, and {self.folder} has {format_size(free)} free. "
                "Free some space, or choose a larger drive."
            )
        if names:
            self._save()

        def advance(count: int) -> None:
            nonlocal done
            with self._lock:
                done += count
                progress(min(done, total - 1), total)

        with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
            try:
                for job in as_completed([threads.submit(self._fetch, transfer, name, advance) for name in names]):
                    job.result()
            finally:
                transfer.stop.set()
                threads.shutdown(cancel_futures=True)
        progress(total, total)

    def _refuse_another(self, revision: str | None) -> None:
        """Raises if the folder already holds a download of another repository or commit."""
        record = self._record
        if record["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format_version is {record['format_version']!r}")
        same = revision in (None, record["revision"]) or record["commit"].startswith(revision)
        if record["repo"] != self.repo or not (same or hub.commit_of(self.repo, revision) == record["commit"]):
            raise InputError(
                f"{self.folder} holds {record['repo']} at the commit {record['commit']}, and must not mix in another "
                "source. Choose another folder, or continue with that model and revision."
            )

    def _list(self, revision: str | None, build: str | None) -> None:
        """Fetches the commit and the chosen build's file list from the Hub into `_record`. Writes nothing to disk."""
        commit, listed = hub.listing(self.repo, self._record.get("commit", revision))
        chosen = {name: listed[name]._asdict() for name in choose_build(listed, build, self.repo)}
        start = {"format_version": FORMAT_VERSION, "repo": self.repo, "revision": revision, "checked": {}}
        self._record = start | self._record | {"commit": commit, "build": build, "files": chosen}

    def _stamp(self, name: str) -> list[int]:
        """Returns a file's size and modification time, which show whether it has changed since it was verified."""
        status = self._paths[name].stat()
        return [status.st_size, status.st_mtime_ns]

    def _checked(self, name: str) -> bool:
        """Returns whether a file was verified earlier and has not changed since."""
        return self._paths[name].exists() and self._record["checked"].get(name) == self._stamp(name)

    def _fetch(self, transfer: Transfer, name: str, advance: Callable[[int], None]) -> None:
        """Downloads one file unless a correct copy is there. A file that may be the user's is never overwritten."""
        path = self._paths[name]
        file = self.files[name]
        durable.make_folder(path.parent)
        intact = path.exists() and self._stamp(name)[0] == file.size
        if intact and file.hash is not None:
            intact = hashes.matches(path, file.hash, lambda _: transfer.pause(0))
        if not intact:
            if path.exists() and name not in self._record["checked"]:
                raise DownloadError(f"{path} is not the file that {self.repo} has. Move it away, or delete it.")
            if path.exists() and file.size < _MAX_EDITED_BYTES:
                raise DownloadError(f"{path} has changed since it was downloaded. Move it away, or delete it.")
            transfer.fetch(name, file, path, advance)
        with self._lock:
            self._record["checked"][name] = self._stamp(name)
            self._save()

    def _save(self) -> None:
        durable.write(self.folder / hashes.RECORD, durable.as_json(self._record))


@awake()
def download(repo: str, folder: Path, revision: str | None, build: str | None, progress: Progress) -> Download:
    """Downloads a repository, or one of its GGUF builds, into `folder`. It resumes an earlier attempt."""
    if not hub.is_id(repo):
        raise InputError(f"{repo!r} is not a name from `mlx_kimi models`, or a Hub id such as owner/name:BUILD.")
    with durable.working_in(folder, "download there"):
        result = Download(repo, folder, revision, build)
        result.fetch(result.files, progress)
    return result
