"""`Sizes`: the outcome of dividing a memory budget. The loader and the engine allocate what it says, and no more."""

from dataclasses import dataclass, replace
from typing import Self

from mlx_kimi.configs.common import CACHE_STEP, MIN_DOCUMENT_TOKENS
from mlx_kimi.experts.groups import group_bytes
from mlx_kimi.experts.readers import THREADS
from mlx_kimi.kernels import experts, mla
from mlx_kimi.memplan.footprint import FLOAT32_BYTES, ModelFootprint
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.options import MAX_DRAFT_TOKENS, Options
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.units import MiB, ceil_div, format_size, round_up

MIN_ROWS = 512  # Even the smallest plan has room for a block of this many rows.
# The most prefix cache entries that memory is reserved for. A short prompt and its reply leave no more than this.
MAX_PREFIX_ENTRIES = 4
# While the context is not full, the prefix cache uses the rest of its memory too, for up to this many entries.
# There is a limit because a lookup compares them all.
MAX_KEPT_ENTRIES = 24
MIN_REQUEST_BYTES, MAX_REQUEST_BYTES = 8 * MiB, 256 * MiB
TOKENIZER_BYTES_PER_TOKEN = 700  # estimates a tokenizer's memory from its vocabulary, for plans that do not load it

# What the process gains after the plan is made: threads and their scratch space, mapped parts of files, and the
# allocator's slack.
_LATER_GROWTH_BYTES = 32 * MiB
_MAX_SWEEP_SLACK_BYTES = 32 * MiB  # for the gaps that freed temporaries leave between a sweep's lasting arrays
_GRAMMAR_BYTES_PER_TOKEN = 450  # of the vocabulary: llguidance's tries, as measured with K3's
_ROUTE_BYTES = 64  # for each chosen expert of each row of a sweep: its number and weight, and their sorted copies


def _largest_part(total: int, limit: int) -> int:
    """Returns the largest part when `total` rows are divided into as few equal parts of at most `limit` as possible."""
    return ceil_div(total, ceil_div(total, limit))


