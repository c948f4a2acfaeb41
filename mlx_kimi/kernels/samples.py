"""Random inputs for the operations, for the self-check and for benchmarks."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import experts, kda
from mlx_kimi.quants import VQ, Affine, Dense, Encoding, ExpertLayout, Ggml, Matrix, Mxfp8, Nvfp4, Part
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import ceil_div, round_up

_MAX_RANDOM_ELEMENTS = 262_139  # A larger array repeats its values. This is a prime, so that no two rows are alike.
SITU = Activation(4.0, 25.0)  # K3's activation.
# A function that builds an operation's arguments. Each call needs new ones, because `experts` writes into its first.
Arguments = Callable[[], tuple[Any, ...]]


class Samples:
    """A seeded generator of random activations, packed matrices and whole argument lists for the operations."""

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)

    def normal(self, *shape: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        """Returns an array of standard normal values."""
        return memory.from_numpy(self.random.standard_normal(shape, np.float32)).astype(dtype)

    def _part(self, encoding: Encoding, index: int, part: Part, cols: int) -> mx.array:
        """Returns part `index` (codes, scales or biases) of a random matrix.

        A large part repeats its values, which is enough because large matrices are only used for timing.
        """
        array = memory.allocate(part.shape, part.dtype)
        unit = encoding.size if isinstance(encoding, Ggml) else 1
        count = min(array.size, _MAX_RANDOM_ELEMENTS // unit * unit)
        data = memory.raw(array)
        drawn = memory.raw(self._draw(encoding, index, Part(part.dtype, (count,)), cols))
        for start in range(0, len(data), len(drawn)):
            data[start : start + len(drawn)] = drawn[: len(data) - start]
        return array

    def _draw(self, encoding: Encoding, index: int, part: Part, cols: int) -> mx.array:
        """Draws a part's values, scaled so that a product with the matrix is about as large as its input."""
        if isinstance(encoding, Ggml):
            return mx.array(self._blocks(encoding, part.nbytes // encoding.size, cols).ravel())
        if index == 0 and not isinstance(encoding, Dense):
            return memory.from_bytes(np.frombuffer(self.random.bytes(part.nbytes), np.uint8), *part)
        if isinstance(encoding, Nvfp4):  # Its scales are 8-bit floats, and these are from 0 to 1/16.
            return mx.array(self.random.integers(0, 24, part.shape, np.uint8))
        if part.dtype == mx.uint8:  # The scales are exponents of two. MXFP8's codes are up to 2^6 times MXFP4's.
            lowest = (118 if isinstance(encoding, Mxfp8) else 124) - cols.bit_length() // 2
            return mx.array(self.random.integers(0, 3, part.shape, np.uint8) + lowest)
        levels = 2**encoding.bits if isinstance(encoding, Affine) and index == 1 else 1
        return (self.normal(*part.shape) / (levels * cols**0.5)).astype(part.dtype)

    def _blocks(self, encoding: Ggml, count: int, cols: int) -> np.ndarray:
        """Returns `count` GGUF blocks of random bytes, with their scales replaced by ones of a sensible size."""
        blocks = self.random.integers(0, 256, (count, encoding.size), np.uint8)
        size = (1 if encoding.block == 32 else 1 / 16) / (2**encoding.bits * cols**0.5)
        halves = (size * self.random.uniform(0.5, 1.5, (count, 1))).astype(np.float16)
        for offset in encoding.halves:
            blocks[:, offset : offset + 2] = halves.view(np.uint8)
        if encoding.label == "IQ1_M":  # This encoding spreads its scale over the top nibbles of four bytes.
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | (halves.view(np.uint16) >> [0, 4, 8, 12] & 15) << 4
        elif not encoding.halves:  # MXFP4's scale is an exponent of two, in the first byte.
            blocks[:, 0] = blocks[:, 0] % 3 + 124 - cols.bit_length() // 2
        return blocks

    def matrix(self, encoding: Encoding, rows: int, cols: int) -> Matrix:
        """Returns a random packed matrix, with a random codebook if the encoding needs one."""
        parts = tuple(self._part(encoding, i, part, cols) for i, part in enumerate(encoding.parts(rows, cols)))
        codebook = self.normal(*encoding.codebook.shape).astype(mx.float16) if isinstance(encoding, VQ) else None
        return Matrix(encoding, rows, cols, parts, codebook)

    def experts(
        self,
        layout: ExpertLayout,
        activation: Activation,
        routes: np.ndarray,
        skip: int = 0,
        dtype: mx.Dtype = mx.float32,
    ) -> Arguments:
        """Returns a builder of the `experts` operation's arguments, for the expert numbers `routes` [tokens, top_k].

        The experts alternate between two pools, and start `skip` bytes into the first pool.
        """
        chosen = np.unique(routes)
        matrices = [self.matrix(*shape) for shape in layout.matrices]
        size = sum(round_up(part.nbytes, 4) for part in layout.parts) * ceil_div(len(chosen), 2)
        ends = [skip, 0]
        pools = [memory.allocate((ceil_div(start + size, 1024), 256), mx.uint32) for start in ends]
        jobs = []
        for i, expert in enumerate(chosen):
            pool = i % 2
            offsets: list[list[int]] = [[], [], []]
            for places, matrix in zip(offsets, matrices, strict=True):
                for part in matrix.parts:
                    # Rotate the bytes by whole words and blocks, so that no two experts are alike.
                    data = np.roll(memory.raw(part), 4 * i * getattr(matrix.encoding, "size", 1))
                    memory.raw(pools[pool])[ends[pool] :][: len(data)] = data
                    places.append(ends[pool])
                    ends[pool] += round_up(len(data), 4)
            jobs.append(experts.Job(pool, offsets, np.flatnonzero(routes == expert)))
        layer = experts.Layer(layout, activation, [matrix.codebook for matrix in matrices])
        x = self.normal(len(routes), layout.width, dtype=dtype)
        earlier_outputs = np.full((routes.size, layout.width), 0.25, np.float32)
        return lambda: (memory.from_numpy(earlier_outputs), x, layer, pools, jobs)

    def kda(
        self, tokens: int, heads: int, dim: int, lower_bound: float | None, taps: int = 4, dtype: mx.Dtype = mx.float32
    ) -> tuple[Any, ...]:
        """Returns the arguments of the `kda` operation."""
        channels = heads * dim
        normal = self.normal
        widths = (heads if name == "beta" else channels for name in kda.Inputs._fields)
        x = kda.Inputs(*(normal(tokens, width, dtype=dtype) for width in widths))
        q_conv, k_conv, v_conv = (normal(channels, 1, taps) for _ in range(3))
        w = kda.Weights(q_conv, k_conv, v_conv, normal(heads), normal(channels) - 3, normal(dim))
        return x, w, normal(3, taps - 1, channels), normal(heads, dim, dim), lower_bound, 1e-5

    def search(self, count: int, beam: int) -> tuple[Any, ...]:
        """Returns the arguments of the `search` operation, for `count` vectors.

        The values are whole numbers, whose sums are exact on every back end, so rounding cannot decide a near tie.
        """
        x, books = ((self.normal(*shape) * 16).round() for shape in ((count, 8), (3, 256, 8)))
        return x, (books / mx.array([1, 2, 3])[:, None, None]).round(), beam
