"""Simulates slow drives by delaying direct reads of experts. As a script, it runs an mlx_kimi command at one speed.

python scripts/throttle.py BYTES_PER_SECOND generate --io direct …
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
    """Within this block, each folder acts as a drive that serves one read at a time, at the given bytes per second.

    The caller may change the values in `speeds` while the block runs.
    """
    read = DirectFile.read
    lock = threading.Lock()
    free_at = dict.fromkeys(speeds, 0.0)  # when each drive will have finished its queued reads

    def throttled_read(file: DirectFile, extent: Extent, blocks: np.ndarray) -> None:
        drive = next(folder for folder in speeds if extent.path.is_relative_to(folder))
        with lock:
            end = free_at[drive] = max(free_at[drive], time.perf_counter()) + extent.size / speeds[drive]
        read(file, extent, blocks)
        time.sleep(max(0, end - time.perf_counter()))

    with patch.object(DirectFile, "read", throttled_read):
        yield


if __name__ == "__main__":
    with throttled({Path("/"): float(sys.argv[1])}):
        main(sys.argv[2:])
