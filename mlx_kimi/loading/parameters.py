"""A network's parameters, by their names in a checkpoint."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.model.layers import PART_NAMES, Embedding, Linear


class Parameter(NamedTuple):
    name: str
    module: nn.Module
    attribute: str | None  # None for the matrix of a Linear or an Embedding
    shape: tuple[int, ...]


def parameters(root: nn.Module) -> Iterator[Parameter]:
    for path, module in root.named_modules():
        prefix, is_matrix = f"{path}." if path else "", isinstance(module, Linear | Embedding)
        if is_matrix:
            yield Parameter(f"{prefix}weight", module, None, (module.rows, module.cols))
        for key, value in module.items():
            if isinstance(value, mx.array) and not key.startswith("_") and not (is_matrix and key in PART_NAMES):
                yield Parameter(prefix + key, module, key, value.shape)
