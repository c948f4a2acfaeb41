"""How fast a machine does each kind of work in a forward pass.

On this machine, the kernels and the drive are timed. For a Mac that is only described, the speeds are worked out from
its chip's nominal figures and the kernels' counted cycles.
"""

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

# The size of the random weights that each back end's kernels are timed on, so as to exceed the processor's caches.
_SAMPLE_BYTES = {"cpu": 96 * MiB, "metal": timing.SAMPLE_BYTES, "ops": MiB}
_FALLBACK_DISK_SPEED = 3 * GB  # assumed if no drive can be measured

# The shares of a described chip's nominal memory bandwidth, and of its cycles, that a kernel is assumed to reach.
_BANDWIDTH_SHARE = 0.75
_CYCLE_SHARE = 0.7

# The host's time on the Metal dispatch path, as scripts/bench_depth.py measured it on a shared core of a 2 GHz Xeon:
# Python and the building of MLX's graph, with no kernel run. It has not been measured on a Mac.
_MEASURED_LAYER_SECONDS = 1.9e-3  # for a layer that has all its experts, and predicts the next layer's
_MEASURED_READ_SECONDS = 0.31e-3  # more, for each expert that is read
_MAC_CORE_SPEEDUP = 2.5  # how many times as fast a Mac's core is assumed to run that code
# What that benchmark leaves out of a layer is assumed: one wait for the GPU, and the encoding of some 25 dispatches.
_ASSUMED_GPU_SECONDS = 0.2e-3 + 25 * 10e-6

# The seconds spent outside the kernels: (for each layer, for each expert that is read). The CPU's were measured on
# Granite.
_OVERHEAD_SECONDS = {
    "cpu": (2.0e-3, 0.3e-3),
    "ops": (10e-3, 0.3e-3),
    "metal": (
        _MEASURED_LAYER_SECONDS / _MAC_CORE_SPEEDUP + _ASSUMED_GPU_SECONDS,
        _MEASURED_READ_SECONDS / _MAC_CORE_SPEEDUP,
    ),
}


class Speeds(NamedTuple):
    """The speeds and overheads from which a forecast is made."""

    trunk: float  # bytes of trunk weights a second, when one token is multiplied by them
    experts: float  # bytes of expert weights a second, when one token is multiplied by them
    flops: float  # floating-point operations a second, when many tokens are multiplied at once
    disk: float  # bytes a second that are read from the model's drive
    quantizing: float  # weights a second that are quantized while the model loads
    layer_overhead: float  # seconds outside the kernels, for each layer of a forward pass
    read_overhead: float  # seconds outside the kernels, for each expert that is read from disk
    mirrors: tuple[float, ...]  # bytes a second that are read from each further drive with a copy of the experts

    @property
    def drives(self) -> tuple[float, ...]:
        """The read speeds of the model's drive and of its mirrors."""
        return self.disk, *self.mirrors


def machine_speeds(sizes: Sizes) -> Speeds:
    """Returns the speeds of the plan's machine, for the encodings that the plan's model uses."""
    machine = sizes.machine
    if machine.chip:
        trunk, experts, flops = _estimated_kernel_speeds(sizes, machine.chip)
        disk = machine.disk_speed or 0
    else:
        trunk, experts, flops = _measured_kernel_speeds(sizes)
        disk = _disk_speed(sizes)
    quantizing = 20e9 if machine.backend == "metal" else 0.15e9
    layer_overhead, read_overhead = _OVERHEAD_SECONDS[machine.backend]
    return Speeds(trunk, experts, flops, disk, quantizing, layer_overhead, read_overhead, machine.mirror_speeds)


def _estimated_kernel_speeds(sizes: Sizes, chip: Chip) -> tuple[float, float, float]:
    """Returns the `trunk`, `experts` and `flops` of `Speeds` for a described Mac."""
    layout = sizes.footprint.layout
    trunk_matrices = [
        (weight.encoding_at(sizes.trunk_bits), weight.rows * count, weight.cols)
        for weight, count in sizes.footprint.distinct_weights.items()
    ]
    flops = _CYCLE_SHARE * chip.arithmetic * 1e12 / gpu_cycles.prefill_cycles(layout.down)
    return _estimated_speed(chip, trunk_matrices), _estimated_speed(chip, layout.matrices), flops


