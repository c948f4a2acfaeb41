"""Streams the 2-bit GGUF slice and the VQ3R one in turn, with the least cache, so that every expert is read."""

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
    """Only the routed experts are timed, since the two trunks differ."""
    options = {"expert_cache": "min", "io": "direct", "trunk_bits": "stored", "context": 256}
    models = [mlx_kimi.load(folder / name, **options)[0] for name in ("slice.waste", "slice.gguf")]  # type: ignore[arg-type]
    random, x, seconds = np.random.default_rng(0), Samples().normal(1, 3584), np.zeros((30, 2))
    for turn, i in np.ndindex(seconds.shape):
        began = time.perf_counter()
        with models[i].experts.one_pass():
            for layer in models[i].network.model.layers[1:]:
                layer.block_sparse_moe.experts.request(routes := random.choice(128, (1, 16), replace=False))
                layer.block_sparse_moe.experts.outputs(x, routes)
        seconds[turn, i] = time.perf_counter() - began
    sizes = [model.plan.footprint.expert_bytes for model in models]
    print(f"A token's experts take {np.median(seconds, axis=0).round(3)} s.")
    ratio = statistics.median(seconds[:, 0] / seconds[:, 1])
    print(f"2 bits are {ratio:.2f} times as fast; their bytes allow {sizes[0] / sizes[1]:.2f}.")


if __name__ == "__main__":
    main()
