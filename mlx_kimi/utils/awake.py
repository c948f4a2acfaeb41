"""Prevents a Mac's idle sleep during long work. The display may still sleep, and closing the lid still works."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def awake() -> Iterator[None]:
    """Keeps the Mac awake within a `with` block or a decorated function. Does nothing on other systems.

    It runs `caffeinate`, which watches this process, so the Mac can sleep again even if the process is killed.
    """
    caffeinate_pid = None
    if sys.platform == "darwin":
        with suppress(OSError):  # Use posix_spawn, because forking a process of 46 GB is slow.
            caffeinate_pid = os.posix_spawnp("caffeinate", ["caffeinate", "-i", "-w", str(os.getpid())], os.environ)
    try:
        yield
    finally:
        if caffeinate_pid:
            with suppress(OSError):
                os.kill(caffeinate_pid, signal.SIGKILL)
                os.waitpid(caffeinate_pid, 0)
