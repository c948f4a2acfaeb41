"""Holding off a Mac's idle sleep during long work. The display may still sleep, and closing the lid still does."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def awake() -> Iterator[None]:
    """Also a decorator. `caffeinate` watches this process, so a kill releases the Mac too."""
    helper = None
    if sys.platform == "darwin":
        with suppress(OSError):  # spawned, because forking a process of 46 GB is slow
            helper = os.posix_spawnp("caffeinate", ["caffeinate", "-i", "-w", str(os.getpid())], os.environ)
    try:
        yield
    finally:
        if helper:
            with suppress(OSError):
                os.kill(helper, signal.SIGKILL)
                os.waitpid(helper, 0)
