"""Times our C kernels against ggml's, in alternation on the same cores, on one token's 16 experts of K3's size.

    python scripts/bench_ggml.py FOLDER

FOLDER holds llama.cpp's libggml-base.so and libggml-cpu.so. Both sides compute the same 48 products, and ours also
computes the activation. Each side alternates between two sets of experts, so that the weights come from memory and not
from the processor's cache.
"""

import ctypes
import os
import statistics
import time
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import click
import numpy as np

from mlx_kimi import kernels
from mlx_kimi.kernels.samples import SITU, Samples
from mlx_kimi.quants import GGML, ExpertLayout, Ggml
from mlx_kimi.utils import memory


class Memory(ctypes.Structure):
    """The struct `ggml_init_params`."""

    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


def theirs(library: ctypes.CDLL, layout: ExpertLayout) -> Callable[[], object]:
    """Returns a function that runs the experts' products with ggml."""

    def call(name: str, *arguments: Any) -> c_void_p:
        function = getattr(library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def tensor(kind: int, rows: int, cols: int, data: np.ndarray) -> c_void_p:
        made = call("new_tensor_2d", context, c_int(kind), c_int64(cols), c_int64(rows))
        ctypes.memmove(call("get_data", made), memory.address(data), data.nbytes)
        return made

    samples = Samples()
    context = call("init", Memory(16 * layout.nbytes + 2**25, None, False))
    graph = call("new_graph", context)
    for encoding, rows, cols in layout.matrices:
        assert isinstance(encoding, Ggml)
        weights = samples.matrix(encoding, rows, cols)
        x = tensor(0, 1, cols, memory.raw(samples.normal(cols)))
        for _ in range(16):
            product = call("mul_mat", context, tensor(encoding.id, rows, cols, memory.raw(weights.parts[0])), x)
            call("build_forward_expand", graph, product)
    return lambda: call("graph_compute_with_ctx", context, graph, c_int(len(os.sched_getaffinity(0))))


def ours(layout: ExpertLayout, exact: bool) -> Callable[[], object]:
    """Returns a function that runs the experts with our C kernels."""
    experts = kernels.select("cpu", exact).experts
    arguments = Samples().experts(layout, SITU, np.arange(16)[None])
    return lambda: experts(*arguments())


@click.command(help=__doc__)
@click.argument("folder", type=Path)
def main(folder: Path) -> None:
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    library.ggml_cpu_init()
    for name in ("IQ2_XXS", "Q2_K", "Q4_K", "MXFP4"):
        layout = ExpertLayout.uniform(3584, 3072, GGML[name])
        runs = {
            "ggml": [theirs(library, layout) for _ in range(2)],
            "auto": [ours(layout, exact=False) for _ in range(2)],
            "float32": [ours(layout, exact=True) for _ in range(2)],
        }
        seconds: dict[str, list[float]] = {side: [] for side in runs}
        for turn in range(21):
            for side, pair in runs.items():
                time.sleep(0.03)  # Wait until the other side's threads have stopped spinning.
                started = time.perf_counter()
                pair[turn % 2]()
                seconds[side].append(time.perf_counter() - started)
        gigabytes = 16 * layout.nbytes / 1e9
        speeds = (f"{side} {gigabytes / statistics.median(times):.1f} GB/s" for side, times in seconds.items())
        ratios = (f"{statistics.median(np.divide(seconds['ggml'], seconds[side])):.2f}" for side in ("auto", "float32"))
        print(f"{name}: {', '.join(speeds)}; times ggml's speed: {' and '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
