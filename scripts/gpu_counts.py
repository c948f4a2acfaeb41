"""Counts the Metal kernels' instructions, registers and spills, as Mesa compiles them for the M1's GPU.

    python scripts/gpu_counts.py [--json] [--only PATTERN] [--save]

The kernels are those that the real dispatch code launches at K3's shapes. The instructions of a kernel's main loop are
counted in Mesa's listing. The loop's iterations ("turns") are counted by running it, with its body skipped, on the
emulator over the real grid, so idle lanes count as a cost. Nothing runs on a GPU, and Apple's compiler is not Mesa's,
so trust the ratios between kernels more than the figures themselves.
"""

import ctypes
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import mlx.core as mx
import numpy as np
from apple_gpu.listing import Listing
from apple_gpu.toolchain import HERE, Toolchain

from mlx_kimi.kernels import experts, gpu, latent_attention, metal_kernels
from mlx_kimi.kernels.residual_norm import AttentionResidualInputs
from mlx_kimi.kernels.samples import SITU, Samples
from mlx_kimi.kernels.tuning import Designs
from mlx_kimi.memplan import gpu_cycles
from mlx_kimi.quants import GGML, VQ, Affine, Dense, Encoding, ExpertLayout, Mxfp4, Mxfp8, Nvfp4
from mlx_kimi.utils import user_cache

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import emulator

HIDDEN, EXPERT_WIDTH, EXPERT_INNER, HEADS, HEAD_DIM, RANK, LATENT_WIDTH = 7168, 3584, 3072, 96, 128, 512, 576
ENCODINGS = [
    *(Affine(bits, 128) for bits in (2, 3, 4, 5, 6, 8)),
    *(Dense(dtype) for dtype in (mx.bfloat16, mx.float16, mx.float32)),
    Mxfp4(),
    Mxfp8(),
    Nvfp4(),
    VQ(),
    VQ(2),
    VQ(4, 64, 6),
    *GGML.values(),
]
_MAIN_LOOP = re.compile(r"(// The main loop.*?\bfor \([^\n]*\{)", re.DOTALL)
_POSITION = "const uint position[] = {uint(get_local_id(0)), uint(get_group_id(0)), uint(get_group_id(1))};"


class Workload(NamedTuple):
    """A call that launches the kernel to be counted."""

    key: str
    kernel: str  # The name of the .metal file whose first launch is counted.
    run: Callable[[], object]
    weights: int  # The weights that the launch multiplies, or the elements that it computes.
    min_floating: float = 1.0  # A loop with fewer floating-point instructions per weight cannot be the main loop.


class Launch(NamedTuple):
    """One recorded launch of a kernel."""

    source: str  # The kernel's source, as Mesa compiles it.
    threads: int
    turns: int | None  # Iterations of the main loop, summed over all threads. None if there is no main loop.


def product_workloads(encoding: Encoding) -> Iterator[Workload]:
    """Yields the products of an expert's gate and up with 1, 16 and 64 tokens."""
    layout = ExpertLayout.uniform(EXPERT_WIDTH, EXPERT_INNER, encoding)
    weights = 2 * EXPERT_WIDTH * EXPERT_INNER
    name = gpu_cycles.key(encoding)

    def run(tokens: int, decode: str = "codebook") -> mx.array:
        designs = Designs(decode)
        return designs.implementation(*Samples().experts(layout, SITU, np.zeros((tokens, 1), int))())

    if experts.has_tables(layout):
        yield Workload(name, "vq_table", partial(run, 1, "table"), weights, 3 / 8)
    yield Workload(f"{name}_codebook" if experts.has_tables(layout) else name, "matvec", partial(run, 1), weights)
    yield Workload(f"{name}_16_tokens", "matvec_batch", partial(run, 16), weights, 16)
    yield Workload(f"{name}_64_tokens", "matmul", partial(run, 64), weights, 64)


