"""The measurements of the `doctor` command: checks and timings of every kernel on this device, without a model.

The report contains no user name and no path, so that it can be pasted into a public bug report.
"""

import contextlib
import getpass
import platform
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import mlx.core as mx
import psutil

from mlx_kimi import kernels
from mlx_kimi.errors import InputError
from mlx_kimi.kernels import Kernels, check, native, timing, tuning
from mlx_kimi.kernels.cases import KernelUse, attention_cases, conversion_cases, expert_cases, model_cases
from mlx_kimi.kernels.samples import Samples
from mlx_kimi.measure.workloads import TRUNK, workloads
from mlx_kimi.memplan import probes
from mlx_kimi.memplan.machine import processor_name
from mlx_kimi.quants import GGML, VQ, Affine, Dense, ExpertLayout, Mxfp4, Mxfp8, Nvfp4
from mlx_kimi.utils import macos
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import GiB, MiB

FORMAT_VERSION = 1
EXPERTS = (VQ(), VQ(2), VQ(4, 64, 6), Mxfp4(), Mxfp8(), Nvfp4(), Dense(mx.bfloat16), Affine(4, 64), *GGML.values())
EXPERT_BYTES = 12_406_784  # The size of one of K3's experts in the VQ3R encoding.
IDLE_SECONDS = 3  # macOS 26 unwires a program's memory after one idle second, unless MLX keeps requesting it.
_TEST_FILE_BYTES = 512 * MiB
_K3 = KernelUse(
    trunk=TRUNK,
    unpacked=(Mxfp4(), GGML["Q4_K"]),
    per_head=TRUNK[:1],
    kda=(96, 128, 4),
    head_widths=(192, 128),
    latents=(512, 576),
    latent_cache=Dense(mx.float32),
    router=(896, 16),
    residual_width=7168,
)


def _kernel_sets() -> dict[str, Kernels]:
    """Returns every set of kernels that this machine can run, by name. The first is the default one."""
    if mx.metal.is_available():
        return {f"metal ({name})": kernel_set for name, kernel_set in tuning.metal_sets().items()}
    return {name: kernels.cpu_kernels(name) for name in native.variants()} or {"ops": kernels.reference_kernels()}


def _checks(name: str, kernel_set: Kernels) -> dict[str, Any]:
    """Runs the self-check's cases on a set of kernels, and returns that set's entry in the report."""
    layouts = [ExpertLayout.uniform(0, 0, encoding) for encoding in EXPERTS]
    cases = chain(
        model_cases(replace(_K3, experts=layouts, unpacks_experts=not kernel_set.exact)),
        attention_cases(KernelUse(latents=(512, 512))),  # These are DeepSeek-V4's sizes.
        conversion_cases([VQ()], [(3, 8)]),
    )
    if psutil.virtual_memory().total >= 16 * GiB:  # There is room to test offsets that overflow 32 bits.
        cases = chain(cases, expert_cases(layouts[0], KernelUse(segment_bytes=4 * GiB)))
    faults = []
    count = 0
    for case in cases:
        count += 1
        implementation = kernel_set.fast.get(case.operation) or getattr(kernel_set, case.operation)
        if fault := check.find_fault(implementation, case):
            faults.append({"operation": case.operation, "case": case.description, "fault": anonymized(fault)})
        del case  # A case can hold gigabytes, so only one may be alive at a time.
    for operation in {fault["operation"] for fault in faults} & kernel_set.fast.keys():
        kernel_set.use_definition(operation)  # Operations that are composed of a faulty one must not be timed with it.
    return {"kernels": name, "cases": count, "faults": faults}


def _speeds(sets: dict[str, Kernels], checks: list[dict[str, Any]], shrink: int) -> Iterator[dict[str, Any]]:
    """Yields the report's timings: one for each workload and each set of kernels that passed its checks.

    On a GPU, MLX's equivalent is timed too. On a CPU, MLX is many times slower, and is left out.
    """
    broken = {(result["kernels"], fault["operation"]) for result in checks for fault in result["faults"]}
    on_gpu = mx.metal.is_available()
    for workload in workloads(shrink):
        operation = workload.operation
        mlx_seconds = timing.best_seconds(workload.mlx_equivalent()) if on_gpu else None
        names = [name for name in sets if name != "portable" or len(sets) == 1]
        if on_gpu and operation != "experts":  # The sets of Metal kernels differ only in `experts`.
            names = names[:1]
        for name in names:
            if (name, operation) in broken:
                continue
            repeats = 5 if workload.tokens == 1 else 2
            seconds = timing.seconds(getattr(sets[name], operation), workload.arguments, repeats)
            yield {
                "kernels": name,
                "operation": operation,
                "case": workload.description,
                "tokens": workload.tokens,
                "seconds": seconds,
                "bytes_per_second": workload.bytes_moved / seconds,
                "flops": workload.flops / seconds or None,
                "mlx_equivalent": workload.mlx_name if on_gpu else None,
                "mlx_seconds": mlx_seconds,
            }


