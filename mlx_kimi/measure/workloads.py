"""Benchmark inputs for the kernels: the operations of one K3 layer on random data, with sizes divided by `shrink`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import experts, mla, reference_kernels
from mlx_kimi.kernels.residual_norm import AttentionResidualInputs
from mlx_kimi.kernels.samples import SITU, Arguments, Samples
from mlx_kimi.kernels.timing import SAMPLE_BYTES
from mlx_kimi.kernels.window_attention import Past, Window
from mlx_kimi.quants import GGML, VQ, Affine, Dense, Encoding, ExpertLayout, Matrix, Mxfp4

# The encodings to time for the trunk, which is all weights but the routed experts.
TRUNK = (Affine(4, 128, centered=True), Affine(6, 128), Affine(8, 128), Dense(mx.bfloat16))
_FEW_TOKENS = 8  # The size of a forward pass that verifies a speculative draft.
_PROMPT_TOKENS = 256


class Workload(NamedTuple):
    """One call of an operation to time, with the figures that turn its time into a speed."""

    operation: str
    description: str
    arguments: Arguments
    bytes_moved: int  # The minimum number of bytes that the call must read and write.
    tokens: int = 1
    flops: int = 0  # Floating-point operations. They are counted only for matrix products with several tokens.
    mlx_name: str = "reference implementation"  # The report's name for what `mlx_equivalent` runs.
    mlx_product: Callable[[], Callable[[], object]] | None = None  # Builds a call of MLX's closest matrix product.

    def mlx_equivalent(self) -> Callable[[], object]:
        """Returns a function that does the same work with MLX's built-in operations, for comparison."""
        if self.mlx_product:
            return self.mlx_product()
        return partial(getattr(reference_kernels(), self.operation), *self.arguments())


def _fixed(operation: str, description: str, size: int, *arguments: Any, tokens: int = 1) -> Workload:
    return Workload(operation, description, lambda: arguments, size, tokens)


def _nearest_in_mlx(encoding: Encoding) -> Encoding:
    """Returns the closest encoding that MLX has. VQ and GGUF's encodings become affine ones with as many bits."""
    if isinstance(encoding, Dense | Mxfp4):
        return encoding
    return Affine(encoding.stages if isinstance(encoding, VQ) else getattr(encoding, "bits", 4), 64)


def _mlx_product(x: mx.array, matrix: Matrix) -> mx.array:
    """Returns x times the transposed matrix, by MLX's kernels. x has 16 bits, as it does in mlx-lm."""
    if isinstance(matrix.encoding, Affine):
        return mx.quantized_matmul(
            x, *matrix.encoding.operands(matrix.parts, x.dtype), True, matrix.encoding.group, matrix.encoding.bits
        )
    if isinstance(matrix.encoding, Mxfp4):
        return mx.quantized_matmul(x, matrix.parts[0], matrix.parts[1], mode="mxfp4")
    return x @ matrix.parts[0].T


def _mlx_products(encoding: Encoding, tokens: int, shapes: list[tuple[int, int]]) -> Callable[[], object]:
    samples = Samples()
    dtype = encoding.dtype if isinstance(encoding, Dense) else mx.float16
    pairs = [(samples.normal(tokens, cols, dtype=dtype), samples.matrix(encoding, rows, cols)) for rows, cols in shapes]
    return lambda: [_mlx_product(*pair) for pair in pairs]


def _product(workload: Workload, encoding: Encoding, shapes: list[tuple[int, int]]) -> Workload:
    """Returns the workload with its FLOP count and MLX's equivalent, for products with matrices of these shapes."""
    nearest = _nearest_in_mlx(encoding)
    tokens = workload.tokens
    return workload._replace(
        flops=2 * tokens * sum(rows * cols for rows, cols in shapes) if tokens > 1 else 0,
        mlx_name=f"{nearest.name}, 16-bit activations",
        mlx_product=partial(_mlx_products, nearest, tokens, shapes),
    )


