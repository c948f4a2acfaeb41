"""Timing kernels on this device."""

import time
from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlx_kimi.kernels import Implementation
from mlx_kimi.kernels.samples import Arguments
from mlx_kimi.utils.units import MiB

SAMPLE_BYTES = 256 * MiB  # of weights, so that no GPU's caches hold them
CHAINED_CALLS = 20  # between two waits, since a wait for a GPU can take longer than the kernel
_LONG_CALL = 0.1  # seconds, beside which a wait is nothing


def best_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """Of one call. The first, which may compile or fault pages in, does not count."""

    def timed(calls: int) -> float:
        began = time.perf_counter()
        mx.eval([work() for _ in range(calls)])
        return (time.perf_counter() - began) / calls

    timed(1)
    if not mx.metal.is_available():
        return min(timed(1) for _ in range(repeats))
    single = timed(1)
    return single if single > _LONG_CALL else min(timed(CHAINED_CALLS) for _ in range(min(repeats, 3)))


def seconds(implementation: Implementation, arguments: Arguments, repeats: int = 5) -> float:
    return best_seconds(partial(implementation, *arguments()), repeats)
