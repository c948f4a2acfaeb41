"""Measuring this machine's limits: its memory, its drives and its arithmetic. Speeds are per second."""

import itertools
import os
import random
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint import Bank, Extent, files
from mlx_kimi.checkpoint.copies import MirrorBank
from mlx_kimi.experts import readers
from mlx_kimi.experts.methods import BLOCK, DirectFile
from mlx_kimi.experts.pool import SlotPool
from mlx_kimi.experts.store import ExpertStore, slot_bytes
from mlx_kimi.kernels import native
from mlx_kimi.kernels.timing import best_seconds
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import MiB, round_up

_random = random.Random()  # so that measuring does not disturb the program's own random numbers


def memory_speed(backend: str) -> float:
    """Bytes read by the processor that `backend` uses, from an array much larger than its caches."""
    array = memory.allocate((512, MiB // 4), mx.float32)
    data, sums = np.asarray(array), np.empty(len(array), np.float32)
    data.fill(1)
    scan: Callable[[], object] = data.max
    if backend == "metal":
        scan = array.sum
    elif variants := native.variants():
        scan = lambda: native.Library(variants[0]).call("row_sums", data, *data.shape, sums)  # noqa: E731
    return data.nbytes / best_seconds(scan)


def product_speed(backend: str) -> float:
    """Float32 operations in a large matrix product: MLX's on a GPU, and NumPy's on a CPU."""
    x, w = np.ones((512, 7168), np.float32), np.ones((3072, 7168), np.float32)
    a, b = (mx.array(x), mx.array(w)) if backend == "metal" else (x, w)
    return 2 * len(x) * w.size / best_seconds(lambda: a @ b.T)


def disk_speed(sizes: dict[Path, int], read_size: int, seconds: float = 0.5) -> float:
    """Bytes of uncached reads, made as the expert store makes them, at random places in files of these sizes."""
    read_size = min(round_up(read_size, BLOCK), max(sizes.values()))
    paths = [path for path, size in sizes.items() if size >= read_size][:16]

    def read(buffer: np.ndarray) -> int:
        path = _random.choice(paths)
        offset = _random.randrange(0, sizes[path] - read_size + 1, BLOCK)
        with files.reading(path):
            DirectFile(path).read(Extent(path, offset, read_size), buffer)
        return read_size

    return _read_speed(read, round_up(read_size, BLOCK), seconds)


def mirror_speed(banks: Mapping[int, Bank], mirror: Mapping[int, MirrorBank]) -> float:
    """Returns the read speed that a mirror adds to the model's drive. A partial one takes only its share."""
    experts = [(layer, expert) for layer, bank in mirror.items() for expert in range(bank.count)]
    mirrored = [(layer, expert) for layer, expert in experts if mirror[layer].holds(expert)]
    if not mirrored:
        return 0.0
    speed = _expert_read_speed(mirror, mirrored)
    if len(mirrored) == len(experts):
        return speed
    return min(speed, _expert_read_speed(banks, experts) * len(mirrored) / (len(experts) - len(mirrored)))


def _expert_read_speed(banks: Mapping[int, Bank], experts: list[tuple[int, int]], seconds: float = 0.3) -> float:
    """Returns the bytes a second of reading random ones of these (layer, expert) pairs, as a loaded model would."""
    store = ExpertStore(banks, "direct")
    return _read_speed(
        lambda slot: store.read(*_random.choice(experts), slot)[1], max(map(slot_bytes, banks.values())), seconds
    )


def _read_speed(read: Callable[[np.ndarray], int], buffer_bytes: int, seconds: float) -> float:
    """Returns the bytes a second of calling `read` from several threads. It fills a buffer, and returns its bytes."""
    pool = SlotPool([round_up(buffer_bytes, files.PAGE)] * readers.THREADS)
    buffers = [pool.view(slot)[:buffer_bytes] for slot in range(len(pool))]
    for buffer in buffers:
        buffer.fill(0)  # so that the reads do not pay for first touching it

    def read_until(deadline: float, buffer: np.ndarray) -> int:
        total = read(buffer)
        while time.perf_counter() < deadline:
            total += read(buffer)
        return total

    with ThreadPoolExecutor(len(buffers)) as threads:
        began = time.perf_counter()
        total = sum(threads.map(read_until, itertools.repeat(began + seconds), buffers))
        return total / (time.perf_counter() - began)


def empty_drive_speed(folder: Path, size: int, read_size: int, seconds: float) -> float:
    """As `disk_speed`, of a file that is written for the purpose and then deleted."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix="mlx_kimi-probe-") as file:
        files.bypass_mac_cache(file.fileno())
        noise = os.urandom(MiB)  # which no drive can compress
        for _ in range(size // MiB):
            file.write(noise)
        file.flush()
        os.fsync(file.fileno())
        return disk_speed({Path(file.name): size}, read_size, seconds)
