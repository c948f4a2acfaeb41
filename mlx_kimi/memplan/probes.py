"""Measures this machine's hardware limits: memory bandwidth, the drives' read speed and the speed of arithmetic."""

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

_random = random.Random()  # a separate generator, so that measuring does not disturb the caller's random numbers


def memory_speed(backend: str) -> float:
    """Returns the memory bandwidth of `backend`'s processor, in bytes a second, by scanning a large array."""
    array = memory.allocate((512, MiB // 4), mx.float32)
    data = np.asarray(array)
    sums = np.empty(len(array), np.float32)
    data.fill(1)
    scan: Callable[[], object] = data.max
    if backend == "metal":
        scan = array.sum
    elif variants := native.variants():
        scan = lambda: native.Library(variants[0]).call("row_sums", data, *data.shape, sums)  # noqa: E731
    return data.nbytes / best_seconds(scan)


def product_speed(backend: str) -> float:
    """Returns the float32 operations a second in a large matrix product, made by MLX on a GPU or NumPy on a CPU."""
    inputs = np.ones((512, 7168), np.float32)
    weights = np.ones((3072, 7168), np.float32)
    left, right = (mx.array(inputs), mx.array(weights)) if backend == "metal" else (inputs, weights)
    return 2 * len(inputs) * weights.size / best_seconds(lambda: left @ right.T)


def disk_speed(sizes: dict[Path, int], read_size: int, seconds: float = 0.5) -> float:
    """Returns a drive's read speed, in bytes a second. `sizes` maps some files on the drive to their sizes.

    It reads `read_size` bytes at a time from random places, bypassing the file cache, as the expert store does.
    """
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
    """Returns the read speed, in bytes a second, that a mirror (a copy of the experts on another drive) adds.

    A mirror that has only some of the experts can take no more than their share of the reads, however fast it is.
    """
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

    def read(slot: np.ndarray) -> int:
        _, bytes_read = store.read(*_random.choice(experts), slot)
        return bytes_read

    return _read_speed(read, max(map(slot_bytes, banks.values())), seconds)


def _read_speed(read: Callable[[np.ndarray], int], buffer_bytes: int, seconds: float) -> float:
    """Calls `read` from several threads for `seconds`, and returns the bytes read a second.

    `read` fills the buffer that it is given, and returns the number of bytes that it read.
    """
    pool = SlotPool([round_up(buffer_bytes, files.PAGE)] * readers.THREADS)
    buffers = [pool.view(slot)[:buffer_bytes] for slot in range(len(pool))]
    for buffer in buffers:
        buffer.fill(0)  # Touch every page now, so that the timed reads do not include page faults.

    def read_until(deadline: float, buffer: np.ndarray) -> int:
        total = read(buffer)
        while time.perf_counter() < deadline:
            total += read(buffer)
        return total

    with ThreadPoolExecutor(len(buffers)) as threads:
        start = time.perf_counter()
        total = sum(threads.map(read_until, itertools.repeat(start + seconds), buffers))
        return total / (time.perf_counter() - start)


def empty_drive_speed(folder: Path, size: int, read_size: int, seconds: float) -> float:
    """Returns the read speed of `folder`'s drive, in bytes a second, using a temporary file of `size` bytes."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix="mlx_kimi-probe-") as file:
        files.bypass_mac_cache(file.fileno())
        noise = os.urandom(MiB)  # Random bytes, so that the drive cannot compress them.
        for _ in range(size // MiB):
            file.write(noise)
        file.flush()
        os.fsync(file.fileno())
        return disk_speed({Path(file.name): size}, read_size, seconds)
