"""The residual stream of one pass.

In Kimi-Linear it is a running sum p. K3 has attention residuals: at the start of each block of layers p
is saved and begins again from zero, and a sublayer reads a softmax-weighted average of the saved sums and p:

    Mix = Σ softmax(proj · RMS(u; norm)) u        over those candidates u
"""

import mlx.core as mx

from mlx_kimi.kernels import Kernels
from mlx_kimi.kernels.residual_norm import AttentionResidualInputs
from mlx_kimi.model.layers import RMSNorm, Weight


class Residuals:
    """Reads and updates alternate. An update is added when the stream is next read, in the same operation."""

    def __init__(self, embeddings: mx.array, kernels: Kernels) -> None:
        self._terms = [embeddings]  # that add up to p
        self._saved: mx.array | None = None  # [blocks, tokens, width]
        self._kernels = kernels

    def read(self, norm: Weight | None, proj: Weight | None, layer_norm: RMSNorm) -> mx.array:
        """A sublayer's input: layer_norm(Mix)."""
        mixing = None
        if self._saved is not None and norm is not None and proj is not None:
            mixing = AttentionResidualInputs(self._saved, norm.weight, proj.weight)
        total, x = self._kernels.residual_norm(self._terms, mixing, layer_norm.weight, layer_norm.eps)
        self._terms = [total]
        return x

    def start_block(self) -> None:
        total = self._terms.pop()[None]
        self._saved = total if self._saved is None else mx.concatenate([self._saved, total])

    def add(self, update: mx.array) -> None:
        self._terms.append(update)
