"""Simulated drives. As a command, runs mlx_kimi with every read of experts at one speed:

python scripts/throttle.py BYTES_A_SECOND generate --io direct …
"""

import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from mlx_kimi.checkpoint import Extent
from mlx_kimi.cli import main
from mlx_kimi.experts.methods import DirectFile


@contextmanager
def throttled(speeds: Mapping[Path, float]) -> Iterator[None]:
    """Each folder is a drive that serves one read after another, at so many bytes a second. `speeds` may change."""
    read, lock, free_at = DirectFile.read, threading.Lock(), dict.fromkeys(speeds, 0.0)

    def slowly(file: DirectFile, extent: Extent, blocks: np.ndarray) -> None:
        drive = next(folder for folder in speeds if extent.path.is_relative_to(folder))
        with lock:
            end = free_at[drive] = max(free_at[drive], time.perf_counter()) + extent.size / speeds[drive]
        read(file, extent, blocks)
        time.sleep(max(0, end - time.perf_counter()))

    with patch.object(DirectFile, "read", slowly):
        yield


if __name__ == "__main__":
    with throttled({Path("/"): float(sys.argv[1])}):
        main(sys.argv[2:])
