"""What a model asks of memory, in terms that are the same for every architecture."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mlx_kimi.quants import Affine, Encoding


class Weight(NamedTuple):
    """A trunk matrix that stays in memory."""

    rows: int
    cols: int
    encoding: Encoding  # without loss
    least_bits: int | None  # routers and the output head are not narrowed below 8; None for what never is

    def narrowed(self, bits: int | None) -> Encoding:
        """Its encoding in a trunk of `bits`. Nothing is ever widened."""
        if bits is None or self.least_bits is None:
            return self.encoding
        narrow = Affine.widest(max(bits, self.least_bits), self.cols)
        smaller = narrow and narrow.nbytes(self.rows, self.cols) < self.encoding.nbytes(self.rows, self.cols)
        same_width = isinstance(self.encoding, Affine) and narrow and self.encoding.bits <= narrow.bits
        return narrow if narrow and smaller and not same_width else self.encoding


@dataclass(frozen=True)
class Demands:
    """Sizes are bytes."""

    weights: tuple[Weight, ...]
    state: int  # recurrent state, of any context
    per_token: int  # of context
    per_row: int  # of a pass
    per_score: int  # for each row of a pass times each token of context
    workspace: int  # of a pass, however many rows it has
    longest_context: int
    layers: int  # with routed experts
    experts: int  # in each of them
    top_k: int
    expert_bytes: int
    slot_bytes: int
    expert_matrix: int  # weights in one of an expert's matrices
    head_weights: int  # which a prompt needs for its last token only
    disk_bytes: int
    expert_files: dict[Path, int] = field(default_factory=dict)  # and their sizes; none if they are not here

    @property
    def token_expert_bytes(self) -> int:
        return self.layers * self.top_k * self.expert_bytes

    @cached_property
    def prompt_flops(self) -> int:
        """Of one token's matrix products."""
        trunk = sum(count * w.rows * w.cols for w, count in self._distinct.items() if w.least_bits)
        return 2 * (trunk - self.head_weights + 3 * self.layers * self.top_k * self.expert_matrix)

    @cached_property
    def _distinct(self) -> Mapping[Weight, int]:
        return Counter(self.weights)

    def trunk_bytes(self, bits: int | None) -> int:
        return sum(count * w.narrowed(bits).nbytes(w.rows, w.cols) for w, count in self._distinct.items())

    @property
    def most_slots(self) -> int:
        return self.layers * self.experts

    @property
    def least_slots(self) -> int:
        """The experts of one token in one layer."""
        return min(self.top_k, self.most_slots)