def other_workloads() -> Iterator[Workload]:
    """Yields the workloads of the remaining kernels.

    For these, a "weight" is an element of the result, of KDA's state for one token, or of a latent for one head.
    """
    samples = Samples()
    kernels = metal_kernels()
    channels = HEADS * HEAD_DIM
    positions = 4096
    normal = samples.normal
    affine4 = Affine(4, 128)

    def kda() -> object:
        return kernels.kda(*samples.kda(4, HEADS, HEAD_DIM, -5.0))

    def attend(encoding: Dense | Affine) -> object:
        q, page = normal(1, HEADS, LATENT_WIDTH), encoding.encode(normal(positions, LATENT_WIDTH))
        return latent_attention.over_pages(q, q, [page], RANK, positions, 0.07)

    def absorb() -> object:
        return kernels.per_head(
            normal(1, HEADS, HEAD_DIM), samples.matrix(affine4, 2 * channels, RANK), range(128), True
        )

    def table_product() -> object:
        layout = ExpertLayout.uniform(EXPERT_WIDTH, EXPERT_INNER, VQ())
        return Designs("table").implementation(*samples.experts(layout, SITU, np.zeros((1, 1), int))())

    yield Workload("kda", "kda", kda, 4 * channels * HEAD_DIM, 4)
    yield Workload("kda_inputs", "kda_inputs", kda, 4 * channels)
    yield Workload("kda_output", "kda_output", kda, 4 * channels)
    size = HEADS * positions * LATENT_WIDTH
    yield Workload("latent_attention", "latent_attention", partial(attend, Dense(mx.float32)), size)
    yield Workload("latent_attention_8_bits", "latent_attention", partial(attend, Affine(8, 64)), size)
    yield Workload("latent_attention_merge", "latent_attention_merge", partial(attend, Dense(mx.float32)), HEADS * RANK)
    yield Workload("affine4_transposed", "matvec_transposed", absorb, channels * RANK)
    yield Workload("vq3r_sum", "vq_table_sum", table_product, EXPERT_INNER)
    matrix = samples.matrix(VQ(), EXPERT_INNER, EXPERT_WIDTH)
    yield Workload("vq3r_unpack", "unpack", partial(kernels.unpack, matrix), EXPERT_INNER * EXPERT_WIDTH)
    x, weight = normal(1, HIDDEN), normal(HIDDEN)
    residuals = partial(
        kernels.residual_norm, [x, x], AttentionResidualInputs(normal(8, 1, HIDDEN), weight, x), weight, 1e-5
    )
    yield Workload("residual_norm", "residual_norm", residuals, HIDDEN)
    yield Workload("rms_norm", "rms_norm", partial(kernels.rms_norm, x.astype(mx.bfloat16), weight, 1e-5), HIDDEN)
    yield Workload("route", "route", partial(kernels.route, normal(1, 896), normal(896), 16, True, 1.0), 896)
    yield Workload("activate", "activate", partial(kernels.activate, x, x, SITU), HIDDEN)
    yield Workload("sigmoid_gate", "sigmoid_gate", partial(kernels.sigmoid_gate, x, x), HIDDEN)
    yield Workload("search", "search", partial(kernels.search, *samples.search(256, 8)), 8 * 256)


def workloads() -> list[Workload]:
    return [*(load for encoding in ENCODINGS for load in product_workloads(encoding)), *other_workloads()]


def mesa_source(header: str, body: str, parameters: list[tuple[str, str, Any]], threads: int) -> str:
    """Wraps a kernel's unchanged body in an OpenCL kernel with the arguments that MLX would give it."""
    arguments = [f"{kind[:-1]}* {name}_argument" for kind, name, _ in parameters]
    lines = [emulator.declaration(kind, name, f"{name}_argument") for kind, name, _ in parameters]
    shims = (emulator.HERE / "msl.h").read_text() + (HERE / "builtins.h").read_text()
    signature = (
        f"__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void run_kernel({', '.join(arguments)})"
    )
    opening = "\n".join([_POSITION, *lines, *emulator.attributes(body)])
    return f"{shims}\n#define THREADS_A_GROUP {threads}\n{header}\n{signature} {{\n{opening}\n{body}\n}}\n"


