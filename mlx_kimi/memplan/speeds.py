"""How fast a machine does each part of a plan's work: measured here, or counted for a Mac that is only described."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlx_kimi import kernels
from mlx_kimi.configs.common import Activation
from mlx_kimi.errors import Error
from mlx_kimi.kernels import timing
from mlx_kimi.kernels.samples import Samples
from mlx_kimi.kernels.tuning import fastest_designs
from mlx_kimi.memplan import gpu_cycles, probes
from mlx_kimi.memplan.machine import Chip
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.quants import Dense, Encoding, ExpertLayout
from mlx_kimi.utils import user_cache
from mlx_kimi.utils.units import GB, MiB

_SAMPLE = {
    "cpu": 96 * MiB,
    "metal": timing.SAMPLE_BYTES,
    "ops": MiB,
}  # beyond the processor's caches
_USUAL_DISK = 3 * GB  # if none can be measured
_BANDWIDTH_SHARE, _ISSUE_SHARE = 0.75, 0.7  # of a described chip's limits, that a kernel is assumed to reach

# Seconds outside the kernels: for each layer, and for each expert that is read. The CPU's were measured on
# Granite. Metal's are guesses, from a wait for the GPU of 0.2 ms and a graph of some 25 dispatches a layer.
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
    footprint, machine = sizes.footprint, sizes.machine
    rest = (20e9 if machine.backend == "metal" else 0.15e9, *_OVERHEAD[machine.backend], machine.mirror_speeds)
    if chip := machine.chip:
        weights = [
            (w.encoding_at(sizes.trunk_bits), w.rows * count, w.cols) for w, count in footprint.distinct_weights.items()
        ]
        flops = _ISSUE_SHARE * chip.arithmetic * 1e12 / gpu_cycles.prefill_cycles(footprint.layout.down)
        trunk_speed, expert_speed = _counted_speed(chip, weights), _counted_speed(chip, footprint.layout.matrices)
        return Speeds(trunk_speed, expert_speed, flops, machine.disk_speed or 0, *rest)
    # No sample is larger than what the model itself holds, so measuring stays within a closed model's budget.
    sample = _SAMPLE[machine.backend] // (
        1 if footprint.expert_files else 2
    )  # a model that is not here gets a quick look
    encoding, _, cols = footprint.main_matrix(sizes.trunk_bits)
    trunk, flops = _trunk_speeds(machine.backend, encoding, cols, min(sample, sizes.trunk_bytes))
    count = max(1, min(footprint.top_k, sample // footprint.layout.nbytes))
    expert_speed = _expert_speed(machine.backend, footprint.layout, count, footprint.top_k, sizes.expert_cache_bytes)
    return Speeds(trunk, expert_speed, flops, _disk_speed(sizes), *rest)


def _counted_speed(chip: Chip, matrices: Sequence[tuple[Encoding, int, int]]) -> float:
    """Bytes that one token multiplies in a second. Each matrix is bound by memory or by its kernel's cycles."""
    lane_cycles, bandwidth = _ISSUE_SHARE * chip.arithmetic * 0.5e12, _BANDWIDTH_SHARE * chip.memory * GB
    seconds = sum(
        max(encoding.nbytes(rows, cols) / bandwidth, rows * cols * gpu_cycles.decode_cycles(encoding) / lane_cycles)
        for encoding, rows, cols in matrices
    )
    return sum(encoding.nbytes(rows, cols) for encoding, rows, cols in matrices) / seconds


@functools.cache
def _trunk_speeds(backend: str, encoding: Encoding, cols: int, size: int) -> tuple[float, float]:
    samples, linear = Samples(), kernels.select(backend).linear
    matrix = samples.matrix(encoding, max(8, size // encoding.nbytes(1, cols)), cols)
    some = matrix.take(slice(0, max(8, matrix.rows // (1 if backend == "metal" else 12))))
    one, many = samples.normal(1, cols), samples.normal(96, cols)
    speed = encoding.nbytes(matrix.rows, cols) / timing.best_seconds(lambda: linear(one, matrix), 4)
    return speed, 2 * many.size * some.rows / timing.best_seconds(lambda: linear(many, some), 2)


measured_expert_speeds: dict[object, float] = {}


def _expert_speed(backend: str, layout: ExpertLayout, count: int, top_k: int, spare_bytes: int) -> float:
    """Of `count` experts, with the design that a load would choose."""
    if backend == "ops" and not isinstance(layout.down, Dense):  # too slow to measure at full size
        layout = replace(layout, width=256, inner=256)
    if (key := (backend, layout, count, top_k)) not in measured_expert_speeds:
        chosen = kernels.select(backend, exact=backend == "metal")  # on Metal, only a prompt's products ever round
        fastest_designs(chosen, layout, top_k, spare_bytes).apply(chosen)
        arguments = Samples().experts(layout, Activation(), np.arange(count)[None])
        measured_expert_speeds[key] = count * layout.nbytes / timing.seconds(chosen.experts, arguments, 4)
    return measured_expert_speeds[key]


_disk_speeds: dict[object, float] = {}


def _disk_speed(sizes: Sizes) -> float:
    """Of the model's drive; or, if it is not here yet, of the one that the user's caches are on."""
    footprint = sizes.footprint
    if sizes.machine.disk_speed:
        return sizes.machine.disk_speed
    key = next(iter(footprint.expert_files), None)
    if key not in _disk_speeds:
        try:
            if footprint.expert_files:
                _disk_speeds[key] = probes.disk_speed(footprint.expert_files, footprint.expert_bytes, 0.3)
            else:
                user_cache.folder().mkdir(parents=True, exist_ok=True)
                _disk_speeds[key] = probes.empty_drive_speed(user_cache.folder(), 32 * MiB, 4 * MiB, 0.05)
        except (OSError, Error):
            return _USUAL_DISK
    return _disk_speeds[key]
