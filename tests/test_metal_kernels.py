"""Features that only the Metal kernels have (designs, tiles and fused operations), checked against NumPy or MLX."""

import mlx.core as mx
import numpy as np
import pytest
from support import error

from mlx_kimi import kernels
from mlx_kimi.kernels import check, experts, latent_attention, mla
from mlx_kimi.kernels.cases import KernelUse, model_cases
from mlx_kimi.kernels.samples import SITU, Samples
from mlx_kimi.kernels.tuning import Designs
from mlx_kimi.quants import GGML, VQ, Affine, Dense, ExpertLayout, Mxfp4

pytestmark = pytest.mark.usefixtures("metal")
BOUND = 1e-5


def as_float64(array):
    return np.array(array.astype(mx.float32), float)


def softmax_average(scores, values):
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True) @ values


@pytest.mark.parametrize(("width", "inner"), [(96, 160), (4128, 64)])
def test_the_table_design(width, inner):
    """One shape has fewer steps than splits, and the other has more rows than one threadgroup computes."""
    arguments = Samples().experts(ExpertLayout.uniform(width, inner, VQ()), SITU, np.array([[2, 0, 1]]))
    assert check.relative_error(Designs("table").implementation, experts.reference, arguments) < BOUND


@pytest.mark.parametrize("designs", [Designs(), Designs("table", "unpack")], ids=str)
@pytest.mark.parametrize("counts", [None, [1, 2, 16, 17, 70, 130]], ids=["one token", "a prompt"])
def test_bits_depend_on_neither_batch_size_nor_the_other_experts(counts, designs, monkeypatch):
    routes = np.array([[3, 1, 0, 2]]) if counts is None else np.arange(len(counts)).repeat(counts)[:, None]
    make = Samples().experts(ExpertLayout.uniform(64, 64, VQ()), SITU, routes)
    together = designs.implementation(*make())
    separately, *arguments, jobs = make()
    monkeypatch.setattr(experts, "MAX_DISPATCH_ROWS", 64)
    for job in reversed(jobs):
        separately = designs.implementation(separately, *arguments, [job])
    assert mx.array_equal(together, separately)


def test_only_experts_with_many_rows_are_unpacked_and_rounded():
    routes = np.arange(2).repeat([experts.MIN_UNPACKED_ROWS - 1, experts.MIN_UNPACKED_ROWS])[:, None]
    make = Samples().experts(ExpertLayout.uniform(64, 32, Mxfp4()), SITU, routes)
    got, wanted = as_float64(Designs(prefill="unpack").implementation(*make())), as_float64(experts.reference(*make()))
    few, many = routes[:, 0] == 0, routes[:, 0] == 1
    assert error(got[few], wanted[few]) < BOUND < error(got[many], wanted[many]) < 2e-2


def test_a_prompts_outputs_are_not_copied_while_the_gpu_is_behind(monkeypatch):
    """A slow product stands in for the GPU. MLX's CPU back end holds on to arrays as Metal's does."""
    monkeypatch.setattr(experts, "MAX_DISPATCH_ROWS", 2048)
    monkeypatch.setattr(experts, "grouped_outputs", lambda x, **_: x @ mx.ones((256, 256)))
    routes = np.tile(np.arange(8), (2048, 1))
    out, *arguments = Samples().experts(ExpertLayout.uniform(256, 32, Mxfp4()), SITU, routes)()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(experts.metal(out, *arguments))
    assert mx.get_peak_memory() - before < 2.5 * out.nbytes  # the inputs and outputs of all batches, at the worst


def test_an_expert_that_a_token_chooses_twice():
    arguments = Samples().experts(ExpertLayout.uniform(64, 64, VQ()), SITU, np.array([[1, 0, 1]]))
    assert check.relative_error(experts.metal, experts.reference, arguments) < BOUND


@pytest.mark.parametrize("tokens", [1, 5])
def test_projections_that_share_a_dispatch(tokens):
    samples, affine = Samples(), Affine(4, 128, centered=True)
    shapes = [(affine, 40), (Dense(mx.bfloat16), 9), (affine, 1), (affine, 130), (Dense(mx.bfloat16), 3)]
    x, matrices = samples.normal(tokens, 128), [samples.matrix(encoding, rows, 128) for encoding, rows in shapes]
    for got, matrix in zip(kernels.metal_kernels().linears(x, matrices), matrices, strict=True):
        assert error(got, as_float64(x) @ as_float64(matrix.decode()).T) < BOUND


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_sixteen_bit_results_are_rounded_once(dtype):
    samples = Samples()
    x, matrix = samples.normal(3, 128, dtype=dtype), samples.matrix(Affine(4, 128, centered=True), 200, 128)
    linear = kernels.metal_kernels().linear
    assert mx.array_equal(linear(x, matrix), linear(x.astype(mx.float32), matrix).astype(dtype))


def test_the_self_checks_cases_in_bfloat16():
    affine, fast = Affine(4, 128, centered=True), kernels.metal_kernels()
    use = KernelUse(mx.bfloat16, [affine], per_head=[affine], kda=(2, 64, 4), residual_width=128)
    assert [case.operation for case in model_cases(use) if check.find_fault(getattr(fast, case.operation), case)] == []


