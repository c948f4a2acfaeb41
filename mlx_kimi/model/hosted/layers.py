"""The layers that replace the embedding, the output layer and the per-head matrices of mlx-lm's models."""

import mlx.core as mx
import numpy as np

from mlx_kimi.model.hosted.mixers import CurrentPass
from mlx_kimi.model.layers import Embedding, Linear
from mlx_kimi.utils.memory import from_numpy


class Head(Linear):
    """The output layer. If `logit_rows` is set, it computes logits only for the tokens at those indices."""

    logit_rows: np.ndarray | None = None

    def as_linear(self, x: mx.array) -> mx.array:
        """Returns the logits. This is the name by which mlx-lm calls a tied embedding as the output layer."""
        return super().__call__(x if self.logit_rows is None else x[:, from_numpy(self.logit_rows)])

    __call__ = as_linear


class TiedEmbedding(Head):
    """A token embedding whose matrix is also the output layer's."""

    dtype: mx.Dtype

    def __call__(self, ids: mx.array) -> mx.array:
        return self.matrix.take(ids.flatten()).decode().reshape(*ids.shape, -1).astype(self.dtype)


class ImageAwareEmbedding(Embedding):
    """A token embedding that puts the pass's images in the place of their pad tokens."""

    current: CurrentPass

    def __call__(self, ids: mx.array) -> mx.array:
        x = super().__call__(ids)
        for start, embeddings in self.current.images:
            x[0, start : start + len(embeddings)] = embeddings.astype(x.dtype)
        return x


class PerHead(Linear):
    """A replacement for mlx-lm's `MultiLinear`: a separate matrix for each attention head, dense or quantized."""

    heads: int

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        if x.shape[1] == self.heads:
            rows = range(self.rows // self.heads)
            return self.kernels.per_head(x[0].swapaxes(0, 1), self.matrix, rows, not transpose).swapaxes(0, 1)[None]
        # Otherwise x has one input that all the heads share.
        weights = self.kernels.unpack(self.matrix).reshape(self.heads, -1, self.cols).astype(x.dtype)
        return x @ (weights.swapaxes(1, 2) if transpose else weights)
