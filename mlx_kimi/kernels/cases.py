"""Test cases for the self-check at load: small inputs that launch the same kernels that a model will.

A Metal kernel is specialized by encodings, dtypes and a few of the model's sizes, but never by a matrix's shape or by
the number of tokens. So a small input compiles the same kernel as the real input does.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import experts, mla
from mlx_kimi.kernels.gpu_products import MATVEC_BATCH
from mlx_kimi.kernels.residual_norm import AttentionResidualInputs
from mlx_kimi.kernels.samples import SITU, Arguments, Samples
from mlx_kimi.kernels.window_attention import Past, Window
from mlx_kimi.quants import Affine, Dense, Encoding, ExpertLayout, Ggml, Symmetric
from mlx_kimi.utils.memory import from_numpy

# Tolerances are relative to the largest value. A correct kernel is well within them, and a broken one is off by 0.1 or
# more.
FLOAT32_TOLERANCE = 1e-3
SIXTEEN_BIT_TOLERANCE = 4e-2
_TOKEN_COUNTS = (1, 3, MATVEC_BATCH.vectors + 1)  # These select the kernels MATVEC, MATVEC_BATCH and MATMUL.


class Case(NamedTuple):
    """One input on which an operation's fast implementation must agree with its reference implementation."""

    operation: str
    description: str
    arguments: Arguments
    tolerance: float = FLOAT32_TOLERANCE


@dataclass(frozen=True)
class KernelUse:
    """The properties of a model that decide which kernels it runs."""

    dtype: mx.Dtype = field(default_factory=lambda: mx.float32)  # The dtype of the activations.
    trunk: Sequence[Encoding] = ()  # The encodings of the trunk, which is all weights but the routed experts.
    unpacked: Sequence[Encoding] = ()  # The encodings of matrices that are dequantized whole.
    per_head: Sequence[Encoding] = ()  # The encodings of matrices that `per_head` multiplies.
    experts: Sequence[ExpertLayout] = ()
    unpacks_experts: bool = False  # Whether experts with many tokens are dequantized to 16 bits.
    segment_bytes: int = 0  # The size of the expert cache's largest array.
    kda: tuple[int, int, int] | None = None  # KDA's number of heads, head width and convolution kernel size.
    head_widths: tuple[int, int] = (32, 32)  # The widths of attention's queries and of its values.
    latents: tuple[int, int] | None = None  # The rank and the full width of the cached latents.
    latent_cache: Dense | Affine | None = None  # The encoding of MLA's latent cache. None for DeepSeek-V4's latents.
    router: tuple[int, int] | None = None  # The number of experts, and how many of them a token chooses.
    residual_width: int | None = None  # The hidden size, if the model uses `residual_norm`.

    @property
    def dtypes(self) -> list[mx.Dtype]:
        """The dtypes to check. Routers and some residual streams are float32, whatever the activations are."""
        return list(dict.fromkeys([self.dtype, mx.float32]))


def _case(operation: str, description: str, dtype: mx.Dtype, *arguments: Any) -> Case:
    return Case(operation, description, lambda: arguments, _tolerance(dtype))


def _tolerance(dtype: mx.Dtype) -> float:
    return FLOAT32_TOLERANCE if dtype == mx.float32 else SIXTEEN_BIT_TOLERANCE


