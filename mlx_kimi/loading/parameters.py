"""Lists the parameters that a network needs, under the names that they have in a checkpoint."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.model.layers import PART_NAMES, Embedding, Linear


class Parameter(NamedTuple):
    """One tensor that a network needs, and the place in the network where it goes."""

    name: str  # its full dotted name, such as "model.norm.weight"
    module: nn.Module
    # The attribute of `module` that holds it. This is None for the matrix of a Linear or an Embedding, which can be
    # quantized and so is not a single array.
    attribute: str | None
    shape: tuple[int, ...]

    @property
    def is_matrix(self) -> bool:
        """Whether this is the matrix of a Linear or an Embedding, and not a plain array such as a norm's weight."""
        return self.attribute is None


def parameters(root: nn.Module) -> Iterator[Parameter]:
    """Yields every parameter of `root` and its submodules. A quantized matrix, with its scales, counts as one."""
    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        has_matrix = isinstance(module, Linear | Embedding)
        if has_matrix:
            yield Parameter(f"{prefix}weight", module, None, (module.rows, module.cols))
        for key, value in module.items():
            is_part_of_matrix = has_matrix and key in PART_NAMES
            if isinstance(value, mx.array) and not key.startswith("_") and not is_part_of_matrix:
                yield Parameter(prefix + key, module, key, value.shape)
