"""GLM-5.2's layers that have no indexer, and attend where the last layer with one did. mlx-lm's class lacks them."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn


class Reusing(nn.Module):
    def __init__(self, last: SimpleNamespace) -> None:
        super().__init__()
        self.last = last

    def __call__(self, x: mx.array, qr: mx.array, mask: Any, cache: Any) -> mx.array | None:
        cache.update_and_fetch(*[mx.zeros((1, 1, x.shape[1], 1), x.dtype)] * 2)  # mlx-lm expects keys there
        return self.last.chosen


def share(layers: Sequence[nn.Module], kinds: Sequence[str]) -> None:
    last = SimpleNamespace()

    class Remembering(type(layers[0].self_attn.indexer)):  # type: ignore[misc]
        def __call__(self, *arguments: Any, **options: Any) -> mx.array | None:
            last.chosen = super().__call__(*arguments, **options)
            return last.chosen

    for layer, kind in zip(layers, kinds, strict=True):
        if kind == "shared":
            layer.self_attn.indexer = Reusing(last)
        else:
            object.__setattr__(layer.self_attn.indexer, "__class__", Remembering)
