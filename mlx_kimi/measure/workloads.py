"""The work of one of K3's layers, on random data, for timing kernels. Sizes are divided by `shrink`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import experts, mla, plain_kernels
from mlx_kimi.kernels.residual_norm import Mixing
from mlx_kimi.kernels.samples import SITU, Arguments, Samples
from mlx_kimi.kernels.timing import SAMPLE_BYTES
from mlx_kimi.kernels.window_attention import Past, Window
from mlx_kimi.quants import GGML, VQ, Affine, Dense, Encoding, ExpertLayout, Matrix, Mxfp4

TRUNK = (Affine(4, 128, centered=True), Affine(6, 128), Affine(8, 128), Dense(mx.bfloat16))
_FEW_TOKENS, _PROMPT_TOKENS = 8, 256


class Workload(NamedTuple):
    operation: str
    description: str
    arguments: Arguments
    bytes_moved: int  # at the least
    tokens: int = 1
    flops: int = 0  # of a product with several tokens
    mlx_name: str = "plain operations"
    mlx_product: Callable[[], Callable[[], object]] | None = None  # makes MLX's own nearest product, ready to call

    def mlx_equivalent(self) -> Callable[[], object]:
        if self.mlx_product:
            return self.mlx_product()
        return partial(getattr(plain_kernels(), self.operation), *self.arguments())


def _fixed(operation: str, description: str, size: int, *arguments: Any, tokens: int = 1) -> Workload:
    return Workload(operation, description, lambda: arguments, size, tokens)


def _nearest_in_mlx(encoding: Encoding) -> Encoding:
    """MLX has neither VQ nor GGUF's encodings, so it gets its own of the same width."""
    if isinstance(encoding, Dense | Mxfp4):
        return encoding
    return Affine(encoding.stages if isinstance(encoding, VQ) else getattr(encoding, "bits", 4), 64)


def _mlx_product(x: mx.array, matrix: Matrix) -> mx.array:
    """With 16-bit activations, as mlx-lm runs."""
    if isinstance(matrix.encoding, Affine):
        return mx.quantized_matmul(
            x, *matrix.encoding.operands(matrix.parts, x.dtype), True, matrix.encoding.group, matrix.encoding.bits
        )
    if isinstance(matrix.encoding, Mxfp4):
        return mx.quantized_matmul(x, matrix.parts[0], matrix.parts[1], mode="mxfp4")
    return x @ matrix.parts[0].T


def _mlx_products(encoding: Encoding, tokens: int, shapes: list[tuple[int, int]]) -> Callable[[], object]:
    samples, dtype = Samples(), encoding.dtype if isinstance(encoding, Dense) else mx.float16
    pairs = [(samples.normal(tokens, cols, dtype=dtype), samples.matrix(encoding, rows, cols)) for rows, cols in shapes]
    return lambda: [_mlx_product(*pair) for pair in pairs]


def _product(workload: Workload, encoding: Encoding, shapes: list[tuple[int, int]]) -> Workload:
    """Adds what a product of matrices of these shapes is compared with."""
    nearest, tokens = _nearest_in_mlx(encoding), workload.tokens
    return workload._replace(
        flops=2 * tokens * sum(rows * cols for rows, cols in shapes) if tokens > 1 else 0,
        mlx_name=f"{nearest.name}, 16-bit activations",
        mlx_product=partial(_mlx_products, nearest, tokens, shapes),
    )