def model_cases(use: KernelUse) -> Iterator[Case]:
    """Yields the cases for every kernel that a model runs.

    An operation's cases come before the cases of the operations that are composed of it.
    """
    samples = Samples()
    yield from _elementwise_cases(samples, use)
    yield from matrix_cases(use)
    for layout in use.experts:
        yield from expert_cases(layout, use)
    yield from attention_cases(use)
    if use.kda:
        heads, dim, taps = use.kda
        for tokens, lower_bound in ((1, -5.0), (1 + 8 // heads + taps, None)):
            arguments = samples.kda(tokens, min(heads, 8), dim, lower_bound, taps, use.dtype)
            yield _case("kda", f"{tokens} tokens", use.dtype, *arguments)
    if use.router:
        count, top_k = use.router
        for tokens in (1, 8):
            logits, bias = samples.normal(tokens, count), samples.normal(count) / 8
            yield _case("route", "", mx.float32, logits, bias, top_k, True, 2.5)


def conversion_cases(encodings: Iterable[Encoding], searches: Iterable[tuple[int, int]] = ()) -> Iterator[Case]:
    """Yields the cases for converting a model: dequantizing `encodings`, and VQ searches of each (stages, beam)."""
    yield from matrix_cases(KernelUse(unpacked=list(encodings)))
    for stages, beam in searches:
        x, books, _ = Samples().search(5, beam)
        yield _case("search", f"a beam of {beam}", mx.float32, x, books[:stages], beam)


def _elementwise_cases(samples: Samples, use: KernelUse) -> Iterator[Case]:
    normal, dtype = samples.normal, use.dtype
    for gate_dtype in use.dtypes:
        gate, up = (8 * normal(2, 300, dtype=gate_dtype) for _ in range(2))
        for activation in (SITU, Activation(), Activation(limit=7.0)):
            yield _case("activate", "", gate_dtype, gate, up, activation)
    x = normal(2, 300, dtype=dtype)
    yield _case("rms_norm", "", dtype, x, normal(300), 1e-5)
    yield _case("add", "", dtype, x, normal(2, 300, dtype=dtype))
    yield _case("split", "", dtype, normal(1, 2, 30, dtype=dtype), 20)
    yield _case("join", "", dtype, normal(1, 2, 20, dtype=dtype), normal(1, 2, 10, dtype=dtype))
    yield _case("sigmoid_gate", "", dtype, x, normal(2, 300, dtype=dtype))
    yield _case("combine", "", mx.float32, normal(6, 300), normal(2, 3))
    sums, weights = np.array(normal(3, 300)), np.array(normal(4))
    terms_of_sums = normal(4, 300), np.array([2, 0, 2, 2]), weights
    yield Case("accumulate", "", lambda: (from_numpy(sums), *terms_of_sums))  # It may change `sums` in place.
    yield _case("top_positions", "", mx.float32, normal(3, 40).round(), [5, 39, 40], 7)
    if width := use.residual_width:
        terms = [normal(2, width, dtype=dtype) for _ in range(2)]
        mixing = AttentionResidualInputs(normal(2, 2, width, dtype=dtype), normal(width), normal(1, width) / width**0.5)
        yield _case("attention_residual", "", dtype, mixing.saved, terms[0], mixing.norm, mixing.proj, 1e-5)
        yield _case("residual_norm", "", dtype, terms, mixing, normal(width), 1e-5)
        one_token = mixing._replace(saved=mixing.saved[:, :1])
        yield _case("residual_norm", "", dtype, [term[:1] for term in terms], one_token, normal(width), 1e-5)
        yield _case("residual_norm", "", dtype, terms[:1], None, normal(width), 1e-5)


def matrix_cases(use: KernelUse) -> Iterator[Case]:
    """Yields the cases for multiplying and dequantizing the trunk's matrices."""
    samples = Samples()

    def matrix(encoding: Encoding) -> Any:
        return samples.matrix(encoding, 38, 256 if isinstance(encoding, Ggml) else 128)

    for encoding in dict.fromkeys(use.unpacked):
        if not isinstance(encoding, Symmetric):  # No kernel decodes this encoding.
            yield _case("unpack", encoding.name, mx.float32, matrix(encoding))
    for weights in map(matrix, use.trunk):
        for dtype in use.dtypes:
            for tokens in _TOKEN_COUNTS:
                x = samples.normal(tokens, weights.cols, dtype=dtype)
                yield _case("linear", weights.encoding.name, dtype, x, weights)
    if use.trunk:
        first, second = matrix(use.trunk[0]), matrix(use.trunk[0])
        x = samples.normal(3, first.cols, dtype=use.dtype)
        yield _case("linears", first.encoding.name, use.dtype, x, [first, second.take(slice(20))])
        yield _case("gated_linear", first.encoding.name, use.dtype, x, first, second, SITU)
    for weights in map(matrix, use.per_head):
        name, dtype = weights.encoding.name, use.dtype
        for tokens in _TOKEN_COUNTS:
            x = samples.normal(tokens, 2, weights.cols, dtype=dtype)
            yield _case("per_head", name, dtype, x, weights, range(3, 19), False)
        yield _case("per_head", name, dtype, samples.normal(2, 2, 16, dtype=dtype), weights, range(16), True)


def expert_cases(layout: ExpertLayout, use: KernelUse) -> Iterator[Case]:
    """Yields the cases for routed experts of one layout.

    If a segment of the expert cache exceeds 2 GiB, the experts are placed at its far end, but at most 4 GiB in. That
    catches an offset that overflows 32 bits.
    """
    samples = Samples()
    skip = min(use.segment_bytes // 4 * 4, 2**32) if use.segment_bytes > 2**31 else 0
    has_gguf_blocks = any(isinstance(encoding, Ggml) for encoding, _, _ in layout.matrices)
    width, inner = (256, 256) if has_gguf_blocks else (384, 128)
    small = replace(layout, width=width + layout.width % 32, inner=inner + layout.inner % 32)
    one_token = np.array([[1, 2, 0]])
    many_rows = np.array([[0, min(token, 2) + 1] for token in range(MATVEC_BATCH.vectors + 1)])
    for dtype in use.dtypes:
        yield Case("experts", layout.name, _without_last_job(samples.experts(small, SITU, one_token, skip, dtype)))
        yield Case("experts", layout.name, samples.experts(small, SITU, many_rows, skip, dtype))
    if use.unpacks_experts:
        routes = np.zeros((experts.MIN_UNPACKED_ROWS, 1), int)
        yield Case(
            "experts", layout.name, samples.experts(small, SITU, routes, skip), _tolerance(experts.UNPACKED_DTYPE)
        )


def _without_last_job(make: Arguments) -> Arguments:
    """Drops the last expert from the arguments, as if an earlier call had computed it. Its output row must survive."""

    def arguments() -> tuple[Any, ...]:
        *others, jobs = make()
        return *others, jobs[:-1]

    return arguments


def attention_cases(use: KernelUse) -> Iterator[Case]:
    """Yields the cases for ordinary attention, and for MLA or DeepSeek-V4's attention if the model caches latents."""
    samples = Samples()
    normal, dtype = samples.normal, use.dtype
    query_width, value_width = use.head_widths
    q, k = normal(1, 4, 9, query_width, dtype=dtype), normal(1, 2, 140, query_width, dtype=dtype)
    v = normal(1, 2, 140, value_width, dtype=dtype)
    yield _case("attention", "", dtype, q, k, v, query_width**-0.5, "causal")
    if use.latents is None:
        return
    rank, width = use.latents
    yield _case("latent_attention", "", mx.float32, normal(3, 2, width), normal(70, width), rank, 68, width**-0.5)
    if use.latent_cache is None:
        window = Window(normal(6, width), [range(3, 4), range(5), range(1, 6)])
        pages = [Dense(dtype).encode(normal(rows, width)) for rows in (8, 5)]
        for chosen in (None, mx.array([[0, 3, 9, 12]] * 3, mx.uint32)):
            past = Past(pages, [0, 10, 13], chosen)
            yield _case("window_attention", "", mx.float32, normal(3, 2, width), window, past, width**-0.5)
        return
    key_width = query_width - (width - rank)
    kv_b = samples.matrix(use.per_head[-1], 2 * (key_width + value_width), rank)
    projections = mla.Projections(kv_b, range(key_width), True, kv_b, range(key_width, key_width + value_width))
    sparse = mx.array([[0, 3, 9, 11, 12]] * 2, mx.uint32)
    for tokens, chosen in ((2, None), (2, sparse), (mla.MIN_EXPANDED_TOKENS, None)):
        page_rows = (8, 5) if tokens == 2 else (tokens,)
        pages = [use.latent_cache.encode(normal(rows, width)) for rows in page_rows]
        q = normal(tokens, 2, query_width, dtype=dtype)
        yield _case("mla", f"{tokens} tokens", dtype, q, pages, projections, chosen)
