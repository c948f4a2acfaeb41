"""Compares the speed of streaming 2-bit GGUF experts and 3-bit VQ3R experts, in alternating runs.

FOLDER is the folder that make_slice.py wrote. The expert cache is as small as possible, so every expert is read from
the drive. Only the routed experts are timed, because the two models store their other weights differently.
"""

import statistics
import time
from pathlib import Path

import click
import numpy as np

import mlx_kimi
from mlx_kimi.kernels.samples import Samples


@click.command(help=__doc__)
@click.argument("folder", type=Path)
def main(folder: Path) -> None:
    options = {"expert_cache": "min", "io": "direct", "trunk_bits": "stored", "context": 256}
    models = [mlx_kimi.load(folder / name, **options)[0] for name in ("slice.waste", "slice.gguf")]  # type: ignore[arg-type]
    random = np.random.default_rng(0)
    x = Samples().normal(1, 3584)
    seconds = np.zeros((30, 2))  # [turn, model]
    for turn, i in np.ndindex(seconds.shape):
        began = time.perf_counter()
        with models[i].experts.one_pass():
            for layer in models[i].network.model.layers[1:]:
                routes = random.choice(128, (1, 16), replace=False)
                layer.block_sparse_moe.experts.request(routes)
                layer.block_sparse_moe.experts.outputs(x, routes)
        seconds[turn, i] = time.perf_counter() - began
    sizes = [model.plan.footprint.expert_bytes for model in models]
    print(f"Median time for one token's experts, in VQ3R and in 2 bits: {np.median(seconds, axis=0).round(3)} s.")
    ratio = statistics.median(seconds[:, 0] / seconds[:, 1])
    print(f"The 2-bit experts are {ratio:.2f} times as fast, and {sizes[0] / sizes[1]:.2f} times smaller.")


if __name__ == "__main__":
    main()
