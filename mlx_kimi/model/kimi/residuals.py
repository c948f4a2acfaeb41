"""The residual stream of one forward pass.

In Kimi-Linear the stream is the usual running sum p. K3 has attention residuals: at the start of each block of layers,
p is saved and begins again from zero, and a sublayer's input is a softmax-weighted average of the saved sums and p:

    AttnRes = Σ softmax(proj · RMS(u; norm)) u        where u ranges over the saved sums and p
"""

import mlx.core as mx

from mlx_kimi.kernels import Kernels
from mlx_kimi.kernels.residual_norm import AttentionResidualInputs
from mlx_kimi.model.layers import RMSNorm, Weight


class Residuals:
    """The residual stream. A sublayer takes its input from `read` and gives its output to `add`.

    The addition is deferred to the next `read`, so that adding and normalizing are one kernel call.
    """

    def __init__(self, embeddings: mx.array, kernels: Kernels) -> None:
        self.terms = [embeddings]  # p is the sum of these
        self.saved: mx.array | None = None  # the sums of earlier blocks, [blocks, tokens, width]
        self._kernels = kernels

    def read(self, norm: Weight | None, proj: Weight | None, layer_norm: RMSNorm) -> mx.array:
        """Returns a sublayer's input: layer_norm(AttnRes), or layer_norm(p) without attention residuals."""
        attention_residual = None
        if self.saved is not None and norm is not None and proj is not None:
            attention_residual = AttentionResidualInputs(self.saved, norm.weight, proj.weight)
        total, x = self._kernels.residual_norm(self.terms, attention_residual, layer_norm.weight, layer_norm.eps)
        self.terms = [total]
        return x

    def start_block(self) -> None:
        """Saves p and restarts it from zero. This must directly follow a `read`, which sums p's terms."""
        total = self.terms.pop()[None]
        self.saved = total if self.saved is None else mx.concatenate([self.saved, total])

    def add(self, update: mx.array) -> None:
        """Adds a sublayer's output to p."""
        self.terms.append(update)
