"""Every kernel checked and timed on this device, with no model. The report names no user and no path."""

import contextlib
import getpass
import platform
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import psutil

from mlx_kimi import kernels
from mlx_kimi.awake import awake
from mlx_kimi.checkpoint import ExpertForm
from mlx_kimi.errors import InputError
from mlx_kimi.kernels import OPERATIONS, Kernels, check, native, tuning
from mlx_kimi.kernels.samples import SITU, Arguments, Samples
from mlx_kimi.memplan import probes
from mlx_kimi.memplan.machine import processor_name
from mlx_kimi.quants import GGML, VQ, Affine, Dense, Mxfp4
from mlx_kimi.units import MiB

FORMAT_VERSION = 1
TRUNK = (Affine(4, 128, centered=True), Affine(6, 128), Affine(8, 128), Dense(mx.bfloat16))
EXPERTS = (VQ(), VQ(2), VQ(4, 64, 6), Mxfp4(), Dense(mx.bfloat16), Affine(4, 64), *GGML.values())
RECORD = 12_406_784  # bytes of one of K3's VQ3R experts
_TEST_FILE = 512 * MiB

Workload = tuple[str, str, Arguments, int]  # operation, description, arguments, and the bytes that it must move


def _kernel_sets() -> dict[str, Kernels]:
    """The first is the one that a model would use."""
    if mx.metal.is_available():
        return {f"metal ({name})": chosen for name, chosen in tuning.metal_sets().items()}
    return {name: kernels.cpu_kernels(name) for name in native.variants()} or {"ops": kernels.plain_kernels()}


def workloads(shrink: int = 1) -> Iterator[Workload]:
    """One token's work in one of K3's layers, with sizes divided by `shrink`."""
    samples, width, heads = Samples(), 7168 // shrink, 96 // shrink
    normal = samples.normal

    def fixed(operation: str, description: str, size: int, *arguments: Any) -> Workload:
        return operation, description, lambda: arguments, size

    for encoding in TRUNK:
        rows = 128 * MiB // shrink**2 // encoding.nbytes(1, width)  # more than any cache
        matrix = samples.matrix(encoding, rows, width)
        yield fixed("linear", encoding.name, encoding.nbytes(rows, width), normal(1, width), matrix)
    for form in (
        ExpertForm.all_in(width // 2, 3072 // shrink, encoding)
        for encoding in (VQ(), Mxfp4(), *(GGML[name] for name in ("IQ2_XXS", "Q2_K", "Q4_K") if shrink == 1))
    ):
        yield "experts", form.name, samples.experts(form, SITU, np.arange(16)[None]), 16 * form.nbytes
        matrix = samples.matrix(*form.matrices[0])
        yield fixed("unpack", form.name, form.nbytes // 3 + 4 * form.width * form.inner, matrix)
    yield fixed("kda", "", 8 * heads * 128 * 128, *samples.kda(1, heads, 128, -5.0))
    kv_b = samples.matrix(TRUNK[0], 256 * heads, 512)
    yield fixed(
        "per_head", TRUNK[0].name, TRUNK[0].nbytes(128 * heads, 512), normal(1, heads, 128), kv_b, range(128), True
    )
    keys = 4096 // shrink
    yield fixed("latent_attention", "", 4 * keys * 576, normal(1, heads, 576), normal(keys, 576), 512, keys, 0.07)
    k = normal(1, 8, keys, 64)
    yield fixed("attention", "", 2 * k.nbytes, normal(1, 16, 1, 64), k, normal(*k.shape), 0.1, None)
    x, saved = normal(1, width), normal(8, 1, width)
    yield fixed("mix", "", 12 * x.nbytes, saved, x, normal(width), x / width, 1e-5)
    yield fixed("activate", "", 3 * x.nbytes, x, x, SITU)
    yield fixed("rms_norm", "", 3 * x.nbytes, x, normal(width), 1e-5)
    yield fixed("add", "", 3 * x.nbytes, x, x)
    yield fixed("combine", "", 9 * x.nbytes, normal(16, width // 2), normal(1, 16))
    vectors = 2**16 // shrink**3
    yield fixed("search", "", 32 * vectors, *samples.search(vectors, 8))
    yield fixed("route", "", 8 * 896, normal(1, 896), normal(896), 16, True, 1.0)


def _checks(name: str, chosen: Kernels) -> dict[str, Any]:
    faults, count = [], 0
    for operation, description, arguments in Samples().cases(TRUNK, [ExpertForm.all_in(0, 0, e) for e in EXPERTS]):
        count += 1
        if fault := check.fault(getattr(chosen, operation), OPERATIONS[operation].plain, arguments):
            faults.append({"operation": operation, "case": description, "fault": anonymous(fault)})
    return {"kernels": name, "cases": count, "faults": faults}


def _speeds(sets: dict[str, Kernels], checks: list[dict[str, Any]], shrink: int) -> Iterator[dict[str, Any]]:
    broken = {(result["kernels"], fault["operation"]) for result in checks for fault in result["faults"]}
    for operation, description, arguments, size in workloads(shrink):
        timed = []
        for name, chosen in sets.items():
            form = getattr(chosen, operation)
            if (name, operation) not in broken and form not in timed and (name != "portable" or len(sets) == 1):
                timed.append(form)
                seconds = tuning.seconds(form, arguments)
                row = {"kernels": name, "operation": operation, "case": description}
                yield row | {"seconds": seconds, "bytes_per_second": size / seconds}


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
def examine(drive: Path, shrink: int = 1) -> dict[str, Any]:
    sets = _kernel_sets()
    backend, disk = next(iter(sets.values())).backend, drive_speed(drive, shrink)
    release = platform.mac_ver()[0] or platform.release().split("-")[0]
    checks = [_checks(name, chosen) for name, chosen in sets.items()]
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
        "speeds": list(_speeds(sets, checks, shrink if backend != "ops" else max(shrink, 4))),
    }
