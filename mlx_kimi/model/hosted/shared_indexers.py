"""GLM-5.2's layers that have no indexer, and attend where the last layer with one did. mlx-lm's class lacks them."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn


class Reusing(nn.Module):
    def __init__(self, last: Callable[[], mx.array | None]) -> None:
        super().__init__()
        self.last = last

    def __call__(self, x: mx.array, qr: mx.array, mask: Any, cache: Any) -> mx.array | None:
        cache.update_and_fetch(*[mx.zeros((1, 1, x.shape[1], 1), x.dtype)] * 2)  # mlx-lm expects keys there
        return self.last()


def share(layers: Sequence[nn.Module], kinds: Sequence[str], turn: SimpleNamespace) -> None:
    """`turn.sequence` says which of a pass's sequences is attending."""
    chosen: dict[int, mx.array | None] = {}

    class Remembering(type(layers[0].self_attn.indexer)):  # type: ignore[misc]
        def __call__(self, *arguments: Any, **options: Any) -> mx.array | None:
            chosen[turn.sequence] = super().__call__(*arguments, **options)
            return chosen[turn.sequence]

    for layer, kind in zip(layers, kinds, strict=True):
        if kind == "shared":
            layer.self_attn.indexer = Reusing(lambda: chosen[turn.sequence])
        else:
            object.__setattr__(layer.self_attn.indexer, "__class__", Remembering)