def _trunk_workloads(samples: Samples, shrink: int) -> Iterator[Workload]:
    width = 7168 // shrink
    for encoding in (*TRUNK, *([GGML["Q4_K"]] if shrink == 1 else [])):
        whole = samples.matrix(encoding, SAMPLE_BYTES // shrink**3 // encoding.nbytes(1, width), width)
        for tokens in (1, _FEW_TOKENS, _PROMPT_TOKENS // shrink):
            matrix = (
                whole
                if tokens == 1
                else whole.take(slice(12288 // shrink if tokens == _FEW_TOKENS else 3072 // shrink))
            )
            size, x = encoding.nbytes(matrix.rows, width), samples.normal(tokens, width)
            yield _product(
                _fixed("linear", encoding.name, size, x, matrix, tokens=tokens), encoding, [(matrix.rows, width)]
            )
    x, rows = samples.normal(1, width), 6144 // shrink
    pair, size = [samples.matrix(TRUNK[0], rows, width) for _ in range(2)], 2 * TRUNK[0].nbytes(rows, width)
    yield _product(_fixed("linears", TRUNK[0].name, size, x, pair), TRUNK[0], [(rows, width)] * 2)
    yield _product(_fixed("gated_linear", TRUNK[0].name, size, x, *pair, SITU), TRUNK[0], [(rows, width)] * 2)


def _expert_workloads(samples: Samples, shrink: int) -> Iterator[Workload]:
    width, inner = 3584 // shrink, 3072 // shrink
    for encoding in (VQ(), Mxfp4(), *(GGML[name] for name in ("IQ2_XXS", "Q2_K", "Q4_K") if shrink == 1)):
        layout = ExpertLayout.all_in(width, inner, encoding)
        for tokens, count in ((1, 16), (_FEW_TOKENS, 4), (experts.MIN_UNPACKED_ROWS, 2)):
            arguments = samples.experts(layout, SITU, np.tile(np.arange(count), (tokens, 1)))
            shapes = [(rows, cols) for _, rows, cols in layout.matrices] * count
            yield _product(Workload("experts", layout.name, arguments, count * layout.nbytes, tokens), encoding, shapes)
        yield _fixed("unpack", layout.name, layout.nbytes // 3 + 4 * width * inner, samples.matrix(*layout.matrices[0]))


def _attention_workloads(samples: Samples, shrink: int) -> Iterator[Workload]:
    normal, heads, positions = samples.normal, 96 // shrink, 4096 // shrink
    kv_b, page = samples.matrix(TRUNK[0], 256 * heads, 512), Dense(mx.float32).encode(normal(positions, 576))
    projections = mla.Projections(kv_b, range(128), True, kv_b, range(128, 256))
    for tokens in (1, _PROMPT_TOKENS // shrink):
        size = 8 * heads * 128 * 128 + 24 * tokens * heads * 128
        yield _fixed("kda", "", size, *samples.kda(tokens, heads, 128, -5.0), tokens=tokens)
        size = 4 * positions * 576 + TRUNK[0].nbytes(256 * heads, 512)
        yield _fixed("mla", "", size, normal(tokens, heads, 192), [page], projections, None, tokens=tokens)
    size = TRUNK[0].nbytes(128 * heads, 512)
    yield _fixed("per_head", TRUNK[0].name, size, normal(1, heads, 128), kv_b, range(128), True)
    q = normal(1, heads, 576)
    yield _fixed("latent_attention", "", 4 * positions * 576, q, page.parts[0], 512, positions, 0.07)
    window, past = (
        Window(normal(128, 512), [range(128)]),
        Past([Dense(mx.float32).encode(normal(512, 512))], [512], None),
    )
    yield _fixed("window_attention", "", 4 * 640 * 512, normal(1, 64 // shrink, 512), window, past, 0.04)
    k = normal(1, 8, positions, 64)
    yield _fixed("attention", "", 2 * k.nbytes, normal(1, 16, 1, 64), k, normal(*k.shape), 0.1, None)
    yield _fixed("top_positions", "", 4 * positions, normal(1, positions), [positions], positions // 2)


def _other_workloads(samples: Samples, shrink: int) -> Iterator[Workload]:
    normal, width = samples.normal, 7168 // shrink
    x, weight = normal(1, width), normal(width)
    mixing = Mixing(normal(8, 1, width), weight, normal(1, width) / width)
    yield _fixed("residual_norm", "", 15 * x.nbytes, [x, x], mixing, weight, 1e-5)
    yield _fixed("mix", "", 12 * x.nbytes, mixing.saved, x, mixing.norm, mixing.proj, 1e-5)
    yield _fixed("activate", "", 3 * x.nbytes, x, x, SITU)
    yield _fixed("sigmoid_gate", "", 3 * x.nbytes, x, x)
    yield _fixed("rms_norm", "", 3 * x.nbytes, x, weight, 1e-5)
    yield _fixed("add", "", 3 * x.nbytes, x, x)
    yield _fixed("combine", "", 9 * x.nbytes, normal(16, width // 2), normal(1, 16))
    vectors = 2**16 // shrink**3
    yield _fixed("search", "", 32 * vectors, *samples.search(vectors, 8))
    yield _fixed("route", "", 8 * 896, normal(1, 896), normal(896), 16, True, 1.0)


def workloads(shrink: int = 1) -> Iterator[Workload]:
    """Every operation for one token, and the costly ones for a draft and for a prompt too."""
    samples = Samples()
    for family in (_trunk_workloads, _expert_workloads, _attention_workloads, _other_workloads):
        yield from family(samples, shrink)
