"""Records the memory that each loaded model will use, so that two loads never count on the same free memory.

A model fills its memory gradually, so the system's figure for free memory is not enough. Each load therefore leaves a
"claim": a small file in the user's cache folder, which its process keeps locked. The system unlocks the file however
the process ends, so an unlocked claim is stale.
"""

import fcntl
import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from mlx_kimi.utils import memory, user_cache
from mlx_kimi.utils.forks import is_forked

FORMAT_VERSION = 1


class Claim(NamedTuple):
    """The memory that is reserved for one loaded model. The field names are the keys of the claim's file."""

    pid: int
    model: str  # the model's name, for messages
    size: int  # the bytes that the model will use at its peak
    base: int  # the bytes that the process held before it loaded the model


def _folder() -> Path:
    return user_cache.folder() / "claims"


@contextmanager
def alone() -> Iterator[None]:
    """Holds a lock across processes, so that only one load at a time probes the memory, plans and makes its claim.

    If the cache folder cannot be written, there is no lock and there are no claims.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            _folder().mkdir(parents=True, exist_ok=True)
            descriptor = os.open(_folder(), os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def current() -> tuple[Claim, ...]:
    """Returns the claims of all the models that are loaded now, in any process. Deletes stale claims on the way."""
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
                path.unlink()  # Nobody had it locked, so its process was killed.
    return tuple(claims)


def unfilled_bytes(claims: Sequence[Claim]) -> int:
    """Returns the bytes that are claimed but not filled yet. The system still reports those as free."""
    total = 0
    for pid in {claim.pid for claim in claims}:
        process_claims = [claim for claim in claims if claim.pid == pid]
        filled = 0
        with suppress(psutil.Error):
            filled = max(0, memory.held(pid) - min(claim.base for claim in process_claims))
        total += max(0, sum(claim.size for claim in process_claims) - filled)
    return total


class Holder:
    """Claims `size` bytes for a model, until `release()` is called or this object is garbage-collected.

    Create it while holding this module's lock, so that no other load plans between the probe and the claim.
    """

    def __init__(self, model: str, size: int) -> None:
        stack = ExitStack()
        self._finalizer = weakref.finalize(self, lambda: None if is_forked() else stack.close())  # It is the parent's.
        with suppress(OSError):
            descriptor, path = tempfile.mkstemp(".json", dir=_folder())
            stack.enter_context(suppress(OSError))
            stack.callback(os.close, descriptor)
            stack.callback(os.unlink, path)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            claim = Claim(os.getpid(), model, size, memory.held())
            os.write(descriptor, json.dumps({"format_version": FORMAT_VERSION, **claim._asdict()}).encode())

    def release(self) -> None:
        self._finalizer()
