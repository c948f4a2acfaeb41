"""The building blocks that the architectures share.

A new layer holds lazy placeholder arrays, which state its shapes and take no memory until weights replace them.
"""

from collections.abc import Callable
from functools import cached_property

import mlx.core as mx
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.module import Module
from mlx_kimi.quants import Dense, Matrix
from mlx_kimi.utils.memory import from_numpy

PART_NAMES = ("weight", "scales", "biases")  # the parameter names of a matrix's arrays, as in `nn.QuantizedLinear`


def rope(x: mx.array, angles: np.ndarray) -> mx.array:
    """Applies interleaved RoPE: channels 2i and 2i + 1 of `x` are rotated together by `angles[..., i]`."""
    cos, sin = from_numpy(np.cos(angles)), from_numpy(np.sin(angles))
    even, odd = x[..., 0::2], x[..., 1::2]
    return mx.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


class Linear(Module):
    """A linear layer whose matrix may be dense or quantized. `min_bits` is the fewest bits to quantize it to."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels, min_bits: int = 4) -> None:
        super().__init__()
        self.kernels = kernels
        self.min_bits = min_bits
        self.set_matrix(Matrix(Dense(mx.float32), outputs, inputs, (mx.zeros((outputs, inputs)),)))

    def set_matrix(self, matrix: Matrix) -> None:
        """Makes `matrix` this layer's weights."""
        self.encoding = matrix.encoding
        self.rows, self.cols = matrix.rows, matrix.cols
        for name, part in zip(PART_NAMES, matrix.parts, strict=False):
            self[name] = part

    @cached_property
    def matrix(self) -> Matrix:
        """The layer's parameters as the kernels take them. It is built again after any parameter is replaced."""
        return Matrix(self.encoding, self.rows, self.cols, tuple(self[name] for name in PART_NAMES if name in self))

    def _items_changed(self) -> None:
        self.__dict__.pop("matrix", None)

    def __call__(self, x: mx.array) -> mx.array:
        y = self.kernels.linear(x, self.matrix)
        return y + self.bias if "bias" in self else y


def project(x: mx.array, *layers: Linear) -> list[mx.array]:
    """Applies several linear layers to the same input in one kernel call. The layers must have no biases."""
    return layers[0].kernels.linears(x, [layer.matrix for layer in layers])


class Embedding(Module):
    """A token embedding that holds no weights, since a token needs only one row of the table.

    The loader supplies `look_up`, which returns the rows for given token ids.
    """

    look_up: Callable[[mx.array], mx.array]

    def __init__(self, vocab_size: int, width: int, dtype: mx.Dtype) -> None:
        super().__init__()
        self.rows, self.cols = vocab_size, width
        self.dtype = dtype

    def __call__(self, ids: mx.array) -> mx.array:
        return self.look_up(ids).astype(self.dtype)


class RMSNorm(Module):
    """RMS normalization with a learned scale for each channel."""

    def __init__(self, width: int, eps: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight = mx.ones(width)
        self.eps = eps
        self.kernels = kernels

    def __call__(self, x: mx.array) -> mx.array:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class Weight(Module):
    """A module that only holds one small tensor, as `weight`, so that the tensor has the checkpoint's name."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = mx.zeros(shape)


class FeedForward(Module):
    """A gated MLP: down_proj activation(gate_proj x, up_proj x). `inner` is its intermediate size."""

    def __init__(self, width: int, inner: int, activation: Activation, kernels: Kernels) -> None:
        super().__init__()
        self.activation = activation
        self.kernels = kernels
        self.gate_proj = Linear(width, inner, kernels)
        self.up_proj = Linear(width, inner, kernels)
        self.down_proj = Linear(inner, width, kernels)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(self.kernels.gated_linear(x, self.gate_proj.matrix, self.up_proj.matrix, self.activation))
