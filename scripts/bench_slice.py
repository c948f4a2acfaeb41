"""Benchmarks mlx_kimi against the WASTE engine, in alternating runs, on four layers of K3's real size.

    python scripts/bench_slice.py SLICES WASTE_BINARY [--rounds 3] [--variant avx2]

SLICES is the folder that make_slice.py wrote. Each measurement is printed on one line. The speed that `waste bench`
reports includes its prompt, so the ratios use a stricter figure: the median time between the tokens of `waste run`.
"""

import json
import os
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import mlx_kimi
from mlx_kimi.checkpoint import Extent, files
from mlx_kimi.kernels import native
from mlx_kimi.measure.bench import bench
from mlx_kimi.memplan.machine import processor_name
from mlx_kimi.utils.units import MiB

TOKENS = 24
PROMPT = "Rivers carry water from the hills down to the sea, quickly or slowly."  # long enough to fill the cache
CACHES = {"all cached": 6000 * MiB, "400 MiB": 400 * MiB}


def waste(binary: Path, *arguments: object) -> dict[str, Any]:
    """Runs a WASTE command, and returns its JSON result."""
    done = subprocess.run([binary, *map(str, arguments), "--json"], capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def waste_rates(binary: Path, model: Path, cache: int) -> tuple[float, float]:
    """Returns WASTE's tokens per second with `cache` bytes of expert cache: as `bench` reports, and decoding alone."""
    plan = waste(binary, "plan", model)
    budget = plan["floor_bytes"] - plan["min_expert_cache"] + cache
    options = ["--budget", str(budget), "-n", str(TOKENS)]
    with subprocess.Popen(
        [binary, "run", model, PROMPT, *options], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
    ) as run:
        assert run.stdout
        arrivals = [time.perf_counter() for _ in iter(partial(run.stdout.read, 4096), b"")]
    return waste(binary, "bench", model, *options)["tok_per_s"], 1 / statistics.median(np.diff(arrivals))


def load_against_reading(model: Path) -> str:
    """Returns a line that compares the time to load a model with the time just to read its trunk.bin.

    Both start with that file out of the system's file cache, and both put it in newly allocated memory.
    """
    trunk = model / "trunk.bin"
    times = []
    read = partial(files.read, Extent(trunk, 0, trunk.stat().st_size))
    # The first read is a warm-up: in a virtual machine, memory is slow the first time that it is touched.
    for work in (read, read, partial(mlx_kimi.load, model)):
        with trunk.open("rb") as file:
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.perf_counter()
        kept = work()
        times.append(time.perf_counter() - began)
        del kept
    return f"read {times[1]:.2f} s, load {times[2]:.2f} s, ratio {times[2] / times[1]:.2f}"


def describe(result: dict[str, Any]) -> str:
    """Formats a result of `bench`. A limit is the speed that this machine's memory, disk and arithmetic allow."""
    return (
        f"decode {result['generation_tps']:.2f} tok/s, "
        f"{result['generation_share_of_limit']:.0%} of its limit of {result['generation_limit_tps']:.2f}; "
        f"prefill of {result['prompt_tokens']} tokens {result['prompt_tps']:.1f} tok/s, "
        f"{result['prompt_share_of_limit']:.0%} of its limit; "
        f"memory {result['memory_bytes_per_second'] / 1e9:.1f} GB/s, "
        f"disk {result['disk_bytes_per_second'] / 1e9:.1f} GB/s, "
        f"NumPy {result['product_flops'] / 1e9:.0f} GFLOP/s"
    )


@click.command(help=__doc__)
@click.argument("slices", type=Path)
@click.argument("binary", type=Path)
@click.option("--rounds", default=3, help="How many times to repeat all measurements.")
@click.option(
    "--variant",
    type=click.Choice(native.VARIANTS),
    help="Run the C kernels with this instruction set instead of the fastest one.",
)
def main(slices: Path, binary: Path, rounds: int, variant: str | None) -> None:
    if variant:
        native.VARIANTS = (variant,)
    print(processor_name(), flush=True)
    for _ in range(rounds):
        print(load_against_reading(slices / "slice.waste"), flush=True)
        for label, cache in CACHES.items():
            benched, theirs = waste_rates(binary, slices / "slice.waste", cache)
            prompt_tokens = 256 if cache > 400 * MiB else 512
            print(f"{label}, WASTE: bench {benched:.2f} tok/s, decode {theirs:.2f} tok/s", flush=True)
            for name in ("slice.waste", "slice"):
                size = None if cache > 400 * MiB else cache
                model, tokenizer = mlx_kimi.load(slices / name, expert_cache=size, trunk_bits=4, io="direct")
                with model:
                    result = bench(model, tokenizer, prompt_tokens, TOKENS, 1)
                    print(
                        f"{label}, {name}: {result['generation_tps'] / theirs:.1f} × WASTE; {describe(result)}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