@contextmanager
def capturing(kernel: str) -> Iterator[list[Launch]]:
    """Returns a context in which no kernel computes anything, and the first launch of `kernel` is recorded."""
    launches: list[Launch] = []

    def metal_kernel(name: str, input_names: list[str], output_names: list[str], source: str, header: str) -> Any:
        def call(**launch: Any) -> list[mx.array]:
            if name.rpartition("_")[0] == kernel and not launches:
                listed = emulator.parameters(
                    input_names, launch["inputs"], output_names, launch["output_dtypes"], source
                )
                text = mesa_source(header, source, listed, launch["threadgroup"][0])
                launches.append(Launch(text, launch["grid"][0] * launch["grid"][1], count_turns(launch)))
            return list(map(mx.zeros, launch["output_shapes"], launch["output_dtypes"]))

        def count_turns(launch: dict[str, Any]) -> int | None:
            skipping, loops = _MAIN_LOOP.subn(r"\1 emulator_count_turn(); continue;", source)
            if not loops:
                return None
            turns = ctypes.c_long.in_dll(emulator.runtime(), "emulator_turns")
            turns.value = 0
            emulator.metal_kernel(name, input_names, output_names, skipping, header)(**launch)
            return turns.value // 2  # the emulator runs the threads in both orders

        return call

    with emulator.emulated(), mock.patch.object(mx.fast, "metal_kernel", metal_kernel):
        yield launches


def capture(workload: Workload) -> Launch:
    with capturing(workload.kernel) as launches:
        workload.run()
    if not launches:
        raise click.ClickException(f"{workload.key} did not launch {workload.kernel}.metal.")
    return launches[0]


def report(workload: Workload, launch: Launch, listing: Listing) -> dict[str, Any]:
    """Returns a kernel's counts, mostly per weight."""
    counts = listing.whole() if launch.turns is None else listing.main_loop()
    weights = workload.weights / (launch.turns or launch.threads)
    if launch.turns and counts.floating < workload.min_floating * weights:
        raise click.ClickException(f"The loop counted in {workload.key} is too short for {weights:g} weights a turn.")
    return {
        "kernel": workload.kernel,
        "counted": "whole kernel, each loop once" if launch.turns is None else "main loop",
        "weights_per_turn": round(weights, 2),
        "cycles_per_weight": round(counts.cycles / weights, 2),
        "instructions_per_weight": round(counts.instructions / weights, 2),
        "quarter_rate_per_weight": round(counts.quarter_rate / weights, 2),
        "device_loads_per_weight": round(counts.device_loads / weights, 3),
        "threadgroup_loads_per_weight": round(counts.threadgroup_loads / weights, 3),
        "barriers": counts.barriers,
        "registers": listing.registers,
        "max_threads": listing.max_threads,
        "scratch_bytes": listing.scratch_bytes,
    }


@click.command(help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="Print the counts as one JSON object, keyed by kernel.")
@click.option("--only", default="*", help="Count the kernels whose key matches this pattern, such as 'q*_k'.")
@click.option("--save", is_flag=True, help="Save the counts to gpu_cycles.json, from which Macs' speeds are forecast.")
@click.option(
    "--tools",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder into which Mesa and clang are unpacked.  [default: apple_gpu in mlx_kimi's cache folder]",
)
def main(as_json: bool, only: str, save: bool, tools: Path | None) -> None:
    chosen = [workload for workload in workloads() if fnmatch(workload.key, only)]
    if not chosen:
        raise click.UsageError(f"No kernel's key matches {only!r}.")
    if save and only != "*":
        raise click.UsageError("--save needs every kernel.")
    toolchain = Toolchain(tools or user_cache.folder() / "apple_gpu")
    launches = list(map(capture, chosen))
    listings = map(Listing, toolchain.listings([launch.source for launch in launches]))
    results = dict(zip((each.key for each in chosen), map(report, chosen, launches, listings), strict=True))
    if save:
        gpu_cycles.save(results, gpu.sources_digest())
    if as_json:
        print(json.dumps(results, indent=1))
        return
    print(f"{'For each weight:':26} cycles  instructions  quarter-rate  look-ups | registers  spilled bytes")
    for key, row in results.items():
        print(
            f"{key:26} {row['cycles_per_weight']:6.2f} {row['instructions_per_weight']:13.2f} "
            f"{row['quarter_rate_per_weight']:13.2f} {row['threadgroup_loads_per_weight']:9.2f} | "
            f"{row['registers']:9} {row['scratch_bytes']:14}"
        )


if __name__ == "__main__":
    main()
