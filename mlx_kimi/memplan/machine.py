"""The machine that a plan is for."""

from dataclasses import dataclass

import mlx.core as mx
import psutil

from mlx_kimi import memory
from mlx_kimi.kernels import native


def processor_name() -> str:
    name = str(mx.device_info().get("device_name", "unknown"))
    if mx.metal.is_available():
        return name
    return f"{name} ({psutil.cpu_count()} cores{''.join(f', {variant}' for variant in native.variants()[:1])})"


@dataclass(frozen=True)
class Machine:
    ram: int
    safe_budget: int  # for the whole process
    held: int  # by the process before any weight is loaded
    backend: str

    @classmethod
    def probe(cls, backend: str) -> "Machine":
        system, held = psutil.virtual_memory(), memory.held()
        working_set = int(mx.device_info().get("max_recommended_working_set_size", system.total))
        return cls(
            system.total,
            min(system.total * 3 // 4, working_set, held + system.available * 9 // 10),
            held,
            backend,
        )
