"""Opening the model that a conversion reads, from disk or from the Hub."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import files, hashes, hub, release, shards
from mlx_kimi.checkpoint.hub.download import Download
from mlx_kimi.checkpoint.hub.transfer import Transfer
from mlx_kimi.errors import CheckpointError, DownloadError, InputError
from mlx_kimi.utils import durable

_HEADERS = "headers.json.gz"  # the file, in the work folder, that keeps every shard's header
_STAGING = "source"  # the folder, in the work folder, that shards are downloaded into


class Source:
    """The model that is being converted. Some of its shards may be deleted already, and some may still be on the Hub.

    With `stream`, a Hub model that is not in the Hub's cache is downloaded into `work`, one shard at a time.
    """

    def __init__(self, model: str, work: Path, resuming: bool, stream: bool, confirm: hub.Confirm) -> None:
        self._work = work
        self.download: Download | None = None  # set only if shards are downloaded during the conversion
        self.headers: dict[str, tuple[bytes, int]] = {}  # each safetensors shard's header and file size, by name
        folder = checkpoint.local_path(model)
        if folder is None and not hub.is_id(model):
            raise InputError(f"{model} is not on this machine. Fetch it with `mlx_kimi download`.")
        if folder is None and not (work / _STAGING / hashes.RECORD).exists():
            # A snapshot in the Hub's cache that lacks shards is used only if this conversion began from it.
            if resuming or checkpoint.open_local(model):
                folder = hub.cached(model, [release.CONFIG])
            if folder is None and not stream:
                folder = checkpoint.open_or_download(model, confirm).folder
        self.folder = folder or work / _STAGING
        if folder is None:
            durable.make_folder(self.folder)
            self.download = Download(model, self.folder)
            if release.CONFIG not in self.download.files:
                raise InputError(
                    f"{model} is not a safetensors release. Fetch it with `mlx_kimi download`, and run it as it is."
                )
            self.download.fetch(filter(_is_small_file, self.download.files))
        if checkpoint.is_release(self.folder):
            self._read_headers(self._saved_headers() if resuming else {})
            entries = shards.entries(self.folder, {self.folder / name: header for name, header in self.headers.items()})
            self.checkpoint = release.assemble(self.folder, files.read_json(self.folder / release.CONFIG), entries)
        else:
            self.checkpoint = checkpoint.open_path(self.folder)
            self.checkpoint.require_whole()
            if checkpoint.text_path(self.folder) != self.folder:
                raise InputError(f"{self.folder} holds only a trunk. Convert from {self.checkpoint.origin}.")
            self.folder = self.checkpoint.folder
        self.name_of = cache(lambda path: path.relative_to(self.folder).as_posix())

    def has(self, name: str) -> bool:
        """Whether this file of the source is on disk now."""
        return (self.folder / name).exists()

    def bytes_to_fetch(self, name: str) -> int:
        return self.download.remaining(name) if self.download else 0

    def fingerprints(self, names: Iterable[str]) -> dict[str, str]:
        """Fingerprints of the config, and of each file in `names` that is on disk."""
        config = hashlib.sha256(durable.as_json(self.checkpoint.config)).hexdigest()[:32]
        return {"config": config, **{name: hashes.fingerprint(self.folder / name) for name in names if self.has(name)}}

    def save_headers(self) -> None:
        """Save the shards' headers, so that a later run plans the same steps even after shards have been deleted."""
        saved = {name: [text.decode("latin-1"), size] for name, (text, size) in self.headers.items()}
        durable.make_folder(self._work)
        durable.write(
            self._work / _HEADERS, gzip.compress(durable.as_json({"format_version": 1, "shards": saved}), 1, mtime=0)
        )

    def _saved_headers(self) -> dict[str, tuple[bytes, int]]:
        path = self._work / _HEADERS
        data = files.read_small(path)
        try:
            saved = json.loads(gzip.decompress(data))["shards"]
            return {name: (text.encode("latin-1"), size) for name, (text, size) in saved.items()}
        except (OSError, EOFError, zlib.error, ValueError, KeyError) as error:
            raise CheckpointError(f"{path} is damaged ({error}). Convert into another folder.") from error

    def _read_headers(self, saved: dict[str, tuple[bytes, int]]) -> None:
        """Fill `self.headers`. A header comes from the shard on disk, or else from `saved`, or else from the Hub."""

        def header(name: str) -> tuple[bytes, int]:
            if name in saved and not self.has(name):
                return saved[name]
            if self.has(name) or not self.download:
                return shards.header_text(self.folder / name)
            if name not in self.download.files:
                raise DownloadError(f"{self.download.repo} lacks {name}, which its index names.")
            transfer = Transfer(self.download.repo, self.download.commit)
            size = self.download.files[name].size
            length = shards.header_length(self.folder / name, transfer.read(name, 0, min(8, size)), size)
            return transfer.read(name, 8, length), size

        absent = [*saved, *(self.download.files if self.download else ())]
        names = [path.relative_to(self.folder).as_posix() for path in shards.listed(self.folder, absent)]
        with ThreadPoolExecutor(8) as threads:
            self.headers = dict(zip(names, threads.map(header, names), strict=True))


def _is_small_file(name: str) -> bool:
    """Whether a repository's file is a top-level config, tokenizer or licence file."""
    return "/" not in name and any(fnmatch(name, pattern) for pattern in (*hub.TEXT_FILES, "LICENSE*"))
