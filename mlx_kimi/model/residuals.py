"""The residual stream of one pass.

In Kimi-Linear it is a running sum p. K3 has attention residuals: at the start of each block of layers p
is saved and begins again from zero, and a sublayer reads a softmax-weighted average of the saved sums and p:

    Mix = Σ softmax(proj · RMS(u; norm)) u        over those candidates u
"""

import mlx.core as mx

from mlx_kimi.kernels import Kernels
from mlx_kimi.model.layers import Weight


class Residuals:
    def __init__(self, embeddings: mx.array, eps: float, kernels: Kernels) -> None:
        self._sum = embeddings
        self._saved: mx.array | None = None  # [blocks, tokens, width]
        self._eps, self._kernels = eps, kernels

    def add(self, update: mx.array) -> None:
        self._sum = self._kernels.add(self._sum, update)

    def start_block(self) -> None:
        self._saved = self._sum[None] if self._saved is None else mx.concatenate([self._saved, self._sum[None]])
        self._sum = mx.zeros_like(self._sum)

    def read(self, norm: Weight | None, proj: Weight | None) -> mx.array:
        if self._saved is None or norm is None or proj is None:
            return self._sum
        return self._kernels.mix(self._saved, self._sum, norm.weight, proj.weight, self._eps)
