"""The memory that loaded models have been promised, so that two loads never count the same free memory.

A claim is a small file that its process keeps locked. The system unlocks it however the process ends.
"""

import fcntl
import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from mlx_kimi.utils import memory, user_cache

FORMAT_VERSION = 1


class Claim(NamedTuple):
    pid: int
    model: str
    size: int
    base: int  # what its process held before


def _folder() -> Path:
    return user_cache.folder() / "claims"


@contextmanager
def alone() -> Iterator[None]:
    """No other load probes, plans and claims meanwhile. Without a writable cache folder there are no claims."""
    with ExitStack() as stack:
        with suppress(OSError):
            _folder().mkdir(parents=True, exist_ok=True)
            descriptor = os.open(_folder(), os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def current() -> tuple[Claim, ...]:
    claims = []
    for path in _folder().glob("*.json"):
        with suppress(OSError, ValueError, LookupError, TypeError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                entry = json.load(file)
                if entry["format_version"] == FORMAT_VERSION:
                    claims.append(Claim(*(entry[name] for name in Claim._fields)))
            else:
                path.unlink()  # its process was killed
    return tuple(claims)


def untouched(claims: Sequence[Claim]) -> int:
    """How much of what is claimed still looks free, because it has not been filled yet."""
    total = 0
    for pid in {claim.pid for claim in claims}:
        own, filled = [claim for claim in claims if claim.pid == pid], 0
        with suppress(psutil.Error):
            filled = max(0, memory.held(pid) - min(claim.base for claim in own))
        total += max(0, sum(claim.size for claim in own) - filled)
    return total


class Holder:
    """Keeps a claim until it is released or collected. Make it within `alone`."""

    def __init__(self, model: str, size: int) -> None:
        stack = ExitStack()
        self.release = weakref.finalize(self, stack.close)
        with suppress(OSError):
            file: IO[str] = stack.enter_context(tempfile.NamedTemporaryFile("w", dir=_folder(), suffix=".json"))  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump(
                {"format_version": FORMAT_VERSION, **Claim(os.getpid(), model, size, memory.held())._asdict()}, file
            )
            file.flush()
