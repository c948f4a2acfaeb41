"""Choosing between Metal's designs for experts, by timing them on the device. The choices are remembered."""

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
_MIN_UNPACKED_WEIGHTS = 2**20  # of one matrix. A smaller one's time goes in dispatches, of which unpacking has more
_chosen_here: dict[str, str] = {}  # so that two loads in one process agree, even if nothing can be written


class Designs(NamedTuple):
    """How experts are multiplied."""

    decode: str = "codebook"  # or, for VQ3R, "table"
    prefill: str = "fused"  # or "unpack"

    @property
    def implementation(self) -> Implementation:
        return partial(experts.metal, tables=self.decode == "table", unpack=self.prefill == "unpack")

    def apply(self, kernels: Kernels) -> None:
        if kernels.backend == "metal":
            kernels.use("experts", self.implementation)


def metal_sets() -> dict[str, Kernels]:
    """Sets of Metal kernels that between them have every design. Only the last rounds to 16 bits."""
    sets = {}
    for designs in (Designs(), Designs("table", "unpack")):
        kernels = sets[", ".join(designs)] = metal_kernels(exact=designs.prefill == "fused")
        designs.apply(kernels)
    return sets


def fastest_designs(kernels: Kernels, layout: ExpertLayout, top_k: int, spare_bytes: int) -> Designs:
    """The fastest sound designs that `kernels` may use for such experts. The samples stay within `spare_bytes`."""
    designs = Designs()
    if kernels.backend != "metal":
        return designs
    if experts.has_tables(layout):
        candidates = {name: Designs(decode=name) for name in ("codebook", "table")}
        designs = designs._replace(decode=_fastest(candidates, layout, (1, top_k), spare_bytes))
    if not kernels.exact and layout.width * layout.inner >= _MIN_UNPACKED_WEIGHTS:
        candidates = {name: Designs(prefill=name) for name in ("fused", "unpack")}
        designs = designs._replace(prefill=_fastest(candidates, layout, (experts.MIN_UNPACKED_ROWS, 1), spare_bytes))
    return designs


def _fastest(candidates: dict[str, Designs], layout: ExpertLayout, shape: tuple[int, int], spare_bytes: int) -> str:
    """For passes of `shape`: so many tokens, which all choose the same so many experts."""
    device = mx.device_info().get("device_name"), "MLX", version("mlx"), "kernels", gpu.sources_digest()
    key = " ".join(map(str, [*device, *candidates, layout.name, layout.inner, layout.width, *shape]))
    path, choices = user_cache.folder() / "tuning.json", {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # whatever is wrong with it, time again
        stored = json.loads(path.read_text("utf-8"))
        choices = dict(stored["choices"]) if stored["format_version"] == FORMAT_VERSION else {}
    if str(choices.get(key)) not in candidates and key not in _chosen_here:
        sound = {name: designs for name, designs in candidates.items() if _is_sound(designs, layout)}
        times = _time_designs(sound, layout, shape, spare_bytes) if len(sound) > 1 else {}
        choices[key] = min(sound or candidates, key=lambda name: times.get(name, 0))
        user_cache.write_json(path, {"format_version": FORMAT_VERSION, "choices": choices})
    return _chosen_here.setdefault(key, choices.get(key, ""))


def _is_sound(designs: Designs, layout: ExpertLayout) -> bool:
    use = KernelUse(unpacks_experts=designs.prefill == "unpack")
    return not any(check.fault(designs.implementation, case) for case in expert_cases(layout, use))


def _time_designs(
    candidates: dict[str, Designs], layout: ExpertLayout, shape: tuple[int, int], spare_bytes: int
) -> dict[str, float]:
    """Successive calls take different experts, so that the weights come from memory and not from a cache."""
    tokens, top_k = shape
    count = max(top_k, min(timing.CHAINED_CALLS * top_k, min(timing.SAMPLE_BYTES, spare_bytes) // layout.nbytes))
    samples = Samples()
    _, _, layer, pools, stored = samples.experts(layout, SITU, np.arange(count)[None])()
    x, next_expert = samples.normal(tokens, layout.width), itertools.cycle(stored)

    def call(implementation: Implementation) -> mx.array:
        jobs = [next(next_expert)._replace(rows=np.arange(tokens) * top_k + choice) for choice in range(top_k)]
        return implementation(mx.zeros((tokens * top_k, layout.width)), x, layer, pools, jobs)

    return {name: timing.best_seconds(partial(call, designs.implementation)) for name, designs in candidates.items()}
