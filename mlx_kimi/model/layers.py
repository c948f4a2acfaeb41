"""The building blocks. Each starts with lazy placeholders, which state its shapes and cost nothing."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import Kernels
from mlx_kimi.quants import Dense, Matrix
from mlx_kimi.utils.memory import from_numpy

PART_NAMES = ("weight", "scales", "biases")


def rotate(heads: mx.array, by: np.ndarray) -> mx.array:
    """Turns each pair of neighbouring channels by its angle."""
    cos, sin, a, b = from_numpy(np.cos(by)), from_numpy(np.sin(by)), heads[..., 0::2], heads[..., 1::2]
    return mx.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(heads.shape)


class Linear(nn.Module):
    """W x, with W in any encoding. `min_bits` bounds how far the trunk's width may narrow it."""

    def __init__(self, inputs: int, outputs: int, kernels: Kernels, min_bits: int = 4) -> None:
        super().__init__()
        self.kernels, self.min_bits = kernels, min_bits
        self.hold(Matrix(Dense(mx.float32), outputs, inputs, (mx.zeros((outputs, inputs)),)))

    def hold(self, matrix: Matrix) -> None:
        self.encoding, self.rows, self.cols = matrix.encoding, matrix.rows, matrix.cols
        for name, part in zip(PART_NAMES, matrix.parts, strict=False):
            self[name] = part

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.encoding, self.rows, self.cols, tuple(self[name] for name in PART_NAMES if name in self))

    def __call__(self, x: mx.array) -> mx.array:
        y = self.kernels.linear(x, self.matrix)
        return y + self.bias if "bias" in self else y


def project(x: mx.array, *layers: Linear) -> list[mx.array]:
    """Each layer's output for the same input. They have no biases."""
    return layers[0].kernels.linears(x, [layer.matrix for layer in layers])


class Embedding(nn.Module):
    """A table that stays on disk, since a token needs one row of it. The loader supplies `look_up`."""

    look_up: Callable[[mx.array], mx.array]

    def __init__(self, count: int, width: int, dtype: mx.Dtype) -> None:
        super().__init__()
        self.rows, self.cols, self.dtype = count, width, dtype

    def __call__(self, ids: mx.array) -> mx.array:
        return self.look_up(ids).astype(self.dtype)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight, self.eps, self.kernels = mx.ones(width), eps, kernels

    def __call__(self, x: mx.array) -> mx.array:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class Weight(nn.Module):
    """A small tensor that a kernel uses directly."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = mx.zeros(shape)


class FeedForward(nn.Module):
    """down · act(gate · x, up · x)"""

    def __init__(self, width: int, inner: int, activation: Activation, kernels: Kernels) -> None:
        super().__init__()
        self.activation, self.kernels = activation, kernels
        self.gate_proj = Linear(width, inner, kernels)
        self.up_proj = Linear(width, inner, kernels)
        self.down_proj = Linear(inner, width, kernels)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(self.kernels.gated_linear(x, self.gate_proj.matrix, self.up_proj.matrix, self.activation))