def _token_after_idling(kernel_set: Kernels, shrink: int) -> dict[str, float]:
    """Times one token's products with 1 GiB of weights, first back to back and then after a pause.

    A slower time after the pause shows that the weights' memory did not stay wired.
    """
    samples = Samples()
    width = 7168 // shrink
    rows = GiB // 8 // shrink**3 // TRUNK[0].nbytes(1, width)
    matrices = [samples.matrix(TRUNK[0], rows, width) for _ in range(8)]
    x = samples.normal(1, width)

    def token_seconds() -> float:
        started = time.perf_counter()
        mx.eval([kernel_set.linear(x, matrix) for matrix in matrices])
        return time.perf_counter() - started

    busy = min(token_seconds() for _ in range(3))
    time.sleep(IDLE_SECONDS)
    return {"idle_seconds": IDLE_SECONDS, "busy_token_seconds": busy, "idle_token_seconds": token_seconds()}


def drive_speed(path: Path, shrink: int = 1) -> float:
    """Returns the uncached read speed, in bytes per second, of the drive that holds the file or folder `path`.

    It reads a large file that is already there. If there is none, it writes one, reads it and deletes it.
    """
    size = _TEST_FILE_BYTES // shrink
    try:
        entries = [path] if path.is_file() else path.iterdir()
        present = {file: file.stat().st_size for file in entries if file.is_file()}
        if max(present.values(), default=0) >= (EXPERT_BYTES if path.is_file() else size):
            return probes.disk_speed(present, EXPERT_BYTES, 2 / shrink)
        return probes.empty_drive_speed(path, size, EXPERT_BYTES, 2 / shrink)
    except OSError as error:
        raise InputError(
            f"Cannot measure the drive at {path}: {error.strerror}. Give --drive a writable folder, or a large file."
        ) from error


def anonymized(text: str) -> str:
    """Returns the text with the folders of any paths, and the user's name, replaced by an ellipsis."""
    text = re.sub(r"(?<![\w/])/(?:[^/:\n]+/)+", "…/", text.replace(str(Path.home()), "/~"))
    with contextlib.suppress(KeyError, OSError):  # The user may have no name.
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "…", text)
    return text


@awake()
@macos.explaining_gpu_errors()
def examine(drive: Path, shrink: int = 1) -> dict[str, Any]:
    """Runs all checks and timings, and returns the report that `doctor --json` prints. `shrink` divides the sizes."""
    macos.wire_memory()
    sets = _kernel_sets()
    default_kernels = next(iter(sets.values()))
    backend = default_kernels.backend
    disk = drive_speed(drive, shrink)
    release = platform.mac_ver()[0] or platform.release().split("-")[0]
    checks = [_checks(name, kernel_set) for name, kernel_set in sets.items()]
    if backend == "ops":  # The reference implementations are too slow for the full sizes.
        shrink = max(shrink, 4)
    return {
        "format_version": FORMAT_VERSION,
        "ok": not any(result["faults"] for result in checks),
        "versions": {name: version(name) for name in ("mlx-kimi", "mlx", "mlx-lm", "numpy")},
        "python": platform.python_version(),
        "system": f"{platform.system()} {release} {platform.machine()}",
        "processor": processor_name(),
        "ram_bytes": psutil.virtual_memory().total,
        "device": mx.device_info(),
        "backend": backend,
        "memory_bytes_per_second": probes.memory_speed(backend),
        "disk_bytes_per_second": disk,
        "product_flops": probes.product_speed(backend),
        "checks": checks,
        "speeds": list(_speeds(sets, checks, shrink)),
        "after_idling": _token_after_idling(default_kernels, shrink),
    }
