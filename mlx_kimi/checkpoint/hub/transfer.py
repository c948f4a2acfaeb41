"""One file of a Hub repository, over HTTP, on a connection that may fail at any byte."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlx_kimi.checkpoint import files, hashes, hub
from mlx_kimi.checkpoint.ranges import Extent
from mlx_kimi.errors import DownloadError
from mlx_kimi.utils import durable

_SPAN = 2**30  # bytes asked for at a time: the Hub's storage refuses a request for more than 50 GB
_COPIES = 3  # of a file that are fetched, before its wrong hash is blamed on the server


class StoppedError(Exception):
    """Another file failed, or the user interrupted."""


class UncachedAppender:
    """Appends to an unbuffered file past macOS's file cache, where a terabyte would evict every other program.

    Such a write must start on a page, in the file and in memory. So each writes the file's last, partial page again,
    and no byte is held back for a kill to lose.
    """

    def __init__(self, file: BinaryIO) -> None:
        files.bypass_mac_cache(file.fileno())
        size = os.fstat(file.fileno()).st_size
        self._file, self._page_start = file, size - size % files.PAGE
        self._partial_page = os.pread(file.fileno(), files.PAGE, self._page_start)

    def append(self, data: bytes) -> None:
        data = self._partial_page + data
        aligned = files.aligned_buffer(len(data))
        aligned[:] = np.frombuffer(data, np.uint8)
        self._file.seek(self._page_start)
        while len(aligned):
            aligned = aligned[self._file.write(aligned.data) :]
        whole_pages = len(data) - len(data) % files.PAGE
        self._page_start, self._partial_page = self._page_start + whole_pages, data[whole_pages:]


@dataclass
class Transfer:
    repo: str
    commit: str
    stop: threading.Event = field(default_factory=threading.Event)

    def read(self, name: str, offset: int, count: int) -> bytes:
        return b"".join(self._chunks(name, offset, offset + count))

    def fetch(self, name: str, file: hub.File, path: Path, advance: Callable[[int], None]) -> None:
        """Continues the draft of `path`, which gets its name only once its hash is right."""
        draft = durable.draft_of(path)
        for _ in range(_COPIES):
            digest = hashes.hasher(file.hash or "", file.size)
            with durable.writing(draft), draft.open("r+b" if draft.exists() else "x+b", buffering=0) as output:
                held = output.truncate(min(file.size, os.fstat(output.fileno()).st_size))
                for block in hashes.blocks(Extent(draft, 0, held)):
                    self.pause(0)
                    digest.update(block)
                appender = UncachedAppender(output)
                for chunk in self._chunks(name, held, file.size):
                    digest.update(chunk)
                    advance(len(chunk))
                    appender.append(chunk)
                durable.flush(output.fileno())
            if file.hash in (None, digest.hexdigest()):
                durable.publish(path)
                return
            with durable.writing(draft):
                draft.unlink()
            advance(-file.size)
        raise DownloadError(
            f"{name} of {self.repo} arrived with a wrong hash {_COPIES} times, and was discarded. "
            "The server, or a proxy on the way, is sending wrong bytes. Try again later."
        )

    def pause(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise StoppedError

    def _chunks(self, name: str, start: int, end: int) -> Iterator[bytes]:
        """Only failures in a row count against the tries."""
        failures = 0
        while start < end:
            try:
                for chunk in self._request(name, start, min(end, start + _SPAN)):
                    start, failures = start + len(chunk), 0
                    yield chunk
                    self.pause(0)
            except StoppedError:
                raise
            except Exception as error:  # the HTTP library's many kinds
                failures += 1
                if (seconds := hub.wait_after(error, failures)) is None:
                    raise DownloadError(
                        f"Cannot fetch {name} of {self.repo} ({hub.reason(error)}). Check the network, and run "
                        "`hf auth login` if the model is gated. The same command continues from what has arrived."
                    ) from error
                self.pause(seconds)

    def _request(self, name: str, start: int, end: int) -> Iterator[bytes]:
        import huggingface_hub

        url = huggingface_hub.hf_hub_url(self.repo, name, revision=self.commit)
        headers = huggingface_hub.utils.build_hf_headers()
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        session = huggingface_hub.get_session()
        request = session.build_request("GET", url, headers=headers, timeout=60)
        with closing(session.send(request, stream=True, follow_redirects=True)) as response:
            response.raise_for_status()
            at = start if response.status_code == 206 else 0  # a server may ignore the range
            for chunk in response.iter_bytes():
                if wanted := chunk[max(0, start - at) : end - at]:
                    yield wanted
                at += len(chunk)
                if at > end:
                    return
        if at < end:
            raise ConnectionError("the reply ended early")
