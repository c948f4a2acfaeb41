"""GLM-5.2's shared indexers, which mlx-lm's model class lacks.

In sparse attention an indexer chooses the positions to attend to. Some of GLM-5.2's layers have none, and reuse the
choice of the nearest earlier layer that has one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn


@dataclass
class CurrentSequence:
    """Which of a forward pass's sequences is attending. mlx-lm's calls have no argument that could carry this."""

    index: int = 0


class ReusingIndexer(nn.Module):
    """A stand-in for a layer's indexer that returns the positions that an earlier layer chose."""

    def __init__(self, last_choice: Callable[[], mx.array | None]) -> None:
        super().__init__()
        self.last_choice = last_choice

    def __call__(self, x: mx.array, qr: mx.array, mask: Any, cache: Any) -> mx.array | None:
        placeholder = mx.zeros((1, 1, x.shape[1], 1), x.dtype)
        cache.update_and_fetch(placeholder, placeholder)  # mlx-lm expects every indexer's cache to hold keys.
        return self.last_choice()


def share_indexers(layers: Sequence[nn.Module], indexer_types: Sequence[str], current: CurrentSequence) -> None:
    """Makes each layer whose indexer type is "shared" reuse the latest choice of the other layers' indexers."""
    chosen: dict[int, mx.array | None] = {}  # the latest choice of positions, by sequence

    class RecordingIndexer(type(layers[0].self_attn.indexer)):  # type: ignore[misc]
        def __call__(self, *arguments: Any, **options: Any) -> mx.array | None:
            chosen[current.index] = super().__call__(*arguments, **options)
            return chosen[current.index]

    for layer, indexer_type in zip(layers, indexer_types, strict=True):
        if indexer_type == "shared":
            layer.self_attn.indexer = ReusingIndexer(lambda: chosen[current.index])
        else:
            object.__setattr__(layer.self_attn.indexer, "__class__", RecordingIndexer)
