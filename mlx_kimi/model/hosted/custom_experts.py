"""mlx-lm's routed experts that are more than three matrices around SwiGLU, such as gpt-oss's and Gemma's.

The kernels still multiply the packed matrices. What is small stays in the trunk, and MLX applies it between the
products: biases, NVFP4's scale for a whole matrix, and mlx-lm's own activation.
"""

from collections.abc import Iterable, Set

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import SwitchGLU

from mlx_kimi.configs.common import Activation
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.experts.cache import CachedExpert
from mlx_kimi.kernels import Kernels
from mlx_kimi.utils.memory import from_numpy

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_NVFP4_RANGE = 448 * 6  # the largest scale times the largest code, which a `global_scale` stands for


class CustomExperts(StreamedExperts):
    """Replaces `original`. `scaled` names the projections that have a `global_scale`."""

    is_interleaved = False  # whether the stored gate, followed by the stored up, has their rows in alternation

    def __init__(self, layer: int, original: SwitchGLU, scaled: Set[str], kernels: Kernels) -> None:
        count, inner, width = original.gate_proj.weight.shape
        super().__init__(layer, count, width, inner, Activation(), kernels)
        self.original_activation = original.activation
        for name in PROJECTIONS:
            self[name] = nn.Module()
            if "bias" in original[name]:
                self[name].bias = original[name].bias
            if name in scaled:
                self[name].global_scale = mx.zeros(count)

    def custom_hidden(self, gate: mx.array, up: mx.array, experts: np.ndarray) -> mx.array:
        if self.is_interleaved:
            both = mx.concatenate([gate, up], axis=1)
            gate, up = both[:, 0::2], both[:, 1::2]
        rows = from_numpy(experts)
        return self.original_activation(_finish(self.up_proj, up, rows), _finish(self.gate_proj, gate, rows))

    def _multiply(self, x: mx.array, routes: np.ndarray, batches: Iterable[list[CachedExpert]]) -> mx.array:
        return _finish(self.down_proj, super()._multiply(x, routes, batches), from_numpy(routes))


def _finish(projection: nn.Module, products: mx.array, experts: mx.array) -> mx.array:
    """Applies the scale and the bias of each row's expert to a projection's products."""
    if "global_scale" in projection:
        products = products * (projection.global_scale[experts, None].astype(mx.float32) / _NVFP4_RANGE)
    return products + projection.bias[experts] if "bias" in projection else products
