"""A Hub repository at one commit, copied into a folder. Nothing is written anywhere else."""

import shutil
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files, hashes, hub
from mlx_kimi.checkpoint.gguf.names import choose_build
from mlx_kimi.checkpoint.hub.transfer import Transfer
from mlx_kimi.errors import DownloadError, InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import Progress, format_size

FORMAT_VERSION = 1
_AT_ONCE = 4
_EDITABLE = 2**16  # a smaller file that differs may hold the user's edits; a larger one is damaged


class Download:
    """The folder's record fixes the commit, and notes each file that has been checked. Hold the folder's lock."""

    def __init__(self, repo: str, folder: Path, revision: str | None = None, build: str | None = None) -> None:
        self.repo, self.folder, self._lock = repo, folder, threading.Lock()
        path = folder / hashes.RECORD
        self._record: dict[str, Any] = files.read_json(path) if path.exists() else {}
        with files.parsing(path):
            if self._record:
                self._refuse_another(revision)
            if not self._record or build not in (None, self._record["build"]):
                self._list(revision, build)
            self.commit: str = self._record["commit"]
            self.files = {name: hub.File(f["size"], f["hash"]) for name, f in self._record["files"].items()}
        self._paths = {name: files.inside(folder, name, Path(repo)) for name in self.files}

    def remaining(self, name: str) -> int:
        """Bytes still to arrive."""
        path, size = self._paths[name], self.files[name].size
        held = path if path.exists() else durable.draft_of(path)
        return max(0, size - (held.stat().st_size if held.exists() else 0))

    def fetch(self, names: Iterable[str], progress: Progress = lambda done, total: None) -> None:
        names = sorted((name for name in names if not self._checked(name)), key=lambda name: self.files[name].size)
        total, done, transfer = sum(map(self.remaining, names)), 0, Transfer(self.repo, self.commit)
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

        with ThreadPoolExecutor(_AT_ONCE) as threads:
            try:
                for job in as_completed([threads.submit(self._fetch, transfer, name, advance) for name in names]):
                    job.result()
            finally:
                transfer.stop.set()
                threads.shutdown(cancel_futures=True)
        progress(total, total)

    def _refuse_another(self, revision: str | None) -> None:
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
        commit, listed = hub.listing(self.repo, self._record.get("commit", revision))
        chosen = {name: listed[name]._asdict() for name in choose_build(listed, build, self.repo)}
        start = {"format_version": FORMAT_VERSION, "repo": self.repo, "revision": revision, "checked": {}}
        self._record = start | self._record | {"commit": commit, "build": build, "files": chosen}

    def _stamp(self, name: str) -> list[int]:
        status = self._paths[name].stat()
        return [status.st_size, status.st_mtime_ns]

    def _checked(self, name: str) -> bool:
        return self._paths[name].exists() and self._record["checked"].get(name) == self._stamp(name)

    def _fetch(self, transfer: Transfer, name: str, advance: Callable[[int], None]) -> None:
        path, file = self._paths[name], self.files[name]
        durable.make_folder(path.parent)
        whole = path.exists() and self._stamp(name)[0] == file.size
        if not (whole and (file.hash is None or hashes.matches(path, file.hash, lambda _: transfer.pause(0)))):
            if path.exists() and name not in self._record["checked"]:
                raise DownloadError(f"{path} is not the file that {self.repo} has. Move it away, or delete it.")
            if path.exists() and file.size < _EDITABLE:
                raise DownloadError(f"{path} has changed since it was downloaded. Move it away, or delete it.")
            transfer.fetch(name, file, path, advance)
        with self._lock:
            self._record["checked"][name] = self._stamp(name)
            self._save()

    def _save(self) -> None:
        durable.write(self.folder / hashes.RECORD, durable.as_json(self._record))


@awake()
def download(repo: str, folder: Path, revision: str | None, build: str | None, progress: Progress) -> Download:
    if not hub.is_id(repo):
        raise InputError(f"{repo!r} is not a Hub id. Write it like owner/name, and name a GGUF build with --build.")
    with durable.working_in(folder, "download there"):
        copy = Download(repo, folder, revision, build)
        copy.fetch(copy.files, progress)
    return copy
