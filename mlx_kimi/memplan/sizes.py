"""The sizes of a plan, which the loader and the model obey."""

from dataclasses import dataclass, replace
from typing import Self

from mlx_kimi.memplan.demands import Demands
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.options import Options
from mlx_kimi.quants import Symmetric
from mlx_kimi.units import MiB, format_size, round_up

LEAST_ROWS = 512  # the floor counts a pass of this many
CACHE_STEP = 256  # tokens by which attention caches grow
QUERY_BLOCK = 64  # rows that attend at a time: an absorbed query is three times as wide as a plain one

_LATER_GROWTH = 24 * MiB  # threads and their scratch, mapped windows, and the allocator's slack
_IMAGE = 256 * MiB  # the vision tower's activations, by estimate


@dataclass(frozen=True, repr=False)
class Sizes:
    demands: Demands
    machine: Machine
    options: Options
    budget_bytes: int
    context: int
    trunk_bits: int | None  # None: as stored
    pass_rows: int
    slots: int
    run: tuple[int, int] | None = None  # tokens of a prompt and of its reply; None for a full context

    def for_run(self, prompt_tokens: int, max_tokens: int | None) -> Self:
        """The same plan, with the peak of one prompt and its reply."""
        return replace(self, run=(prompt_tokens, self.context if max_tokens in (None, -1) else max_tokens or 0))

    @property
    def _tokens(self) -> int:
        return min(sum(self.run), self.context) if self.run else self.context

    @property
    def slots_in_use(self) -> int:
        """Those that the run could fill. Wired memory is all in use from the start."""
        needs = self.demands
        if self.run is None or self.machine.backend == "metal":
            return self.slots
        return min(self.slots, needs.token_experts * self._tokens)

    @property
    def trunk_bytes(self) -> int:
        return self.demands.trunk_bytes(self.trunk_bits)

    @property
    def expert_cache_bytes(self) -> int:
        return self.slots * self.demands.slot_bytes

    @property
    def activation_bytes(self) -> int:
        usage, form, rows = self.demands.usage, self.demands.form, self.pass_rows
        if self.run and self.run[0]:
            rows = -(-self.run[0] // -(-self.run[0] // rows))  # passes are of equal size
        exact = rows * (usage.per_row + self._tokens * usage.per_score)
        exact += min(rows, QUERY_BLOCK) * usage.per_block_row + usage.workspace
        if self.machine.backend == "cpu":
            return exact
        # MLX's lazy graphs keep temporaries longer than the C kernels do, and experts are unpacked to float32.
        return 2 * exact + 4 * form.width * form.inner * (3 if self.machine.backend == "metal" else 6) + 64 * MiB

    @property
    def buffer_cache_bytes(self) -> int:
        """Freed buffers that MLX may keep for reuse. A GPU has a whole layer's in flight."""
        return min(max(16 * MiB, self.trunk_bytes // 100 if self.machine.backend == "metal" else 0), 256 * MiB)

    @property
    def lines(self) -> dict[str, int]:
        """Memory by part. They add up to `peak_bytes`."""
        needs = self.demands
        return {
            "trunk": self.trunk_bytes,
            "KDA state": needs.usage.state,
            "latent cache": round_up(self._tokens, CACHE_STEP) * needs.usage.per_token,
            "activations": self.activation_bytes,
            "vision": Symmetric(8).nbytes(1, needs.vision_weights) + _IMAGE if self.options.vision else 0,
            "expert cache": self.slots_in_use * needs.slot_bytes,
            "runtime": self.machine.held + _LATER_GROWTH + self.buffer_cache_bytes,
        }

    @property
    def peak_bytes(self) -> int:
        return sum(self.lines.values())

    @property
    def floor_bytes(self) -> int:
        """The least budget that runs this trunk at this context."""
        return replace(
            self, pass_rows=min(LEAST_ROWS, self.context), slots=self.demands.least_slots, run=None
        ).peak_bytes

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.budget_bytes

    @property
    def disk_bytes(self) -> int:
        return self.demands.disk_bytes

    def summary(self) -> str:
        trunk = "as stored" if self.trunk_bits is None else f"narrowed to {self.trunk_bits} bits"
        return (
            f"Budget {format_size(self.budget_bytes)}: trunk {format_size(self.trunk_bytes)} ({trunk}), "
            f"expert cache {format_size(self.expert_cache_bytes)} "
            f"({self.slots:,} of {self.demands.most_slots:,} experts), context {self.context:,} tokens."
        )
