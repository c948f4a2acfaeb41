"""Choosing between Metal designs for decoding, by timing them on the device. The choices are remembered."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import mlx.core as mx
import numpy as np

from mlx_kimi import user_cache
from mlx_kimi.checkpoint import ExpertForm
from mlx_kimi.kernels import OPERATIONS, Kernels, check, experts, linear, metal_kernels
from mlx_kimi.kernels.samples import SITU, Arguments, Samples
from mlx_kimi.quants import VQ, Affine, Encoding

FORMAT_VERSION = 1
DESIGNS: dict[str, dict[str, check.Form]] = {  # the first of each is the default
    "experts": {"codebook": experts.metal, "table": partial(experts.metal, tables=True)},
    "linear": {"mlx": linear.metal, "fused": partial(linear.metal, fused=True)},
}
_chosen_here: dict[str, str] = {}  # so that two loads in one process agree, even if nothing can be written


def metal_sets() -> dict[str, Kernels]:
    """Sets of Metal kernels that between them have every design."""
    pairs = zip(DESIGNS["experts"].items(), DESIGNS["linear"].items(), strict=True)
    return {f"{a}, {b}": replace(metal_kernels(), experts=first, linear=second) for (a, first), (b, second) in pairs}


def best_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The first call, which may compile or fault pages in, does not count."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        mx.eval(work())
        times.append(time.perf_counter() - began)
    return min(times[1:])


def seconds(form: check.Form, arguments: Arguments, repeats: int = 5) -> float:
    return best_seconds(partial(form, *arguments()), repeats)


def tune(kernels: Kernels, matrix: tuple[Encoding, int, int], form: ExpertForm, top_k: int) -> None:
    """For a trunk that is mostly such matrices, and for such experts. The self-check should follow."""
    if kernels.backend != "metal":
        return
    samples, (encoding, rows, cols) = Samples(), matrix
    if form.gate == form.up == form.down == VQ():
        case = top_k, form.inner, form.width
        kernels.experts = _fastest("experts", case, lambda: samples.experts(form, SITU, np.arange(top_k)[None]))
    if isinstance(encoding, Affine):

        def sample() -> Arguments:
            arguments = samples.normal(1, cols), samples.matrix(*matrix)
            return lambda: arguments

        kernels.linear = _fastest("linear", (encoding.name, rows, cols), sample)


def _fastest(operation: str, case: Sequence[object], sample: Callable[[], Arguments]) -> check.Form:
    designs, path, choices = DESIGNS[operation], user_cache.folder() / "tuning.json", {}
    key = " ".join(map(str, [mx.device_info().get("device_name"), "MLX", version("mlx"), operation, *case]))
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # whatever is wrong with it, time again
        stored = json.loads(path.read_text("utf-8"))
        choices = dict(stored["choices"]) if stored["format_version"] == FORMAT_VERSION else {}
    if str(choices.get(key)) not in designs and key not in _chosen_here:
        arguments = sample()
        sound = [
            name for name, form in designs.items() if not check.fault(form, OPERATIONS[operation].plain, arguments)
        ]
        choices[key] = min(sound or designs, key=lambda name: seconds(designs[name], arguments) if sound else 0)
        user_cache.write_json(path, {"format_version": FORMAT_VERSION, "choices": choices})
    return designs[_chosen_here.setdefault(key, choices.get(key, ""))]