@dataclass(frozen=True, repr=False)
class Sizes:
    """How much memory each part of a loaded model gets. `Plan` adds a forecast of the speed to this."""

    footprint: ModelFootprint
    machine: Machine
    options: Options
    budget_bytes: int  # the most memory that the whole process may use
    context: int  # the most tokens in one sequence
    trunk_bits: int | None  # the bits that the trunk is quantized to as it loads. None keeps it as stored.
    pass_rows: int  # the most tokens in one forward pass
    slots: int  # the number of experts that the expert cache holds
    prefix_entries: int = 0  # the number of prefix cache entries that memory is reserved for
    image_tokens: int = 0  # the tokens of the largest image. With 0, no memory is reserved for the vision tower.
    run: tuple[int, int] | None = None  # the (prompt, reply) tokens that the peak is for. None means a full context.
    block_rows: int = MIN_ROWS  # the most rows that go through a layer at a time. A longer forward pass is a sweep.
    batch: int = 1  # the number of sequences that memory is reserved for
    batch_limit: int | None = None  # the most bytes for all of them but the first. None gives each a full context.
    has_grammars: bool = False  # whether memory is reserved for enforced output
    request_bytes: int = 0  # a server's memory for the requests in flight

    def for_run(self, prompt_tokens: int, max_tokens: int | None) -> Self:
        """Returns the same plan, with its peak memory worked out for one prompt and reply and not a full context."""
        reply_tokens = self.context if max_tokens is None or max_tokens == -1 else max_tokens
        return replace(self, run=(prompt_tokens, reply_tokens))

    @property
    def _sequence_tokens(self) -> int:
        """The length of the sequence that the peak is worked out for."""
        return min(sum(self.run), self.context) if self.run else self.context

    @property
    def _longest_pass(self) -> int:
        """The rows of the forward pass that the peak is worked out for."""
        return _largest_part(self.run[0], self.pass_rows) if self.run and self.run[0] else self.pass_rows

    @property
    def slots_in_use(self) -> int:
        """The number of expert cache slots that take up memory at the peak.

        A short run cannot fill them all. But on Metal the cache is wired, so all of it takes up memory from the start.
        """
        if self.run is None or self.machine.backend == "metal":
            return self.slots
        return min(self.slots, self.footprint.token_experts * self._sequence_tokens)

    @property
    def trunk_bytes(self) -> int:
        """The memory of the trunk, which is all the weights but the routed experts."""
        return self.footprint.trunk_bytes(self.trunk_bits)

    @property
    def expert_cache_bytes(self) -> int:
        return self.footprint.cache_bytes(self.slots)

    @property
    def activation_bytes(self) -> int:
        """The peak memory of the temporaries of one block of rows, or of the vision tower if that needs more."""
        footprint = self.footprint
        costs, layout, tower = footprint.costs, footprint.layout, footprint.tower
        rows = min(self.pass_rows, self.block_rows)
        if self.run and self.run[0]:
            rows = _largest_part(self._longest_pass, rows)
        needed = rows * (costs.per_row + self._sequence_tokens * costs.per_score)
        needed += min(rows, mla.QUERY_BLOCK) * costs.per_block_row + costs.workspace
        if self.image_tokens:  # The vision tower runs between forward passes, so their temporaries never coexist.
            needed = max(needed, self.image_tokens * tower.per_token + tower.workspace)
        if self.machine.backend == "cpu":
            return needed

        # MLX's lazy graphs keep temporaries for longer than the C kernels do, so the other back ends get twice as much.
        if self.machine.backend == "ops":
            dequantized_experts = 24 * layout.width * layout.inner  # two experts of three matrices, in float32
            return 2 * needed + dequantized_experts + 64 * MiB
        expanded_latents = costs.mla_shape.expansion_bytes(rows, self._sequence_tokens) if costs.mla_shape else 0
        expert_workspace = experts.metal_workspace(layout, rows * footprint.top_k)
        return needed + max(needed, expanded_latents) + expert_workspace + 64 * MiB

    def sweep_bytes(self, rows: int) -> int:
        """Returns the memory that a forward pass of this many rows needs beside `activation_bytes`."""
        if rows <= self.block_rows:
            return 0
        footprint = self.footprint
        image_embedding = footprint.tower.row if self.image_tokens else 0
        per_row = footprint.costs.per_sweep_row + image_embedding + _ROUTE_BYTES * footprint.top_k
        slack = min(rows * per_row // 4, _MAX_SWEEP_SLACK_BYTES)
        # While a group of experts runs, no block's temporaries exist, so it has their memory.
        return rows * per_row + slack + max(0, group_bytes(footprint.layout) - self.activation_bytes)

    @property
    def scored_rows(self) -> int:
        """The most prompt rows whose logits a forward pass may keep. The expert cache's size plays no part."""
        room = self.budget_bytes - sum(replace(self, slots=self.footprint.min_slots, run=None)._lasting_lines.values())
        return min(self.block_rows, max(1 + MAX_DRAFT_TOKENS, room // 2 // self._logit_bytes))

    @property
    def _logit_bytes(self) -> int:
        """The memory of one row's logits, with one copy."""
        return 2 * FLOAT32_BYTES * self.footprint.vocab_size

    def slots_during(self, rows: int, scored_rows: int = 0) -> int:
        """Returns the expert cache's slots during a forward pass of this many rows, some of which keep their logits.

        Those logits and a sweep first take any of the budget that nothing else claims, and borrow the rest.
        """
        needed = self.sweep_bytes(rows) + scored_rows * self._logit_bytes
        if not needed:
            return self.slots
        unclaimed = max(0, self.budget_bytes - sum(replace(self, run=None)._lasting_lines.values()))
        slots = self.footprint.slots_in(max(0, self.expert_cache_bytes + unclaimed - needed))
        return min(self.slots, max(self.footprint.min_slots, slots))

    def idle_bytes(self, held: int) -> int:
        """Returns the memory that is free between two forward passes, in a process that holds `held` bytes then.

        That is at least the activations', and often also what the context and the prefix cache do not use yet.
        """
        unclaimed = max(0, self.budget_bytes - sum(replace(self, run=None)._lasting_lines.values()))
        unused = self.budget_bytes - held - self.request_bytes - _LATER_GROWTH_BYTES
        return max(self.activation_bytes + unclaimed, unused)

    @property
    def vision_bytes(self) -> int:
        """The memory of the vision tower's weights, and of the image embeddings that one block needs."""
        if not self.image_tokens:
            return 0
        tower = self.footprint.tower
        # An image is embedded whole, and the first and last images of a block can each reach beyond it.
        rows = min(self._sequence_tokens, min(self.pass_rows, self.block_rows) + 2 * self.image_tokens)
        return sum(weight.nbytes(self.trunk_bits) for weight in tower.weights) + rows * tower.row

    def kv_bytes(self, tokens: int) -> int:
        """Returns the size of the KV cache for this many tokens, with the keys of any sparse-attention indexer."""
        return round_up(tokens, CACHE_STEP) * (self.footprint.costs.per_token + self.footprint.costs.index_per_token)

    def sequence_bytes(self, tokens: int) -> int:
        """Returns the memory of one sequence of this many tokens: its recurrent state, logits and KV cache."""
        return self.footprint.prefix_entry_bytes + self.kv_bytes(tokens)

    @property
    def batch_bytes(self) -> int:
        """The memory for the sequences of a batch, other than the first."""
        full = (self.batch - 1) * self.sequence_bytes(self.context)
        return full if self.batch_limit is None else min(full, self.batch_limit)

    def prefix_cache_room(self, *tokens: int) -> int:
        """Returns the bytes that are left for the prefix cache while sequences of these lengths are running.

        The prefix cache and the running sequences share their memory, so either can use what the other does not need
        yet. But the batch's memory is only for further sequences and an entry of each, so that they find it free. The
        result is negative if the sequences alone need more than there is.
        """
        entry_bytes = self.footprint.prefix_entry_bytes
        sequences = sorted(map(self.sequence_bytes, tokens))
        for_batch = min(self.batch_bytes, sum(size + entry_bytes for size in sequences[:-1]))
        return self.prefix_entries * entry_bytes + self.sequence_bytes(self.context) + for_batch - sum(sequences)

    @property
    def draft_bytes(self) -> int:
        """The memory of speculative decoding, or 0 if it is off.

        That is a copy of the state from before the draft, each draft token's logits and what rolling it back takes,
        and the draft model if there is one.
        """
        if not self.options.drafts:
            return 0
        costs = self.footprint.costs
        per_token = costs.per_draft_row + self._logit_bytes
        return costs.state + (1 + MAX_DRAFT_TOKENS) * per_token + self.options.draft_model_bytes

    @property
    def buffer_cache_bytes(self) -> int:
        """The bytes of freed buffers that MLX may keep for reuse. A GPU gets more: it has a whole layer's in flight."""
        if self.machine.backend != "metal":
            return 16 * MiB
        return min(max(16 * MiB, self.trunk_bytes // 100), 256 * MiB)

    @property
    def lines(self) -> dict[str, int]:
        """The bytes of memory that each part takes. The parts add up to `peak_bytes`.

        "KDA state" is the recurrent state, "latent cache" is the KV cache, and "snapshots" is the prefix cache.
        "long prompts" is what the longest sweep needs beyond the memory that it borrows from the expert cache.
        """
        lines = self._lasting_lines
        kept_bytes = self.footprint.cache_bytes(min(self.slots_in_use, self.slots_during(self._longest_pass)))
        not_borrowed = self.sweep_bytes(self._longest_pass) - (lines["expert cache"] - kept_bytes)
        return lines | {"long prompts": not_borrowed} if not_borrowed > 0 else lines

    @property
    def _lasting_lines(self) -> dict[str, int]:
        """All of `lines` but what a sweep takes while it runs."""
        footprint = self.footprint
        cached_tokens = round_up(self._sequence_tokens, CACHE_STEP)
        prefix_cache_room = self.prefix_cache_room(self._sequence_tokens)
        is_short = self.run and self.run[0] < MIN_DOCUMENT_TOKENS
        max_entries = MAX_PREFIX_ENTRIES if is_short else MAX_KEPT_ENTRIES
        optional = {
            "index keys": cached_tokens * footprint.costs.index_per_token,
            "batch": self.batch_bytes,
            "grammars": _GRAMMAR_BYTES_PER_TOKEN * footprint.vocab_size if self.has_grammars else 0,
            "requests": self.request_bytes,
            "drafts": self.draft_bytes,
            "mirrors": self.options.mirrors * THREADS * footprint.slot_bytes,
        }
        return {
            "trunk": self.trunk_bytes,
            "KDA state": footprint.costs.state,
            "latent cache": cached_tokens * footprint.costs.per_token,
            **{name: size for name, size in optional.items() if size},
            "snapshots": min(max_entries * footprint.prefix_entry_bytes, prefix_cache_room),
            "activations": self.activation_bytes,
            "vision": self.vision_bytes,
            "expert cache": footprint.cache_bytes(self.slots_in_use),
            "runtime": self.machine.held + _LATER_GROWTH_BYTES + self.buffer_cache_bytes,
        }

    @property
    def peak_bytes(self) -> int:
        """The most memory that the whole process will use."""
        return sum(self.lines.values())

    @property
    def floor_bytes(self) -> int:
        """The smallest budget that can run the model with this `trunk_bits` and this context."""
        rows = min(MIN_ROWS, self.context)
        smallest = replace(
            self, pass_rows=rows, block_rows=rows, slots=self.footprint.min_slots, prefix_entries=0, run=None
        )
        smallest = replace(smallest, request_bytes=min(self.request_bytes, MIN_REQUEST_BYTES))
        return (replace(smallest, batch=1) if self.options.batch == "auto" else smallest).peak_bytes

    @property
    def fits(self) -> bool:
        """Whether the peak memory is within the budget."""
        return self.peak_bytes <= self.budget_bytes

    @property
    def disk_bytes(self) -> int:
        """The disk space that one machine needs. It leaves out the experts that other machines hold."""
        footprint = self.footprint
        return footprint.disk_bytes - (footprint.all_experts - footprint.max_slots) * footprint.expert_bytes

    @property
    def trunk_precision(self) -> str:
        """Words that tell a user whether loading quantizes the trunk, and to how many bits."""
        return f"quantized to {self.trunk_bits} bits" if self.trunk_bits else "as stored"

    @property
    def routing(self) -> Routing:
        return self.options.resolved(self.footprint.top_k)

    def summary(self) -> str:
        """Returns one line that tells a user how the budget is divided."""
        return (
            f"Budget {format_size(self.budget_bytes)} of memory: {format_size(self.trunk_bytes)} for the weights that "
            f"stay loaded ({self.trunk_precision}), and {format_size(self.expert_cache_bytes)} to cache "
            f"{self.slots:,} of the {self.footprint.max_slots:,} experts. The context is {self.context:,} tokens."
        )
