"""How fast a machine does each part of a plan's work: measured here, or assumed for a Mac that is only described."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlx_kimi import kernels, user_cache
from mlx_kimi.checkpoint import ExpertForm
from mlx_kimi.config import Activation
from mlx_kimi.errors import Error
from mlx_kimi.kernels import tuning
from mlx_kimi.kernels.samples import Samples
from mlx_kimi.memplan import probes
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.quants import VQ, Dense, Encoding
from mlx_kimi.units import GB, MiB

_SAMPLE = {"cpu": 96 * MiB, "metal": 256 * MiB, "ops": MiB}  # beyond the processor's caches, where they matter
_USUAL_DISK = 3 * GB  # if none can be measured

# Seconds outside the kernels: for each layer, and for each expert that is read. The CPU's were measured on
# Granite. Metal's are guesses, from a wait for the GPU of 0.2 ms and a graph of some fifty operations a layer.
_OVERHEAD = {"cpu": (2.0e-3, 0.3e-3), "ops": (10e-3, 0.3e-3), "metal": (1e-3, 0.1e-3)}


class Speeds(NamedTuple):
    """Per second, but for the overheads, which are seconds."""

    trunk: float  # bytes multiplied by one token
    experts: float
    flops: float  # of many tokens
    disk: float
    narrowing: float  # weights quantized
    layer_overhead: float
    read_overhead: float
    mirrors: tuple[float, ...]  # as `disk`

    @property
    def drives(self) -> tuple[float, ...]:
        return self.disk, *self.mirrors


def speeds(sizes: Sizes) -> Speeds:
    needs, machine = sizes.demands, sizes.machine
    rest = (20e9 if machine.backend == "metal" else 0.15e9, *_OVERHEAD[machine.backend], machine.mirror_speeds)
    if chip := machine.chip:
        # Assumed shares of the chip's limits. VQ is bound by its look-ups, not by memory.
        experts = chip.memory * GB * (0.25 if isinstance(needs.form.down, VQ) else 0.4)
        return Speeds(chip.memory * GB * 0.6, experts, chip.arithmetic * 0.5e12, machine.disk_speed or 0, *rest)
    # No sample is larger than what the model itself holds, so measuring stays within a closed model's budget.
    sample = _SAMPLE[machine.backend] // (1 if needs.expert_files else 2)  # a model that is not here gets a quick look
    encoding, _, cols = needs.main_matrix(sizes.trunk_bits)
    trunk, flops = _trunk_speeds(machine.backend, encoding, cols, min(sample, sizes.trunk_bytes))
    count = max(1, min(needs.top_k, sample // needs.form.nbytes))
    return Speeds(trunk, _expert_speed(machine.backend, needs.form, count), flops, _disk_speed(sizes), *rest)


@functools.cache
def _trunk_speeds(backend: str, encoding: Encoding, cols: int, size: int) -> tuple[float, float]:
    samples, linear = Samples(), kernels.select(backend).linear
    matrix = samples.matrix(encoding, max(8, size // encoding.nbytes(1, cols)), cols)
    some = matrix.take(slice(0, max(8, matrix.rows // (1 if backend == "metal" else 12))))
    one, many = samples.normal(1, cols), samples.normal(96, cols)
    speed = encoding.nbytes(matrix.rows, cols) / tuning.best_seconds(lambda: linear(one, matrix), 4)
    return speed, 2 * many.size * some.rows / tuning.best_seconds(lambda: linear(many, some), 2)


@functools.cache
def _expert_speed(backend: str, form: ExpertForm, count: int) -> float:
    if backend == "ops" and not isinstance(form.down, Dense):  # too slow to measure at full size
        form = replace(form, width=256, inner=256)
    arguments = Samples().experts(form, Activation(), np.arange(count)[None])
    return count * form.nbytes / tuning.seconds(kernels.select(backend, exact=False).experts, arguments, 4)


_disk_speeds: dict[object, float] = {}


def _disk_speed(sizes: Sizes) -> float:
    """Of the model's drive; or, if it is not here yet, of the one that the user's caches are on."""
    needs = sizes.demands
    if sizes.machine.disk_speed:
        return sizes.machine.disk_speed
    key = next(iter(needs.expert_files), None)
    if key not in _disk_speeds:
        try:
            if needs.expert_files:
                _disk_speeds[key] = probes.disk_speed(needs.expert_files, needs.expert_bytes, 0.3)
            else:
                user_cache.folder().mkdir(parents=True, exist_ok=True)
                _disk_speeds[key] = probes.empty_drive_speed(user_cache.folder(), 32 * MiB, 4 * MiB, 0.05)
        except (OSError, Error):
            return _USUAL_DISK
    return _disk_speeds[key]
