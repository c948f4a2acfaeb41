"""Autotuning of the experts' Metal kernels: the alternatives are timed on this GPU, and the winners are saved."""

import contextlib
import itertools
import json
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import Implementation, Kernels, check, experts, gpu, metal_kernels, timing
from mlx_kimi.kernels.cases import KernelUse, expert_cases
from mlx_kimi.kernels.samples import SITU, Samples
from mlx_kimi.quants import ExpertLayout
from mlx_kimi.utils import user_cache

FORMAT_VERSION = 1
# The smallest expert matrix for which dequantizing is tried. A smaller one's time goes into launching dispatches, and
# dequantizing needs more of them.
MIN_UNPACKED_WEIGHTS = 2**20
# The choices that this process has made. They keep two loads in agreement even if tuning.json cannot be written.
process_choices: dict[str, str] = {}


class Designs(NamedTuple):
    """The Metal algorithms that multiply experts: one for decoding a single token, and one for prompts."""

    # "codebook" decodes the weights as it multiplies. "table", for VQ3R only, looks up precomputed dot products.
    decode: str = "codebook"
    # "fused" multiplies the packed weights. "unpack" first dequantizes an expert with many tokens to 16 bits.
    prefill: str = "fused"

    @property
    def implementation(self) -> Implementation:
        """The implementation of the `experts` operation that uses these designs."""
        return partial(experts.metal, tables=self.decode == "table", unpack=self.prefill == "unpack")

    def apply(self, kernels: Kernels) -> None:
        """Makes `kernels` use these designs, if its back end is Metal."""
        if kernels.backend == "metal":
            kernels.use("experts", self.implementation)


def metal_sets() -> dict[str, Kernels]:
    """Returns sets of Metal kernels, by name, that together use every design. Only the last set rounds to 16 bits."""
    sets = {}
    for designs in (Designs(), Designs("table", "unpack")):
        kernels = metal_kernels(exact=designs.prefill == "fused")
        designs.apply(kernels)
        sets[", ".join(designs)] = kernels
    return sets


def fastest_designs(kernels: Kernels, layout: ExpertLayout, top_k: int, spare_bytes: int) -> Designs:
    """Returns the fastest designs that pass the self-check and that `kernels` may use for experts of this layout.

    The random experts that are timed stay within `spare_bytes`.
    """
    designs = Designs()
    if kernels.backend != "metal":
        return designs
    if experts.has_tables(layout):
        candidates = {name: Designs(decode=name) for name in ("codebook", "table")}
        designs = designs._replace(decode=_fastest(candidates, layout, (1, top_k), spare_bytes))
    if not kernels.exact and layout.width * layout.inner >= MIN_UNPACKED_WEIGHTS:
        candidates = {name: Designs(prefill=name) for name in ("fused", "unpack")}
        designs = designs._replace(prefill=_fastest(candidates, layout, (experts.MIN_UNPACKED_ROWS, 1), spare_bytes))
    return designs


def _fastest(candidates: dict[str, Designs], layout: ExpertLayout, shape: tuple[int, int], spare_bytes: int) -> str:
    """Returns the name of the fastest candidate, timing the candidates unless a choice has been saved.

    `shape` is (tokens, experts per token) of the forward pass to time, in which all tokens choose the same experts.
    """
    device = mx.device_info().get("device_name"), "MLX", version("mlx"), "kernels", gpu.sources_digest()
    key = " ".join(map(str, [*device, *candidates, layout.name, layout.inner, layout.width, *shape]))
    path = user_cache.folder() / "tuning.json"
    choices = {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # If the file is unusable, time again.
        stored = json.loads(path.read_text("utf-8"))
        if stored["format_version"] == FORMAT_VERSION:
            choices = dict(stored["choices"])
    if str(choices.get(key)) not in candidates and key not in process_choices:
        correct = {name: designs for name, designs in candidates.items() if passes_self_check(designs, layout)}
        times = time_designs(correct, layout, shape, spare_bytes) if len(correct) > 1 else {}
        choices[key] = min(correct or candidates, key=lambda name: times.get(name, 0))
        user_cache.write_json(path, {"format_version": FORMAT_VERSION, "choices": choices})
    return process_choices.setdefault(key, choices.get(key, ""))


def passes_self_check(designs: Designs, layout: ExpertLayout) -> bool:
    """Whether the designs agree with the reference implementation on this GPU, for experts of this layout."""
    use = KernelUse(unpacks_experts=designs.prefill == "unpack")
    return not any(check.find_fault(designs.implementation, case) for case in expert_cases(layout, use))


def time_designs(
    candidates: dict[str, Designs], layout: ExpertLayout, shape: tuple[int, int], spare_bytes: int
) -> dict[str, float]:
    """Returns the seconds that each candidate takes for `shape`, which is (tokens, experts per token).

    Successive calls use different experts, so that the weights come from memory and not from the GPU's caches.
    """
    tokens, top_k = shape
    experts_that_fit = min(timing.SAMPLE_BYTES, spare_bytes) // layout.nbytes
    count = max(top_k, min(timing.CHAINED_CALLS * top_k, experts_that_fit))
    samples = Samples()
    _, _, layer, pools, stored = samples.experts(layout, SITU, np.arange(count)[None])()
    x = samples.normal(tokens, layout.width)
    next_expert = itertools.cycle(stored)

    def call(implementation: Implementation) -> mx.array:
        jobs = [next(next_expert)._replace(rows=np.arange(tokens) * top_k + choice) for choice in range(top_k)]
        return implementation(mx.zeros((tokens * top_k, layout.width)), x, layer, pools, jobs)

    return {name: timing.best_seconds(partial(call, designs.implementation)) for name, designs in candidates.items()}
