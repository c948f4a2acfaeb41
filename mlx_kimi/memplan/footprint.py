"""A model's footprint: the memory, disk and arithmetic that it needs, in terms that suit every architecture.

The "trunk" is all the weights but the routed experts, and stays in memory. The routed experts stay on disk, and a cache
holds some of them, one in each "slot". A "row" is one token of a forward pass. A long pass is a "sweep": it takes all
its rows through one layer before the next, a "block" of rows at a time.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_kimi.errors import InputError
from mlx_kimi.kernels import mla
from mlx_kimi.memplan.options import TRUNK_BITS
from mlx_kimi.quants import Affine, Encoding, ExpertLayout, Ggml
from mlx_kimi.utils.options import number
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.units import ceil_div

FLOAT32_BYTES = 4


class TrunkWeight(NamedTuple):
    """The shape and encoding of one trunk tensor, seen as a matrix."""

    rows: int
    cols: int
    encoding: Encoding  # the encoding that holds the stored values without loss
    # The fewest bits that the tensor may be quantized to, such as 8 for routers and the output head.
    # None means that it is never quantized.
    min_bits: int | None
    bits_in_4_bit_trunk: int | None = None  # in place of `min_bits`, for a tensor that is unusually sensitive or not

    def encoding_at(self, bits: int | None) -> Encoding:
        """Returns this tensor's encoding when the trunk is quantized to `bits` bits, or kept as stored for None.

        A tensor is never made larger, and never quantized again to the number of bits that it has already.
        """
        if not bits or not self.min_bits:
            return self.encoding
        min_bits = (bits == 4 and self.bits_in_4_bit_trunk) or self.min_bits
        quantized = Affine.with_largest_group(max(bits, min_bits), self.cols)
        if not quantized or (isinstance(self.encoding, Affine | Ggml) and self.encoding.bits <= quantized.bits):
            return self.encoding
        return min(self.encoding, quantized, key=lambda encoding: encoding.nbytes(self.rows, self.cols))

    def bits_in_container(self, bits: int) -> int:
        """Returns its bits in a container whose trunk has `bits`. WASTE has nothing between 4 and 8."""
        return 8 if bits == 4 and self.bits_in_4_bit_trunk else max(bits, self.min_bits or 8)

    def nbytes(self, bits: int | None = None) -> int:
        return self.encoding_at(bits).nbytes(self.rows, self.cols)


class ActivationCosts(NamedTuple):
    """The memory that running a model takes beside its weights: caches and temporaries. Sizes are in bytes."""

    state: int  # one sequence's recurrent state, whose size does not depend on the context
    per_token: int  # the KV cache, for each token of context
    per_token_at_8_bits: int  # `per_token` with kv_bits=8. The two are equal if the cache cannot be quantized.
    per_row: int  # temporaries, for each row of a block
    per_score: int  # attention scores and masks, for each pair of a row of a block and a token of the context
    per_block_row: int  # MLA's temporaries, for each of the `mla.QUERY_BLOCK` tokens that attend at a time
    workspace: int  # the temporaries of a forward pass that do not depend on its length
    attention_flops: int  # floating-point operations, for each pair of a token and a token before it
    index_per_token: int = 0  # a sparse-attention indexer's keys and scores, for each token of context
    per_draft_row: int = 0  # what is kept for each draft token, so that it can be rolled back if it is rejected
    mla_shape: mla.Shape | None = None  # MLA's sizes, if a GPU expands the latents to keys and values in a long pass
    per_sweep_row: int = 0  # what a sweep keeps for every row. With 0 the network cannot sweep, so a pass is one block.
    # Sparse attention takes `chosen_flops` more for each position that a token attends to, up to `max_chosen`.
    chosen_flops: int = 0
    max_chosen: int = 0

    def attention_flops_up_to(self, tokens: float) -> float:
        """Returns attention's floating-point operations for the first `tokens` tokens of a sequence, in all."""
        chosen = min(tokens, self.max_chosen)
        return self.attention_flops * tokens**2 / 2 + self.chosen_flops * chosen * (tokens - chosen / 2)