def _estimated_speed(chip: Chip, matrices: Sequence[tuple[Encoding, int, int]]) -> float:
    """Returns the bytes a second at which `chip` multiplies one token by these (encoding, rows, cols) matrices.

    Each matrix takes the longer of two times: that of reading it from memory, and that of its kernel's cycles.
    """
    cycles_per_second = _CYCLE_SHARE * chip.arithmetic * 0.5e12  # A cycle is a multiply-add, which is two operations.
    bandwidth = _BANDWIDTH_SHARE * chip.memory * GB

    def seconds(encoding: Encoding, rows: int, cols: int) -> float:
        cycles = rows * cols * gpu_cycles.decode_cycles(encoding)
        return max(encoding.nbytes(rows, cols) / bandwidth, cycles / cycles_per_second)

    total_bytes = sum(encoding.nbytes(rows, cols) for encoding, rows, cols in matrices)
    return total_bytes / sum(seconds(*matrix) for matrix in matrices)


def _measured_kernel_speeds(sizes: Sizes) -> tuple[float, float, float]:
    """Returns the `trunk`, `experts` and `flops` of `Speeds` for this machine, by timing kernels on random weights.

    No sample is larger than what the model itself holds, so measuring after the model is closed stays in its budget.
    """
    footprint = sizes.footprint
    backend = sizes.machine.backend
    sample_bytes = _SAMPLE_BYTES[backend]
    if not footprint.expert_files:  # A model that is not on this machine gets a quicker measurement.
        sample_bytes //= 2
    encoding, _, cols = footprint.main_matrix(sizes.trunk_bits)
    trunk, flops = _measure_linear(backend, encoding, cols, min(sample_bytes, sizes.trunk_bytes))
    num_experts = max(1, min(footprint.top_k, sample_bytes // footprint.layout.nbytes))
    experts = _measure_experts(backend, footprint.layout, num_experts, footprint.top_k, sizes.expert_cache_bytes)
    return trunk, experts, flops


@functools.cache
def _measure_linear(backend: str, encoding: Encoding, cols: int, size: int) -> tuple[float, float]:
    """Times a linear layer of `size` bytes. Returns its bytes a second for one token, and its FLOP/s for many."""
    samples = Samples()
    linear = kernels.select(backend).linear
    matrix = samples.matrix(encoding, max(8, size // encoding.nbytes(1, cols)), cols)
    prefill_rows = matrix.rows if backend == "metal" else matrix.rows // 12  # A CPU would take too long over them all.
    prefill_matrix = matrix.take(slice(0, max(8, prefill_rows)))
    one_token = samples.normal(1, cols)
    many_tokens = samples.normal(96, cols)
    decode_seconds = timing.best_seconds(lambda: linear(one_token, matrix), 4)
    prefill_seconds = timing.best_seconds(lambda: linear(many_tokens, prefill_matrix), 2)
    prefill_flops = 2 * many_tokens.size * prefill_matrix.rows
    return encoding.nbytes(matrix.rows, cols) / decode_seconds, prefill_flops / prefill_seconds


measured_expert_speeds: dict[object, float] = {}  # the results of `_measure_experts`, so that each is timed once


def _measure_experts(backend: str, layout: ExpertLayout, count: int, top_k: int, spare_bytes: int) -> float:
    """Times `count` experts on one token, with the kernel design that a load would choose. Returns bytes a second."""
    if backend == "ops" and not isinstance(layout.down, Dense):  # These are too slow to time at their full size.
        layout = replace(layout, width=256, inner=256)
    key = (backend, layout, count, top_k)
    if key not in measured_expert_speeds:
        # On Metal, `exact` changes only a prompt's products, so it does not affect the speed of one token.
        chosen = kernels.select(backend, exact=backend == "metal")
        fastest_designs(chosen, layout, top_k, spare_bytes).apply(chosen)
        arguments = Samples().experts(layout, Activation(), np.arange(count)[None])
        measured_expert_speeds[key] = count * layout.nbytes / timing.seconds(chosen.experts, arguments, 4)
    return measured_expert_speeds[key]


_disk_speeds: dict[object, float] = {}  # the measured speeds, by the model's first expert file


def _disk_speed(sizes: Sizes) -> float:
    """Returns the read speed of the model's drive, or of the user's cache folder's if the model is not here yet."""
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
            return _FALLBACK_DISK_SPEED
    return _disk_speeds[key]
