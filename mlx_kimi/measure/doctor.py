"""Every kernel checked and timed on this device, with no model. The report names no user and no path."""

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
from mlx_kimi.quants import GGML, VQ, Affine, Dense, ExpertLayout, Mxfp4
from mlx_kimi.utils import macos
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import GiB, MiB

FORMAT_VERSION = 1
EXPERTS = (VQ(), VQ(2), VQ(4, 64, 6), Mxfp4(), Dense(mx.bfloat16), Affine(4, 64), *GGML.values())
RECORD = 12_406_784  # bytes of one of K3's VQ3R experts
IDLE_SECONDS = 3  # macOS 26 unwires a program's memory after one, unless MLX keeps asking for it
_TEST_FILE = 512 * MiB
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
    """The first has the default designs."""
    if mx.metal.is_available():
        return {f"metal ({name})": chosen for name, chosen in tuning.metal_sets().items()}
    return {name: kernels.cpu_kernels(name) for name in native.variants()} or {"ops": kernels.plain_kernels()}


def _checks(name: str, chosen: Kernels) -> dict[str, Any]:
    forms = [ExpertLayout.all_in(0, 0, encoding) for encoding in EXPERTS]
    cases = chain(
        model_cases(replace(_K3, experts=forms, unpacks_experts=not chosen.exact)),
        attention_cases(KernelUse(latents=(512, 512))),  # DeepSeek-V4's
        conversion_cases([VQ()], [(3, 8)]),
    )
    if psutil.virtual_memory().total >= 16 * GiB:  # room for a pool that 32-bit offsets cannot reach across
        cases = chain(cases, expert_cases(forms[0], KernelUse(segment_bytes=4 * GiB)))
    faults, count = [], 0
    for case in cases:
        count += 1
        if fault := check.fault(chosen.fast.get(case.operation) or getattr(chosen, case.operation), case):
            faults.append({"operation": case.operation, "case": case.description, "fault": anonymous(fault)})
        del case  # so that one large pool is alive at a time
    for operation in {fault["operation"] for fault in faults} & chosen.fast.keys():
        chosen.use_definition(operation)  # so that nothing that is composed of it is timed with it
    return {"kernels": name, "cases": count, "faults": faults}


def _speeds(sets: dict[str, Kernels], checks: list[dict[str, Any]], shrink: int) -> Iterator[dict[str, Any]]:
    """On a GPU, each beside MLX's own way to do the same. On a CPU that is many times slower, and is left out."""
    broken = {(result["kernels"], fault["operation"]) for result in checks for fault in result["faults"]}
    on_gpu = mx.metal.is_available()
    for workload in workloads(shrink):
        operation, mlx_seconds = workload.operation, timing.best_seconds(workload.mlx_equivalent()) if on_gpu else None
        names = [name for name in sets if name != "portable" or len(sets) == 1]
        for name in names if operation == "experts" or not on_gpu else names[:1]:  # Metal's sets differ only in that
            if (name, operation) in broken:
                continue
            seconds = timing.seconds(
                getattr(sets[name], operation), workload.arguments, 5 if workload.tokens == 1 else 2
            )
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


def _token_after_idling(chosen: Kernels, shrink: int) -> dict[str, float]:
    """A token's products with a trunk of 1 GiB: straight after others, and after a pause."""
    samples, width = Samples(), 7168 // shrink
    matrices = [samples.matrix(TRUNK[0], GiB // 8 // shrink**3 // TRUNK[0].nbytes(1, width), width) for _ in range(8)]
    x = samples.normal(1, width)

    def token_seconds() -> float:
        began = time.perf_counter()
        mx.eval([chosen.linear(x, matrix) for matrix in matrices])
        return time.perf_counter() - began

    busy = min(token_seconds() for _ in range(3))
    time.sleep(IDLE_SECONDS)
    return {"idle_seconds": IDLE_SECONDS, "busy_token_seconds": busy, "idle_token_seconds": token_seconds()}


def drive_speed(path: Path, shrink: int = 1) -> float:
    """Reads a large file that is there already, or else writes one, reads it and deletes it."""
    size = _TEST_FILE // shrink
    try:
        present = {
            file: file.stat().st_size for file in ([path] if path.is_file() else path.iterdir()) if file.is_file()
        }
        if max(present.values(), default=0) >= (RECORD if path.is_file() else size):
            return probes.disk_speed(present, RECORD, 2 / shrink)
        return probes.empty_drive_speed(path, size, RECORD, 2 / shrink)
    except OSError as error:
        raise InputError(
            f"Cannot measure the drive at {path}: {error.strerror}. Give --drive a writable folder, or a large file."
        ) from error


def anonymous(text: str) -> str:
    text = re.sub(r"(?<![\w/])/(?:[^/:\n]+/)+", "…/", text.replace(str(Path.home()), "/~"))
    with contextlib.suppress(KeyError, OSError):  # a user with no name
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "…", text)
    return text


@awake()
@macos.explaining_gpu_errors()
def examine(drive: Path, shrink: int = 1) -> dict[str, Any]:
    macos.wire_memory()
    sets = _kernel_sets()
    backend, disk = next(iter(sets.values())).backend, drive_speed(drive, shrink)
    release = platform.mac_ver()[0] or platform.release().split("-")[0]
    checks = [_checks(name, chosen) for name, chosen in sets.items()]
    shrink = shrink if backend != "ops" else max(shrink, 4)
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
        "after_idling": _token_after_idling(next(iter(sets.values())), shrink),
    }
