"""Choosing between the two Metal designs for decoding VQ3R, by timing them on the device. The choice is remembered."""

import contextlib
import json
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import mlx.core as mx
import numpy as np

from mlx_kimi import user_cache
from mlx_kimi.checkpoint import ExpertForm
from mlx_kimi.kernels import Kernels, check, experts
from mlx_kimi.kernels.samples import SITU, Arguments, Samples
from mlx_kimi.quants import VQ

FORMAT_VERSION = 1
DESIGNS: dict[str, check.Form] = {"codebook": experts.metal, "table": partial(experts.metal, tables=True)}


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


def choose_design(kernels: Kernels, form: ExpertForm, top_k: int) -> None:
    """Makes `kernels.experts` the faster design for such experts. The self-check should follow."""
    if kernels.experts is not experts.metal or not form.gate_up == form.down == VQ():
        return
    path = user_cache.folder() / "tuning.json"
    key = f"{mx.device_info().get('device_name')}, MLX {version('mlx')}, {top_k} × {form.inner} × {form.width}"
    choices = {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # whatever is wrong with it, time again
        stored = json.loads(path.read_text("utf-8"))
        choices = dict(stored["choices"]) if stored["format_version"] == FORMAT_VERSION else {}
    if str(choices.get(key)) not in DESIGNS:
        arguments, times = Samples().experts(form, SITU, np.arange(top_k)[None]), {}
        for name, design in DESIGNS.items():
            if check.fault(design, experts.plain, arguments) is None:
                times[name] = seconds(design, arguments, repeats=3)
        choices[key] = min(times, key=times.__getitem__, default="codebook")
        user_cache.write(path, json.dumps({"format_version": FORMAT_VERSION, "choices": choices}, indent=1))
    kernels.experts = DESIGNS[choices[key]]
