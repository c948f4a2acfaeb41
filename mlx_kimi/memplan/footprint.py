"""What a model asks of a machine, in terms that are the same for every architecture."""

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


class TrunkWeight(NamedTuple):
    """A trunk tensor, as a matrix."""

    rows: int
    cols: int
    encoding: Encoding  # without loss
    min_bits: int | None  # routers and the output head are not narrowed below 8; None for what never is

    def encoding_at(self, bits: int | None) -> Encoding:
        """Its encoding in a trunk of `bits`. Nothing is ever widened, or quantized again at the same width."""
        narrow = bits and self.min_bits and Affine.with_largest_group(max(bits, self.min_bits), self.cols)
        if not narrow or (isinstance(self.encoding, Affine | Ggml) and self.encoding.bits <= narrow.bits):
            return self.encoding
        return min(self.encoding, narrow, key=lambda encoding: encoding.nbytes(self.rows, self.cols))

    def nbytes(self, bits: int | None = None) -> int:
        return self.encoding_at(bits).nbytes(self.rows, self.cols)


class ActivationCosts(NamedTuple):
    """What running takes beside the weights. Sizes are bytes."""

    state: int  # recurrent state, of any context
    per_token: int  # of context
    per_token_at_8_bits: int  # the same, if kv_bits cannot narrow it
    per_row: int  # of a pass
    per_score: int  # for each row of a pass times each token of context
    per_block_row: int  # for each of the rows that attend at a time
    workspace: int  # of a pass, however many rows it has
    attention_flops: int  # for each token and each token before it
    index_per_token: int = 0  # of a sparse-attention indexer's keys, and of its scores
    per_draft_row: int = 0  # kept until it is known whether the row stands
    mla_shape: mla.Shape | None = None  # if a GPU expands its latents for a long pass


class VisionFootprint(NamedTuple):
    """The vision tower and its projector. Sizes are bytes."""

    weights: tuple[TrunkWeight, ...] = ()
    per_token: int = 0  # of an image, while the tower runs
    row: int = 0  # for each of its tokens, from then until they are read
    workspace: int = 0
    pair_flops: int = 0  # for each token of an image and each other one


@dataclass(frozen=True)
class ModelFootprint:
    weights: tuple[TrunkWeight, ...]  # that stay in memory; the last is the codebooks
    costs: ActivationCosts
    vocab_size: int
    longest_context: int
    layers: int  # with routed experts
    experts: int  # in each of them
    top_k: int
    layout: ExpertLayout
    expert_bytes: int  # read for one, on average
    slot_bytes: int  # for the largest
    disk_bytes: int
    smaller_slots: tuple[int, ...] = ()  # for each layer whose experts need less, the largest first
    convertible: bool = False  # to a container that WASTE's format was made for
    table_weights: int = 0  # of the embedding table, which stays on disk
    tower: VisionFootprint = field(default_factory=VisionFootprint)
    source_bytes: int = 0  # of the model that this one would have to be converted from
    expert_files: dict[Path, int] = field(default_factory=dict)  # and their sizes; none if they are not here
    machines: int = 1  # that divide the experts among them

    @cached_property
    def distinct_weights(self) -> Mapping[TrunkWeight, int]:
        return Counter(self.weights)

    @property
    def vision_weights(self) -> int:
        return sum(weight.rows * weight.cols for weight in self.tower.weights)

    def require_vision(self) -> None:
        if not self.tower.weights:
            raise InputError("This model has no vision tower, so it takes no images.")

    @property
    def prefix_entry_bytes(self) -> int:
        return self.costs.state + 4 * self.vocab_size

    def trunk_bytes(self, bits: int | None) -> int:
        return self._trunk_sizes[bits]

    @cached_property
    def _trunk_sizes(self) -> dict[int | None, int]:
        counted = self.distinct_weights.items()
        return {bits: sum(count * weight.nbytes(bits) for weight, count in counted) for bits in (None, *TRUNK_BITS)}

    def main_matrix(self, bits: int | None) -> tuple[Encoding, int, int]:
        """The encoding and shape that most of the trunk's bytes have."""
        matrices = (weight for weight in self.distinct_weights if weight.min_bits)
        weight = max(matrices, key=lambda weight: self.distinct_weights[weight] * weight.nbytes(bits))
        return weight.encoding_at(bits), weight.rows, weight.cols

    @cached_property
    def trunk_weights(self) -> int:
        return sum(count * w.rows * w.cols for w, count in self.distinct_weights.items() if w.min_bits)

    @property
    def token_experts(self) -> int:
        return self.layers * self.top_k

    @property
    def token_expert_bytes(self) -> int:
        return self.token_experts * self.expert_bytes

    @property
    def expert_flops(self) -> int:
        """Of one token."""
        return 6 * self.token_experts * self.layout.width * self.layout.inner

    @property
    def trunk_flops(self) -> int:
        """Of one token of a prompt, which does not need the output head."""
        head = max((w.rows * w.cols for w in self.distinct_weights if w.rows == self.vocab_size), default=0)
        return 2 * (self.trunk_weights - head)

    @property
    def all_experts(self) -> int:
        return self.layers * self.experts

    @property
    def max_slots(self) -> int:
        """Of one machine."""
        return self.layers * -(-self.experts // self.machines)

    def among(self, machines: int) -> "ModelFootprint":
        """Each row's outputs then pass through several buffers, on their way from one machine to another."""
        machines = number(1, self.experts, whole=True)(machines, "machines")
        in_transit = 4 * self.layout.width * (4 * self.top_k + 3 + machines) * (machines > 1)
        return replace(self, machines=machines, costs=self.costs._replace(per_row=self.costs.per_row + in_transit))

    def of_helper(self) -> "ModelFootprint":
        """What a rank other than the first asks: it has no trunk and no context."""
        per_row = 4 * ((self.top_k + 2) * self.layout.width + 3 * self.layout.inner)
        alone = replace(self, weights=self.weights[-1:], costs=ActivationCosts(0, 0, 0, per_row, 0, 0, 0, 0))
        return alone.among(self.machines)

    @property
    def min_slots(self) -> int:
        """The experts of one token in one layer."""
        return min(self.top_k, self.max_slots)

    @cached_property
    def slot_sizes(self) -> np.ndarray:
        """A token's worth for each layer in turn, so that any cache has some of the largest, and a fair mix."""
        by_layer = [*[self.slot_bytes] * (self.layers - len(self.smaller_slots)), *self.smaller_slots]
        return np.resize(np.repeat(by_layer, self.top_k), self.max_slots)

    @cached_property
    def _slot_ends(self) -> np.ndarray:
        return np.append(0, self.slot_sizes.cumsum())

    def cache_bytes(self, slots: int) -> int:
        return int(self._slot_ends[slots])

    def slots_in(self, size: int) -> int:
        return int(np.searchsorted(self._slot_ends, min(size, self._slot_ends[-1].item()), "right")) - 1
