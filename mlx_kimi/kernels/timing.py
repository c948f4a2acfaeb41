"""Timing kernels on this device."""

import time
from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlx_kimi.kernels import Implementation
from mlx_kimi.kernels.samples import Arguments
from mlx_kimi.utils.units import MiB

SAMPLE_BYTES = 256 * MiB  # Benchmarks read this many bytes of weights, which is more than any GPU's caches hold.
CHAINED_CALLS = 20  # Calls between two waits for the GPU, because a wait can take longer than the kernel.
LONG_CALL_SECONDS = 0.1  # A longer call is timed alone, because the wait is negligible beside it.


def best_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """Returns the shortest time that one call of `work` takes, including the evaluation of its result.

    The first call is not counted, because it may compile a kernel or fault pages in.
    """

    def timed(calls: int) -> float:
        started = time.perf_counter()
        mx.eval([work() for _ in range(calls)])
        return (time.perf_counter() - started) / calls

    timed(1)
    if not mx.metal.is_available():
        return min(timed(1) for _ in range(repeats))
    single = timed(1)
    if single > LONG_CALL_SECONDS:
        return single
    return min(timed(CHAINED_CALLS) for _ in range(min(repeats, 3)))


def seconds(implementation: Implementation, arguments: Arguments, repeats: int = 5) -> float:
    """Returns the shortest time that an operation's implementation takes on these arguments."""
    return best_seconds(partial(implementation, *arguments()), repeats)
