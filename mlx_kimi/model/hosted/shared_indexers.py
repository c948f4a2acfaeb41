"""GLM-5.2's shared indexers, which mlx-lm's model class lacks.

In sparse attention an indexer chooses the positions to attend to. Some of GLM-5.2's layers have none, and reuse the
choice of the nearest earlier layer that has one.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.model.hosted.mixers import CurrentPass


class ReusingIndexer(nn.Module):
    """A stand-in for a layer's indexer that returns the positions that an earlier layer chose."""

    def __init__(self, current: CurrentPass) -> None:
        super().__init__()
        self.current = current

    def __call__(self, x: mx.array, qr: mx.array, mask: Any, cache: Any) -> mx.array | None:
        placeholder = mx.zeros((1, 1, x.shape[1], 1), x.dtype)
        cache.update_and_fetch(placeholder, placeholder)  # mlx-lm expects every indexer's cache to hold keys.
        return self.current.chosen.get(self.current.part)


def record_choices(indexer: nn.Module, current: CurrentPass) -> None:
    """Makes one of mlx-lm's indexers leave its choice of positions where a `ReusingIndexer` finds it."""

    class RecordingIndexer(type(indexer)):  # type: ignore[misc]
        def __call__(self, *arguments: Any, **options: Any) -> mx.array | None:
            current.chosen[current.part] = super().__call__(*arguments, **options)
            return current.chosen[current.part]

    object.__setattr__(indexer, "__class__", RecordingIndexer)
