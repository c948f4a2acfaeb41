"""Random inputs for the operations, for the self-check and for benchmarks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi import memory
from mlx_kimi.checkpoint import ExpertForm
from mlx_kimi.config import Activation
from mlx_kimi.kernels import experts, kda
from mlx_kimi.quants import VQ, Affine, Dense, Encoding, Ggml, Matrix, Part
from mlx_kimi.units import round_up

_MOST_DRAWN = 262_139  # a prime, so that no two rows are alike
SITU = Activation(4.0, 25.0)
Arguments = Callable[[], tuple[Any, ...]]  # made anew for each call, since `experts` writes into its first


class Samples:
    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)

    def normal(self, *shape: int) -> mx.array:
        return mx.array(self.random.standard_normal(shape, np.float32))

    def _part(self, encoding: Encoding, index: int, part: Part, cols: int) -> mx.array:
        """A large part repeats itself, since it is only there to be timed."""
        array = memory.allocate(part.shape, part.dtype)
        unit = encoding.size if isinstance(encoding, Ggml) else 1
        count, data = min(array.size, _MOST_DRAWN // unit * unit), memory.raw(array)
        drawn = memory.raw(self._draw(encoding, index, Part(part.dtype, (count,)), cols))
        for start in range(0, len(data), len(drawn)):
            data[start : start + len(drawn)] = drawn[: len(data) - start]
        return array

    def _draw(self, encoding: Encoding, index: int, part: Part, cols: int) -> mx.array:
        """Sized so that a product is about as large as its input."""
        if isinstance(encoding, Ggml):
            return mx.array(self._blocks(encoding, part.nbytes // encoding.size, cols).ravel())
        if index == 0 and not isinstance(encoding, Dense):
            return memory.from_bytes(np.frombuffer(self.random.bytes(part.nbytes), np.uint8), *part)
        if part.dtype == mx.uint8:  # MXFP4's powers of two
            return mx.array(self.random.integers(0, 3, part.shape, np.uint8) + (124 - cols.bit_length() // 2))
        levels = 2**encoding.bits if isinstance(encoding, Affine) and index == 1 else 1
        return (self.normal(*part.shape) / (levels * cols**0.5)).astype(part.dtype)

    def _blocks(self, encoding: Ggml, count: int, cols: int) -> np.ndarray:
        blocks = self.random.integers(0, 256, (count, encoding.size), np.uint8)
        size = (1 if encoding.block == 32 else 1 / 16) / (2**encoding.bits * cols**0.5)
        halves = (size * self.random.uniform(0.5, 1.5, (count, 1))).astype(np.float16)
        for at in encoding.halves:
            blocks[:, at : at + 2] = halves.view(np.uint8)
        if encoding.label == "IQ1_M":  # its scale is the top bits of four bytes
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | (halves.view(np.uint16) >> [0, 4, 8, 12] & 15) << 4
        elif not encoding.halves:
            blocks[:, 0] = blocks[:, 0] % 3 + 124 - cols.bit_length() // 2
        return blocks

    def matrix(self, encoding: Encoding, rows: int, cols: int) -> Matrix:
        parts = tuple(self._part(encoding, i, part, cols) for i, part in enumerate(encoding.parts(rows, cols)))
        codebook = self.normal(*encoding.codebook.shape).astype(mx.float16) if isinstance(encoding, VQ) else None
        return Matrix(encoding, rows, cols, parts, codebook)

    def experts(self, form: ExpertForm, activation: Activation, routes: np.ndarray, skip: int = 0) -> Arguments:
        """For routes [tokens, top_k]. The experts alternate between two pools, from `skip` bytes into each."""
        chosen, matrices = np.unique(routes), [self.matrix(*shape) for shape in form.matrices]
        size = sum(round_up(part.nbytes, 4) for part in form.parts) * -(-len(chosen) // 2)
        pools = [memory.allocate((-(-(skip + size) // 1024), 256), mx.uint32) for _ in range(2)]
        ends, jobs = [skip, skip], []
        for i, expert in enumerate(chosen):
            offsets: list[list[int]] = [[], [], []]
            for places, matrix in zip(offsets, matrices, strict=True):
                for part in matrix.parts:  # rotated by whole words and blocks, so that no two experts are alike
                    data = np.roll(memory.raw(part), 4 * i * getattr(matrix.encoding, "size", 1))
                    memory.raw(pools[i % 2])[ends[i % 2] :][: len(data)] = data
                    places.append(ends[i % 2])
                    ends[i % 2] += round_up(len(data), 4)
            jobs.append(experts.Job(i % 2, offsets, np.flatnonzero(routes == expert)))
        layer = experts.Layer(form, activation, [matrix.codebook for matrix in matrices])
        x = self.normal(len(routes), form.width)
        return lambda: (mx.array(np.zeros((routes.size, form.width), np.float32)), x, layer, pools, jobs)

    def kda(self, tokens: int, heads: int, dim: int, lower_bound: float | None) -> tuple[Any, ...]:
        channels, normal = heads * dim, self.normal
        x = kda.Inputs(*(normal(tokens, heads if name == "beta" else channels) for name in kda.Inputs._fields))
        w = kda.Weights(
            normal(channels, 1, 4),
            normal(channels, 1, 4),
            normal(channels, 1, 4),
            normal(heads),
            normal(channels) - 3,
            normal(dim),
        )
        return x, w, normal(3, 3, channels), normal(heads, dim, dim), lower_bound, 1e-5

    def search(self, count: int, beam: int) -> tuple[Any, ...]:
        """Whole numbers, whose sums are exact everywhere, so that rounding cannot decide between near ties."""
        x, books = ((self.normal(*shape) * 16).round() for shape in ((count, 8), (3, 256, 8)))
        return x, (books / mx.array([1, 2, 3])[:, None, None]).round(), beam

    def cases(self, trunk: Sequence[Encoding], forms: Sequence[ExpertForm]) -> Iterator[tuple[str, str, Arguments]]:
        """(operation, description, arguments): small inputs that reach each path that such weights would."""

        def case(operation: str, description: str, *arguments: Any) -> tuple[str, str, Arguments]:
            return operation, description, lambda: arguments

        normal = self.normal
        for encoding in trunk:
            matrix = self.matrix(encoding, 38, cols := 256 if isinstance(encoding, Ggml) else 128)
            yield case("unpack", encoding.name, matrix)
            for tokens in (1, 7):
                yield case("linear", encoding.name, normal(tokens, cols), matrix)
            yield case("per_head", encoding.name, normal(2, 2, cols), matrix, range(3, 19), False)
            yield case("per_head", encoding.name, normal(2, 2, 16), matrix, range(16), True)
        for form in forms:
            blocks = any(isinstance(encoding, Ggml) for encoding, _, _ in form.matrices)
            small = replace(form, width=256, inner=256) if blocks else replace(form, width=384, inner=128)
            for routes in (np.array([[1, 0]]), np.array([[0, min(token, 2) + 1] for token in range(17)])):
                yield "experts", form.name, self.experts(small, SITU, routes)
        for tokens, lower_bound in ((1, -5.0), (3, None)):
            yield case("kda", f"{tokens} tokens", *self.kda(tokens, 1, 128, lower_bound))
        for activation in (SITU, Activation(), Activation(limit=7.0)):
            yield case("activate", "", 8 * normal(2, 300), 8 * normal(2, 300), activation)
        yield case("search", "", *self.search(5, 4))
        yield case("rms_norm", "", normal(2, 300), normal(300), 1e-5)
        yield case("mix", "", normal(2, 3, 300), normal(3, 300), normal(300), normal(1, 300) / 16, 1e-5)
        yield case("add", "", normal(2, 300), normal(2, 300))
        yield case("combine", "", normal(6, 300), normal(2, 3))
        yield case("route", "", normal(2, 300), normal(300) / 8, 5, True, 2.5)
        yield case("attention", "", normal(1, 4, 3, 32), normal(1, 2, 140, 32), normal(1, 2, 140, 32), 0.2, "causal")
        yield case("latent_attention", "", normal(3, 2, 96), normal(140, 96), 80, 138, 0.1)
