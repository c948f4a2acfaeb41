"""Downloads single files of a Hub repository over HTTP, resuming wherever the connection fails."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlx_kimi.checkpoint import files, hashes, hub
from mlx_kimi.checkpoint.ranges import Extent
from mlx_kimi.errors import DownloadError
from mlx_kimi.utils import durable

_MAX_REQUEST_BYTES = 2**30  # The Hub's storage refuses a request for more than 50 GB.
_CONNECTIONS = 4  # for each file
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2**20, 2**25  # A block waits in memory. Smaller ones would meet the rate limit.
_MAX_ATTEMPTS = 3  # how often a file may arrive with a wrong hash before the server is blamed


class StoppedError(Exception):
    """Ends a download thread after another file has failed or the user has interrupted the download."""


class UncachedAppender:
    """Appends to an unbuffered file, bypassing macOS's file cache, where a terabyte would evict every other program.

    An uncached write must start on a page boundary, both in the file and in memory. So each append rewrites the file's
    last, partial page. No bytes are buffered, so a kill loses none.
    """

    def __init__(self, file: BinaryIO) -> None:
        files.bypass_mac_cache(file.fileno())
        size = os.fstat(file.fileno()).st_size
        self._file = file
        self._page_start = size - size % files.PAGE
        self._partial_page = os.pread(file.fileno(), files.PAGE, self._page_start)

    def append(self, data: bytes) -> None:
        data = self._partial_page + data
        aligned = files.aligned_buffer(len(data))
        aligned[:] = np.frombuffer(data, np.uint8)
        self._file.seek(self._page_start)
        while len(aligned):
            aligned = aligned[self._file.write(aligned.data) :]
        whole_pages = len(data) - len(data) % files.PAGE
        self._page_start += whole_pages
        self._partial_page = data[whole_pages:]


@dataclass
class Transfer:
    """Fetches files or byte ranges from one commit of a Hub repository, with retries. Setting `stop` cancels it."""

    repo: str
    commit: str
    stop: threading.Event = field(default_factory=threading.Event)
    _ignores_ranges: bool = False  # whether the server has answered a range request with a whole file

    def read(self, name: str, offset: int, count: int) -> bytes:
        """Returns `count` bytes of the remote file `name`, starting at `offset`."""
        return b"".join(self._chunks(name, offset, offset + count))

    def fetch(self, name: str, file: hub.File, path: Path, advance: Callable[[int], None]) -> None:
        """Downloads the file `name` to `path`, resuming from its `.part` file, which is renamed once its hash is right.

        `advance` is called with the size of each new chunk, and with minus the file's size when a bad copy is
        discarded.
        """
        draft = durable.partial_path(path)
        for _ in range(_MAX_ATTEMPTS):
            digest = hashes.hasher(file.hash or "", file.size)
            with durable.writing(draft), draft.open("r+b" if draft.exists() else "x+b", buffering=0) as output:
                downloaded = output.truncate(min(file.size, os.fstat(output.fileno()).st_size))
                for block in hashes.blocks(Extent(draft, 0, downloaded)):
                    self.pause(0)
                    digest.update(block)
                appender = UncachedAppender(output)
                for chunk in self._chunks_in_parallel(name, downloaded, file.size):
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
            f"{name} of {self.repo} arrived with a wrong hash {_MAX_ATTEMPTS} times, and was discarded. "
            "The server, or a proxy on the way, is sending wrong bytes. Try again later."
        )

    def pause(self, seconds: float) -> None:
        """Sleeps for `seconds`, but raises StoppedError as soon as the transfer is cancelled. 0 only checks."""
        if self.stop.wait(seconds):
            raise StoppedError

    def _chunks_in_parallel(self, name: str, start: int, end: int) -> Iterator[bytes]:
        """Yields what `_chunks` would, from several connections. The blocks come in order, so a file only grows."""
        block_bytes = min(max(_MIN_BLOCK_BYTES, (end - start) // (2 * _CONNECTIONS)), _MAX_BLOCK_BYTES)
        first_end = min(end, start + _MIN_BLOCK_BYTES)
        yield from self._chunks(name, start, first_end)
        if self._ignores_ranges:  # Each block would be read from the start of the file.
            yield from self._chunks(name, first_end, end)
            return
        threads = ThreadPoolExecutor(_CONNECTIONS)
        blocks: deque[Future[bytes]] = deque()
        try:
            for offset in range(first_end, end, block_bytes):
                blocks.append(threads.submit(self.read, name, offset, min(block_bytes, end - offset)))
                if len(blocks) == _CONNECTIONS:
                    yield blocks.popleft().result()
            while blocks:
                yield blocks.popleft().result()
        finally:
            threads.shutdown(wait=False)  # After a failure, the caller's `stop` ends the other reads.

    def _chunks(self, name: str, start: int, end: int) -> Iterator[bytes]:
        """Yields bytes `start` to `end` of a remote file, retrying on errors. Only consecutive failures add up."""
        failures = 0
        while start < end:
            try:
                for chunk in self._request(name, start, min(end, start + _MAX_REQUEST_BYTES)):
                    start += len(chunk)
                    failures = 0
                    yield chunk
                    self.pause(0)
            except StoppedError:
                raise
            except Exception as error:  # The HTTP library raises many unrelated types.
                failures += 1
                if (seconds := hub.wait_after(error, failures)) is None:
                    raise DownloadError(
                        f"Cannot fetch {name} of {self.repo} ({hub.reason(error)}). Check the network, and run "
                        "`hf auth login` if the model is gated. The same command continues from what has arrived."
                    ) from error
                self.pause(seconds)

    def _request(self, name: str, start: int, end: int) -> Iterator[bytes]:
        """Yields bytes `start` to `end` of a remote file from a single HTTP range request."""
        import huggingface_hub

        url = huggingface_hub.hf_hub_url(self.repo, name, revision=self.commit)
        headers = huggingface_hub.utils.build_hf_headers()
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        session = huggingface_hub.get_session()
        request = session.build_request("GET", url, headers=headers, timeout=60)
        with closing(session.send(request, stream=True, follow_redirects=True)) as response:
            response.raise_for_status()
            position = start if response.status_code == 206 else 0
            self._ignores_ranges |= response.status_code != 206
            for chunk in response.iter_bytes():
                if wanted := chunk[max(0, start - position) : end - position]:
                    yield wanted
                position += len(chunk)
                if position > end:
                    return
        if position < end:
            raise ConnectionError("the reply ended early")