class VisionFootprint(NamedTuple):
    """The memory and arithmetic that the vision tower and its projector need. Sizes are in bytes."""

    weights: tuple[TrunkWeight, ...] = ()  # empty if the model takes no images
    per_token: int = 0  # temporaries while the tower runs, for each token of the image
    row: int = 0  # one image token's embedding, which is kept until the language model has read it
    workspace: int = 0  # the temporaries that do not depend on the image's size
    pair_flops: int = 0  # attention's floating-point operations, for each pair of tokens of one image


@dataclass(frozen=True)
class ModelFootprint:
    """Everything that the planner knows about a model. It is made from the config and the tensors' shapes alone."""

    weights: tuple[TrunkWeight, ...]  # the tensors that stay in memory. The last stands for the experts' codebooks.
    costs: ActivationCosts
    vocab_size: int
    longest_context: int  # the longest context that the config declares, or 0
    layers: int  # the number of layers that have routed experts
    experts: int  # the number of routed experts in each of those layers
    top_k: int  # the number of experts that a token uses in each of those layers
    layout: ExpertLayout  # the shape and encodings of the largest expert
    expert_bytes: int  # the bytes that are read from disk for one expert, averaged over the layers
    slot_bytes: int  # the size of a cache slot that can hold the largest expert
    disk_bytes: int  # the whole model's size on disk
    smaller_slots: tuple[int, ...] = ()  # the slot size of each layer that needs less than `slot_bytes`, largest first
    convertible: bool = False  # whether this is a model that the WASTE container format was made for
    table_weights: int = 0  # the number of weights in the embedding table, which stays on disk
    tower: VisionFootprint = field(default_factory=VisionFootprint)
    source_bytes: int = 0  # if the model has yet to be converted, the size on disk of the model to convert
    expert_files: dict[Path, int] = field(default_factory=dict)  # their sizes, by path. Empty if not on this machine.
    machines: int = 1  # the number of machines that share the experts

    @cached_property
    def distinct_weights(self) -> Mapping[TrunkWeight, int]:
        """Each different shape and encoding in the trunk, with the number of tensors that have it."""
        return Counter(self.weights)

    @property
    def vision_weights(self) -> int:
        """The number of weights in the vision tower and its projector."""
        return sum(weight.rows * weight.cols for weight in self.tower.weights)

    def require_vision(self) -> None:
        """Raises if the model cannot take images."""
        if not self.tower.weights:
            raise InputError("This model has no vision tower, so it takes no images.")

    def require_routing(self, routing: Routing) -> None:
        """Raises if the model cannot be run with this routing."""
        if routing.resolved(self.top_k).prefer_cached and self.machines > 1:
            raise InputError("prefer_cached needs one Mac, since none knows what the others have cached.")

    @property
    def prefix_entry_bytes(self) -> int:
        """The size of one prefix cache entry: a copy of the recurrent state, and the next token's logits."""
        return self.costs.state + FLOAT32_BYTES * self.vocab_size

    def trunk_bytes(self, bits: int | None) -> int:
        """Returns the trunk's size in memory when it is quantized to `bits` bits, or kept as stored for None."""
        return self._trunk_sizes[bits]

    @cached_property
    def _trunk_sizes(self) -> dict[int | None, int]:
        counted = self.distinct_weights.items()
        return {bits: sum(count * weight.nbytes(bits) for weight, count in counted) for bits in (None, *TRUNK_BITS)}

    def main_matrix(self, bits: int | None) -> tuple[Encoding, int, int]:
        """Returns the encoding, rows and columns of the kind of matrix that takes up the most bytes of the trunk."""
        matrices = (weight for weight in self.distinct_weights if weight.min_bits)
        weight = max(matrices, key=lambda weight: self.distinct_weights[weight] * weight.nbytes(bits))
        return weight.encoding_at(bits), weight.rows, weight.cols

    @cached_property
    def trunk_weights(self) -> int:
        """The number of weights in the trunk's matrices. It leaves out what is never quantized, such as norms."""
        counted = self.distinct_weights.items()
        return sum(count * weight.rows * weight.cols for weight, count in counted if weight.min_bits)

    @property
    def token_experts(self) -> int:
        """The number of routed experts that one token uses, over all layers."""
        return self.layers * self.top_k

    @property
    def token_expert_bytes(self) -> int:
        """The total size of the routed experts that one token uses."""
        return self.token_experts * self.expert_bytes

    @property
    def expert_flops(self) -> int:
        """One token's floating-point operations in the routed experts: two for each weight of three matrices."""
        return 6 * self.token_experts * self.layout.width * self.layout.inner

    @property
    def trunk_flops(self) -> int:
        """One prompt token's floating-point operations in the trunk. A prompt token does not need the output head."""
        head_sizes = (weight.rows * weight.cols for weight in self.distinct_weights if weight.rows == self.vocab_size)
        return 2 * (self.trunk_weights - max(head_sizes, default=0))

    @property
    def all_experts(self) -> int:
        """The number of routed experts in the whole model."""
        return self.layers * self.experts

    @property
    def min_slots(self) -> int:
        """The fewest slots that the expert cache can work with: enough for one token's experts in one layer."""
        return min(self.top_k, self.max_slots)

    @property
    def max_slots(self) -> int:
        """The most slots that one machine's expert cache can use: enough for its whole share of the experts."""
        return self.layers * ceil_div(self.experts, self.machines)

    def among(self, machines: int) -> "ModelFootprint":
        """Returns the footprint when the experts are shared among this many machines.

        Each token then takes more memory, since its experts' outputs pass through several buffers between machines.
        """
        machines = number(1, self.experts, whole=True)(machines, "machines")
        costs = self.costs
        if machines > 1:
            for_outputs = FLOAT32_BYTES * self.layout.width * (4 * self.top_k + 3 + machines)
            for_sums = FLOAT32_BYTES * self.layout.width * (5 + 2 * machines)
            costs = costs._replace(per_row=costs.per_row + for_outputs)
            if costs.per_sweep_row:
                costs = costs._replace(per_sweep_row=costs.per_sweep_row + for_sums)
        return replace(self, machines=machines, costs=costs)

    def for_helper(self) -> "ModelFootprint":
        """Returns the footprint on a machine other than the first. It runs only experts, with no trunk or KV cache."""
        costs = ActivationCosts(
            state=0,
            per_token=0,
            per_token_at_8_bits=0,
            per_row=FLOAT32_BYTES * ((self.top_k + 2) * self.layout.width + 3 * self.layout.inner),
            per_score=0,
            per_block_row=0,
            workspace=0,
            attention_flops=0,
            per_sweep_row=2 * FLOAT32_BYTES * self.layout.width if self.costs.per_sweep_row else 0,  # inputs and sums
        )
        codebooks = self.weights[-1:]
        return replace(self, weights=codebooks, costs=costs).among(self.machines)

    @cached_property
    def slot_sizes(self) -> np.ndarray:
        """The size of each slot in the largest possible expert cache. A cache of n slots has the first n of these.

        Layers can have experts of different sizes. The list has `top_k` slots for each layer in turn, largest first,
        and then repeats. So even the smallest cache can hold any expert, and a larger one has a fair mix of sizes.
        """
        largest = [self.slot_bytes] * (self.layers - len(self.smaller_slots))
        return np.resize(np.repeat([*largest, *self.smaller_slots], self.top_k), self.max_slots)

    @cached_property
    def _slot_ends(self) -> np.ndarray:
        return np.append(0, self.slot_sizes.cumsum())

    def cache_bytes(self, slots: int) -> int:
        """Returns the size of an expert cache with this many slots."""
        return int(self._slot_ends[slots])

    def slots_in(self, size: int) -> int:
        """Returns the number of slots that fit in an expert cache of `size` bytes, up to `max_slots`."""
        return int(np.searchsorted(self._slot_ends, min(size, self._slot_ends[-1].item()), "right")) - 1