def _trunk_workloads(samples: Samples, shrink: int) -> Iterator[Workload]:
    width = 7168 // shrink
    encodings: list[Encoding] = list(TRUNK)
    if shrink == 1:  # A shrunken width need not be a multiple of GGUF's blocks.
        encodings.append(GGML["Q4_K"])
    for encoding in encodings:
        whole = samples.matrix(encoding, SAMPLE_BYTES // shrink**3 // encoding.nbytes(1, width), width)
        for tokens in (1, _FEW_TOKENS, _PROMPT_TOKENS // shrink):
            matrix = whole
            if tokens != 1:
                rows = 12288 if tokens == _FEW_TOKENS else 3072
                matrix = whole.take(slice(rows // shrink))
            x = samples.normal(tokens, width)
            workload = _fixed("linear", encoding.name, encoding.nbytes(matrix.rows, width), x, matrix, tokens=tokens)
            yield _product(workload, encoding, [(matrix.rows, width)])
    x = samples.normal(1, width)
    rows = 6144 // shrink
    pair = [samples.matrix(TRUNK[0], rows, width) for _ in range(2)]
    size = 2 * TRUNK[0].nbytes(rows, width)
    yield _product(_fixed("linears", TRUNK[0].name, size, x, pair), TRUNK[0], [(rows, width)] * 2)
    yield _product(_fixed("gated_linear", TRUNK[0].name, size, x, *pair, SITU), TRUNK[0], [(rows, width)] * 2)


def _expert_workloads(samples: Samples, shrink: int) -> Iterator[Workload]:
    width, inner = 3584 // shrink, 3072 // shrink
    encodings: list[Encoding] = [VQ(), Mxfp4()]
    if shrink == 1:
        encodings += [GGML[name] for name in ("IQ2_XXS", "Q2_K", "Q4_K")]
    for encoding in encodings:
        layout = ExpertLayout.uniform(width, inner, encoding)
        for tokens, count in ((1, 16), (_FEW_TOKENS, 4), (experts.MIN_UNPACKED_ROWS, 2)):
            arguments = samples.experts(layout, SITU, np.tile(np.arange(count), (tokens, 1)))
            shapes = [(rows, cols) for _, rows, cols in layout.matrices] * count
            yield _product(Workload("experts", layout.name, arguments, count * layout.nbytes, tokens), encoding, shapes)
        yield _fixed("unpack", layout.name, layout.nbytes // 3 + 4 * width * inner, samples.matrix(*layout.matrices[0]))


def _attention_workloads(samples: Samples, shrink: int) -> Iterator[Workload]:
    normal = samples.normal
    heads = 96 // shrink
    positions = 4096 // shrink
    kv_b = samples.matrix(TRUNK[0], 256 * heads, 512)
    page = Dense(mx.float32).encode(normal(positions, 576))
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
    window = Window(normal(128, 512), [range(128)])
    past = Past([Dense(mx.float32).encode(normal(512, 512))], [512], None)
    yield _fixed("window_attention", "", 4 * 640 * 512, normal(1, 64 // shrink, 512), window, past, 0.04)
    k = normal(1, 8, positions, 64)
    yield _fixed("attention", "", 2 * k.nbytes, normal(1, 16, 1, 64), k, normal(*k.shape), 0.1, None)
    yield _fixed("top_positions", "", 4 * positions, normal(1, positions), [positions], positions // 2)


def _other_workloads(samples: Samples, shrink: int) -> Iterator[Workload]:
    normal = samples.normal
    width = 7168 // shrink
    x = normal(1, width)
    weight = normal(width)
    mixing = AttentionResidualInputs(normal(8, 1, width), weight, normal(1, width) / width)
    yield _fixed("residual_norm", "", 15 * x.nbytes, [x, x], mixing, weight, 1e-5)
    yield _fixed("attention_residual", "", 12 * x.nbytes, mixing.saved, x, mixing.norm, mixing.proj, 1e-5)
    yield _fixed("activate", "", 3 * x.nbytes, x, x, SITU)
    yield _fixed("sigmoid_gate", "", 3 * x.nbytes, x, x)
    yield _fixed("rms_norm", "", 3 * x.nbytes, x, weight, 1e-5)
    yield _fixed("add", "", 3 * x.nbytes, x, x)
    yield _fixed("split", "", 2 * x.nbytes, x, width // 2)
    yield _fixed("join", "", 4 * x.nbytes, x, x)
    yield _fixed("combine", "", 9 * x.nbytes, normal(16, width // 2), normal(1, 16))
    tokens = np.arange(64) % 48
    sums_and_outputs = normal(48, width // 2), normal(64, width // 2)
    yield _fixed("accumulate", "", 96 * x.nbytes, *sums_and_outputs, tokens, np.array(normal(64)), tokens=48)
    vectors = 2**16 // shrink**3
    yield _fixed("search", "", 32 * vectors, *samples.search(vectors, 8))
    yield _fixed("route", "", 8 * 896, normal(1, 896), normal(896), 16, True, 1.0)


def workloads(shrink: int = 1) -> Iterator[Workload]:
    """Yields a one-token workload for every operation. Costly operations also get a draft's or a prompt's tokens."""
    samples = Samples()
    for family in (_trunk_workloads, _expert_workloads, _attention_workloads, _other_workloads):
        yield from family(samples, shrink)
