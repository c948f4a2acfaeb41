"""One token's 16 experts of K3's size, by our C kernels and by ggml's, in turn, on the same cores.

    python scripts/bench_ggml.py FOLDER

FOLDER holds llama.cpp's libggml-base.so and libggml-cpu.so. Both sides make the same 48 products, and ours also the
activation. Each has two sets of experts, which it takes by turns, so that they come from memory and not from a cache.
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
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


def theirs(library: ctypes.CDLL, layout: ExpertLayout) -> Callable[[], object]:
    def call(name: str, *arguments: Any) -> c_void_p:
        function = getattr(library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def tensor(kind: int, rows: int, cols: int, data: np.ndarray) -> c_void_p:
        made = call("new_tensor_2d", context, c_int(kind), c_int64(cols), c_int64(rows))
        ctypes.memmove(call("get_data", made), memory.address(data), data.nbytes)
        return made

    samples, context = Samples(), call("init", Memory(16 * layout.nbytes + 2**25, None, False))
    graph = call("new_graph", context)
    for encoding, rows, cols in layout.matrices:
        assert isinstance(encoding, Ggml)
        weights, x = samples.matrix(encoding, rows, cols), tensor(0, 1, cols, memory.raw(samples.normal(cols)))
        for _ in range(16):
            product = call("mul_mat", context, tensor(encoding.id, rows, cols, memory.raw(weights.parts[0])), x)
            call("build_forward_expand", graph, product)
    return lambda: call("graph_compute_with_ctx", context, graph, c_int(len(os.sched_getaffinity(0))))


def ours(layout: ExpertLayout, exact: bool) -> Callable[[], object]:
    experts, arguments = kernels.select("cpu", exact).experts, Samples().experts(layout, SITU, np.arange(16)[None])
    return lambda: experts(*arguments())


@click.command(help=__doc__)
@click.argument("folder", type=Path)
def main(folder: Path) -> None:
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    library.ggml_cpu_init()
    for name in ("IQ2_XXS", "Q2_K", "Q4_K", "MXFP4"):
        layout = ExpertLayout.all_in(3584, 3072, GGML[name])
        sides = {"ggml": theirs, "auto": False, "float32": True}
        runs = {
            side: [theirs(library, layout) if side == "ggml" else ours(layout, bool(how)) for _ in range(2)]
            for side, how in sides.items()
        }
        seconds: dict[str, list[float]] = {side: [] for side in sides}
        for turn in range(21):
            for side, own in runs.items():
                time.sleep(0.03)  # until the other side's threads have stopped spinning
                began = time.perf_counter()
                own[turn % 2]()
                seconds[side].append(time.perf_counter() - began)
        speeds = (
            f"{side} {16 * layout.nbytes / statistics.median(own) / 1e9:.1f} GB/s" for side, own in seconds.items()
        )
        ratios = (f"{statistics.median(np.divide(seconds['ggml'], seconds[side])):.2f}" for side in ("auto", "float32"))
        print(f"{name}: {', '.join(speeds)}; times ggml's speed: {' and '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
