"""The plan: every size that the loader and the model obey."""

from dataclasses import dataclass, replace
from typing import Any

from mlx_kimi.memplan.demands import Demands
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.units import MiB, format_size, round_up

LEAST_ROWS = 512  # the floor counts a pass of this many
CACHE_STEP = 256  # tokens by which attention caches grow

# By backend: freed buffers that MLX may keep for reuse.
BUFFER_CACHE = {"cpu": 32 * MiB, "ops": 32 * MiB, "metal": 256 * MiB}
_LATER_GROWTH = 48 * MiB  # threads and their scratch, mapped windows, and modules that are imported on first use


@dataclass(frozen=True)
class Plan:
    demands: Demands
    machine: Machine
    budget_bytes: int
    context: int
    trunk_bits: int | None  # None: as stored
    pass_rows: int
    slots: int

    @property
    def trunk_bytes(self) -> int:
        return self.demands.trunk_bytes(self.trunk_bits)

    @property
    def expert_cache_bytes(self) -> int:
        return self.slots * self.demands.slot_bytes

    @property
    def activation_bytes(self) -> int:
        needs = self.demands
        exact = self.pass_rows * (needs.per_row + self.context * needs.per_score) + needs.workspace
        if self.machine.backend == "cpu":
            return exact
        # MLX's lazy graphs keep temporaries longer than the C kernels do, and experts are unpacked to float32.
        return 2 * exact + 4 * needs.expert_matrix * (3 if self.machine.backend == "metal" else 6) + 64 * MiB

    @property
    def lines(self) -> dict[str, int]:
        """Memory by part. They add up to `peak_bytes`."""
        return {
            "trunk": self.trunk_bytes,
            "KDA state": self.demands.state,
            "latent cache": round_up(self.context, CACHE_STEP) * self.demands.per_token,
            "activations": self.activation_bytes,
            "expert cache": self.expert_cache_bytes,
            "runtime": self.machine.held + _LATER_GROWTH + BUFFER_CACHE[self.machine.backend],
        }

    @property
    def peak_bytes(self) -> int:
        return sum(self.lines.values())

    @property
    def floor_bytes(self) -> int:
        """The least budget that runs this trunk at this context."""
        return replace(self, pass_rows=min(LEAST_ROWS, self.context), slots=self.demands.least_slots).peak_bytes

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.budget_bytes

    @property
    def disk_bytes(self) -> int:
        return self.demands.disk_bytes

    def as_dict(self) -> dict[str, Any]:
        names = "fits budget_bytes floor_bytes trunk_bytes expert_cache_bytes peak_bytes disk_bytes context pass_rows"
        return {name: getattr(self, name) for name in names.split()} | {
            "trunk_bits": self.trunk_bits or "stored",
            "lines": self.lines,
        }

    def summary(self) -> str:
        trunk = "as stored" if self.trunk_bits is None else f"narrowed to {self.trunk_bits} bits"
        return (
            f"Budget {format_size(self.budget_bytes)}: trunk {format_size(self.trunk_bytes)} ({trunk}), "
            f"expert cache {format_size(self.expert_cache_bytes)} "
            f"({self.slots:,} of {self.demands.most_slots:,} experts), context {self.context:,} tokens."
        )