@pytest.mark.parametrize(("count", "top_k"), [(4, 4), (896, 16), (300, 32), (33, 1)])
def test_routes_with_ties_and_nans(count, top_k):
    logits = np.random.default_rng(0).integers(-3, 3, (3, count)).astype(np.float32)
    logits[1, ::2], logits[2] = np.nan, 1.0
    chosen, _ = kernels.metal_kernels().route(mx.array(logits), mx.zeros(count), top_k, True, 1.0)
    assert np.array_equal(chosen, np.argsort(-logits, axis=1, kind="stable")[:, :top_k])


@pytest.mark.parametrize(
    "encoding", [Dense(mx.float32), Dense(mx.float16), Affine(8, 32)], ids=lambda encoding: encoding.name
)
@pytest.mark.parametrize("sparse", [False, True])
def test_attention_across_more_pages_than_a_dispatch_binds(encoding, sparse):
    samples = Samples()
    tokens, heads, width, rank, positions = 3, 9, 160, 128, 8 * 13 + 5
    pages = [encoding.encode(samples.normal(rows, width)) for rows in [*[8] * 13, 5]]
    q, latents = 3 * samples.normal(tokens, heads, width), np.concatenate([as_float64(page.decode()) for page in pages])
    seen = np.arange(positions) <= np.arange(positions - tokens, positions)[:, None]
    chosen = np.array([[0, 50, 51, 100, 106, 107, 108]] * tokens, np.uint32)
    if sparse:
        seen &= np.isin(np.arange(positions), chosen)
    scores = np.where(seen[:, None], as_float64(q) @ latents.T * 0.1, -np.inf)
    visible = positions - tokens + 1
    out, log_sums = latent_attention.over_pages(q, q, pages, rank, visible, 0.1, mx.array(chosen) if sparse else None)
    assert error(out, softmax_average(scores, latents[:, :rank])) < BOUND
    assert error(log_sums, np.log(np.exp(scores).sum(axis=-1, keepdims=True))) < BOUND


@pytest.mark.parametrize("tokens", [70, mla.MIN_EXPANDED_TOKENS], ids=["absorbed", "expanded"])
@pytest.mark.parametrize("split", [False, True], ids=["kv_b_proj", "k_b_proj and v_b_proj"])
def test_latent_attention_is_attention(tokens, split, monkeypatch):
    monkeypatch.setattr(mla, "GROUP_KEY_BYTES", 2 * 4 * 300 * 64)  # two heads, and then one
    monkeypatch.setattr(mla, "MAX_DISPATCH_SCORES", 100 * 300)  # two blocks of queries
    samples = Samples()
    heads, rank, nope, rope, values = 3, 32, 32, 32, 16
    encoding, cache = Affine(4, 32), Affine(8, 32)
    pages = [cache.encode(samples.normal(rows, rank + rope)) for rows in (256, 44)]
    if split:
        keys, both = samples.matrix(encoding, heads * rank, nope), samples.matrix(encoding, heads * values, rank)
        projections = mla.Projections(keys, range(rank), False, both, range(values))
        key_weights = as_float64(keys.decode()).reshape(heads, rank, nope)
    else:
        both = samples.matrix(encoding, heads * (nope + values), rank)
        projections = mla.Projections(both, range(nope), True, both, range(nope, nope + values))
        key_weights = as_float64(both.decode()).reshape(heads, -1, rank)[:, :nope].swapaxes(1, 2)
    value_weights = as_float64(both.decode()).reshape(heads, -1, rank)[:, -values:].swapaxes(1, 2)
    q, latents = (
        samples.normal(tokens, heads, nope + rope),
        np.concatenate([as_float64(page.decode()) for page in pages]),
    )

    by_head = as_float64(q).swapaxes(0, 1)
    scores = by_head[..., :nope] @ (latents[:, :rank] @ key_weights).swapaxes(1, 2)
    scores = (scores + by_head[..., nope:] @ latents[:, rank:].T) / (nope + rope) ** 0.5
    scores = np.where(np.arange(300) <= np.arange(300 - tokens, 300)[:, None], scores, -np.inf)
    wanted = softmax_average(scores, latents[:, :rank] @ value_weights).swapaxes(0, 1)
    fast, calls = kernels.metal_kernels(), []
    attention = fast.attention
    fast.attention = lambda *arguments: calls.append(1) or attention(*arguments)
    assert error(fast.mla(q, pages, projections, None), wanted) < BOUND
    assert len(calls) == (2 * 2 if tokens == mla.MIN_EXPANDED_TOKENS else 0)


def test_per_head_products_with_a_k_quant():
    samples = Samples()
    matrix, fast = samples.matrix(GGML["Q6_K"], 3 * 20, 512), kernels.metal_kernels()
    weights = as_float64(matrix.decode()).reshape(3, 20, 512)[:, 2:15]
    x, y = samples.normal(2, 3, 512), samples.normal(2, 3, 13)
    assert (
        error(fast.per_head(x, matrix, range(2, 15), False), np.einsum("thc,hrc->thr", as_float64(x), weights)) < BOUND
    )
    assert (
        error(fast.per_head(y, matrix, range(2, 15), True), np.einsum("thr,hrc->thc", as_float64(y), weights)) < BOUND
    )
