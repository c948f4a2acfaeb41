"""The sizes of a plan, which the loader and the model obey."""

from dataclasses import dataclass, replace
from typing import Self

from mlx_kimi.configs.common import CACHE_STEP
from mlx_kimi.experts.readers import THREADS
from mlx_kimi.kernels import experts, mla
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.options import MAX_DRAFT_TOKENS, Options
from mlx_kimi.utils.units import MiB, format_size, round_up

MIN_ROWS = 512  # the floor counts a pass of this many
MAX_PREFIX_ENTRIES = 4  # after the system message, before the last message, after the prompt, and before each pass
TOKENIZER_BYTES_PER_TOKEN = 700  # bytes for each token of a vocabulary, where a plan is made without loading it

_LATER_GROWTH = 32 * MiB  # threads and their scratch, mapped windows, and the allocator's slack


@dataclass(frozen=True, repr=False)
class Sizes:
    footprint: ModelFootprint
    machine: Machine
    options: Options
    budget_bytes: int
    context: int
    trunk_bits: int | None  # None: as stored
    pass_rows: int
    slots: int
    prefix_entries: int = 0  # recurrent states, beside the one in use
    image_tokens: int = 0  # of the largest image; 0 leaves no room for the tower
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
        footprint = self.footprint
        if self.run is None or self.machine.backend == "metal":
            return self.slots
        return min(self.slots, footprint.token_experts * self._tokens)

    @property
    def trunk_bytes(self) -> int:
        return self.footprint.trunk_bytes(self.trunk_bits)

    @property
    def expert_cache_bytes(self) -> int:
        return self.footprint.cache_bytes(self.slots)

    @property
    def activation_bytes(self) -> int:
        costs, layout, rows = self.footprint.costs, self.footprint.layout, self.pass_rows
        if self.run and self.run[0]:
            rows = -(-self.run[0] // -(-self.run[0] // rows))  # passes are of equal size
        exact = rows * (costs.per_row + self._tokens * costs.per_score)
        exact += min(rows, mla.QUERY_BLOCK) * costs.per_block_row + costs.workspace
        if self.image_tokens:  # the tower runs between passes
            exact = max(exact, self.image_tokens * self.footprint.tower.per_token + self.footprint.tower.workspace)
        if self.machine.backend == "cpu":
            return exact
        # MLX's lazy graphs keep temporaries longer than the C kernels do.
        if self.machine.backend == "ops":  # which unpacks experts to float32
            return 2 * exact + 24 * layout.width * layout.inner + 64 * MiB
        expansion = costs.mla_shape.expansion_bytes(rows, self._tokens) if costs.mla_shape else 0
        return exact + max(exact, expansion) + experts.metal_workspace(layout, rows * self.footprint.top_k) + 64 * MiB

    @property
    def vision_bytes(self) -> int:
        """The tower's weights, and the rows of the images in a pass, the first and last of which reach beyond it."""
        tower = self.footprint.tower
        rows = min(self._tokens, self.pass_rows + 2 * self.image_tokens)
        return sum(w.nbytes(self.trunk_bits) for w in tower.weights) + rows * tower.row if self.image_tokens else 0

    def kv_bytes(self, tokens: int) -> int:
        return round_up(tokens, CACHE_STEP) * (self.footprint.costs.per_token + self.footprint.costs.index_per_token)

    def sequence_bytes(self, tokens: int) -> int:
        return self.footprint.prefix_entry_bytes + self.kv_bytes(tokens)

    def prefix_cache_room(self, *tokens: int) -> int:
        """While runs have so many tokens each. Snapshots and runs borrow from each other what is not needed yet."""
        planned = self.prefix_entries * self.footprint.prefix_entry_bytes + self.options.batch * self.sequence_bytes(
            self.context
        )
        return planned - sum(map(self.sequence_bytes, tokens))

    @property
    def draft_bytes(self) -> int:
        """The state from before a draft, what its rows need to be taken back, their logits, and any draft model."""
        rows = (1 + MAX_DRAFT_TOKENS) * (self.footprint.costs.per_draft_row + 8 * self.footprint.vocab_size)
        return self.footprint.costs.state + rows + self.options.draft_model_bytes if self.options.drafts else 0

    @property
    def buffer_cache_bytes(self) -> int:
        """Freed buffers that MLX may keep for reuse. A GPU has a whole layer's in flight."""
        return min(max(16 * MiB, self.trunk_bytes // 100 if self.machine.backend == "metal" else 0), 256 * MiB)

    @property
    def lines(self) -> dict[str, int]:
        """Memory by part. They add up to `peak_bytes`."""
        footprint, others = self.footprint, (self.options.batch - 1) * self.sequence_bytes(self.context)
        optional = {
            "index keys": round_up(self._tokens, CACHE_STEP) * footprint.costs.index_per_token,
            "batch": others,
            "drafts": self.draft_bytes,
            "mirrors": self.options.mirrors * THREADS * footprint.slot_bytes,
        }
        return {
            "trunk": self.trunk_bytes,
            "KDA state": footprint.costs.state,
            "latent cache": round_up(self._tokens, CACHE_STEP) * footprint.costs.per_token,
            **{name: size for name, size in optional.items() if size},
            "snapshots": min(
                MAX_PREFIX_ENTRIES * footprint.prefix_entry_bytes, self.prefix_cache_room(self._tokens) - others
            ),
            "activations": self.activation_bytes,
            "vision": self.vision_bytes,
            "expert cache": footprint.cache_bytes(self.slots_in_use),
            "runtime": self.machine.held + _LATER_GROWTH + self.buffer_cache_bytes,
        }

    @property
    def peak_bytes(self) -> int:
        return sum(self.lines.values())

    @property
    def floor_bytes(self) -> int:
        """The least budget that runs this trunk at this context."""
        return replace(
            self, pass_rows=min(MIN_ROWS, self.context), slots=self.footprint.min_slots, prefix_entries=0, run=None
        ).peak_bytes

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.budget_bytes

    @property
    def disk_bytes(self) -> int:
        """Of one machine."""
        footprint = self.footprint
        return footprint.disk_bytes - (footprint.all_experts - footprint.max_slots) * footprint.expert_bytes

    def summary(self) -> str:
        trunk = "as stored" if self.trunk_bits is None else f"narrowed to {self.trunk_bits} bits"
        return (
            f"Budget {format_size(self.budget_bytes)}: trunk {format_size(self.trunk_bytes)} ({trunk}), "
            f"expert cache {format_size(self.expert_cache_bytes)} "
            f"({self.slots:,} of {self.footprint.max_slots:,} experts), context {self.context:,} tokens."
        )
