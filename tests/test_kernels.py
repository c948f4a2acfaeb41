"""Each fast implementation against its reference implementation, and the self-check."""

import mlx.core as mx
import numpy as np
import pytest
from support import IDS, ON_A_MAC, TOLERANCE, error, logits

from mlx_kimi import kernels
from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import check, kda, native
from mlx_kimi.kernels.cases import KernelUse, attention_cases, conversion_cases, model_cases
from mlx_kimi.kernels.samples import SITU, Samples
from mlx_kimi.quants import GGML, VQ, Affine, Dense, ExpertLayout, Mxfp4, Mxfp8, Nvfp4

BOUND = 1e-5
TRUNK = [
    Dense(mx.bfloat16),
    Dense(mx.float16),
    Dense(mx.float32),
    Affine(4, 128, centered=True),
    Affine(4, 32),
]
TRUNK += [Affine(8, 128, centered=True), Affine(8, 64, mx.bfloat16), Affine(3, 128, centered=True)]
TRUNK += [Affine(2, 64), Affine(5, 128), Affine(6, 32, mx.float32), Mxfp4(), Mxfp8(), Nvfp4()]
EXPERTS = [
    VQ(),
    VQ(2),
    VQ(4, 64, 6),
    VQ(6),
    Mxfp4(),
    Dense(mx.bfloat16),
    Dense(mx.float32),
    Affine(4, 64),
    Affine(6, 32),
]


def named(encoding):
    return encoding.name


@pytest.fixture(params=[*native.VARIANTS, "metal"])
def fast(request):
    if request.param == "metal":
        request.getfixturevalue("metal")
        return kernels.metal_kernels()
    if request.param not in native.variants():
        pytest.skip(f"no {request.param} here")
    return kernels.cpu_kernels(request.param)


def deviation(fast, operation, arguments):
    """Returns the relative error of the fast implementation itself, bypassing the fallback to the reference."""
    implementation = fast.fast.get(operation, getattr(fast, operation))
    return check.relative_error(implementation, getattr(kernels.reference_kernels(), operation), arguments)


def difference(fast, operation, *arguments):
    return deviation(fast, operation, lambda: arguments)


def test_every_case_of_the_self_check(fast):
    use = KernelUse(
        trunk=TRUNK,
        unpacked=TRUNK,
        per_head=TRUNK[::3] if fast.backend == "metal" else TRUNK,
        experts=[ExpertLayout.uniform(0, 0, encoding) for encoding in EXPERTS],
        kda=(1, 128, 4),
        head_widths=(192, 128),
        latents=(512, 576),
        latent_cache=Affine(8, 64),
        router=(300, 5),
        residual_width=300,
    )
    cases = [*model_cases(use), *attention_cases(KernelUse(latents=(32, 32))), *conversion_cases([], [(1, 1), (3, 4)])]
    assert {case.operation for case in cases} == set(kernels.OPERATIONS)
    for operation, description, arguments, _ in cases:
        assert deviation(fast, operation, arguments) <= BOUND, (operation, description)


@pytest.mark.parametrize("encoding", [*TRUNK, VQ(), VQ(4, 64, 6)], ids=named)
def test_products_with_tails(fast, encoding):
    """The rows end within a tile. The columns end within a chunk and, if the encoding allows, within a span."""
    samples = Samples()
    cols = 1160 if isinstance(encoding, Dense | VQ) else 1152
    matrix = samples.matrix(encoding, 131, cols)
    assert difference(fast, "unpack", matrix) <= 1e-6
    for tokens in (1, 2, 13, 67):
        x = samples.normal(tokens, cols)
        assert error(fast.linear(x, matrix), np.array(x, float) @ np.array(matrix.decode(), float).T) <= BOUND


@pytest.mark.parametrize("encoding", EXPERTS, ids=named)
def test_experts_with_tails(fast, encoding):
    layout = ExpertLayout.uniform(*((584, 72) if isinstance(encoding, VQ | Dense) else (576, 192)), encoding)
    counts = [1, 2, 3, 4, 8, 9, 16, 17]
    for routes in (np.array([[2, 0, 1]]), np.arange(len(counts)).repeat(counts)[:, None]):
        assert deviation(fast, "experts", Samples().experts(layout, Activation(), routes)) <= BOUND


@pytest.mark.parametrize("encoding", [VQ(), Mxfp4()], ids=named)
def test_experts_beyond_4_gib(fast, encoding):
    routes = np.array([[0, min(token, 1) + 1] for token in range(17)])
    arguments = Samples().experts(ExpertLayout.uniform(128, 64, encoding), SITU, routes, skip=2**32 + 4096)
    assert deviation(fast, "experts", arguments) <= BOUND


def test_an_experts_bits_do_not_depend_on_the_other_experts_in_the_call(fast):
    for routes in (np.array([[0, 1, 2, 3]]), np.array([[0, 1], [0, 2], [0, 3], [0, 1], [0, 4]])):
        make = Samples().experts(ExpertLayout.uniform(128, 128, VQ()), SITU, routes)
        together = fast.experts(*make())
        separately, *arguments, jobs = make()
        for job in reversed(jobs):
            separately = fast.experts(separately, *arguments, [job])
        assert mx.array_equal(together, separately)


@pytest.mark.parametrize("encoding", [VQ(), Affine(4, 128, centered=True), Affine(4, 128)], ids=named)
def test_integer_products_with_extreme_inputs(fast, encoding):
    samples = Samples()
    matrix, x = samples.matrix(encoding, 64, 1024), np.array(samples.normal(1, 1024))
    for scaled in (x**7, np.ones_like(x), x * 1e-12, x * 1e12, np.where(np.arange(1024) < 64, x, 0)):
        assert difference(fast, "linear", mx.array(scaled), matrix) <= BOUND
    x[0, 5] = np.nan
    assert mx.isnan(fast.linear(mx.array(x), matrix)).all()


@pytest.mark.parametrize("lower_bound", [-5.0, None])
@pytest.mark.parametrize(("tokens", "heads", "dim"), [(1, 3, 128), (2, 8, 32), (37, 2, 128), (5, 1, 48)])
def test_kda(fast, tokens, heads, dim, lower_bound):
    assert difference(fast, "kda", *Samples().kda(tokens, heads, dim, lower_bound)) <= BOUND


@pytest.mark.parametrize("strength", [0.01, 5.0, 300.0])
def test_kda_in_chunks_is_the_recurrence(strength):
    normal = Samples().normal
    q, k, v, state = normal(2, 16, 8), normal(2, 16, 8) / 3, normal(2, 16, 8), normal(2, 8, 8)
    sequences = q, k, v, -strength * mx.abs(normal(2, 16, 8)) ** 3, mx.sigmoid(normal(2, 16, 1))
    out, after = kda.chunk(state, *sequences)
    for t in range(16):
        wanted, state = kda.step(state, *(s[:, t : t + 1] for s in sequences))
        assert error(out[:, t : t + 1], wanted) <= BOUND
    assert error(after, state) <= BOUND


@pytest.mark.parametrize("encoding", [Dense(mx.bfloat16), Affine(4, 64), Mxfp4(), VQ()], ids=named)
def test_the_reference_product_in_blocks(encoding, monkeypatch):
    monkeypatch.setattr(kernels.linear, "BLOCK_WEIGHTS", 1000)
    monkeypatch.setattr(kernels.linear, "MAX_REFERENCE_PRODUCTS", 3000)
    matrix, x = Samples().matrix(encoding, 50, 128), Samples().normal(3, 128)
    assert error(kernels.linear.reference(x, matrix), np.array(x, float) @ np.array(matrix.decode(), float).T) <= BOUND


def test_activation_is_precise_at_every_size(fast):
    sizes = mx.array(np.float32(10) ** np.arange(-6, 4, dtype=np.float32)[:, None])
    gate, up = (sizes * Samples(seed).normal(10, 64) for seed in (0, 1))
    a, b = np.array(gate, float), np.array(up, float)
    wanted = 4 * np.tanh(a / 4) * (0.5 + 0.5 * np.tanh(a / 2)) * 25 * np.tanh(b / 25)
    assert max(error(*rows) for rows in zip(np.array(fast.activate(gate, up, SITU)), wanted, strict=True)) <= 1e-6


@pytest.mark.parametrize("mask", ["causal", None, "array"])
def test_attention_in_blocks(fast, mask, monkeypatch):
    monkeypatch.setattr(kernels.attention, "BLOCK_SCORES", 20000)
    monkeypatch.setattr(kernels.attention, "MAX_PRODUCTS_PER_CALL", 1)
    normal = Samples().normal
    q, k, v = normal(1, 4, 70, 32), normal(1, 2, 400, 32)[:, :, :300], normal(1, 2, 400, 16)[:, :, :300]
    mask = normal(70, 300) > -1 if mask == "array" else mask
    wanted = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.5, mask=mask)
    assert error(fast.attention(q, k, v, 0.5, mask), wanted) <= BOUND


@pytest.mark.skipif(ON_A_MAC, reason="the C kernels are built on Linux only")
def test_a_wrong_c_kernel_is_named_and_replaced(tiny, load, monkeypatch):
    wanted = logits(load(tiny("k3"), backend="ops")[0], IDS)
    monkeypatch.setattr(kernels.attention_residual, "cpu", lambda library, saved, current, *_: current)
    with pytest.warns(UserWarning, match="cpu kernel attention_residual disagrees"):
        model, _ = load(tiny("k3"))
    assert error(logits(model, IDS), wanted) <= TOLERANCE


@pytest.mark.skipif(ON_A_MAC, reason="a Mac has Metal")
def test_without_c_kernels(tiny, load, monkeypatch):
    monkeypatch.setattr(native, "shared_object", lambda: None)
    with pytest.warns(UserWarning, match="slower"):
        assert load(tiny("k3"))[0].backend == "ops"
    for backend, cause in (("cpu", "C compiler"), ("metal", "Mac")):
        with pytest.raises(kernels.UnsupportedError, match=cause):
            load(tiny("k3"), backend=backend)


@pytest.mark.parametrize(("count", "beam"), [(1, 1), (259, 1), (259, 3), (37, 16), (19, 32)])
def test_search(fast, count, beam):
    assert difference(fast, "search", *Samples().search(count, beam)) == 0


@pytest.mark.parametrize("name", GGML)
def test_ggufs_blocks(fast, name):
    """The rows end within a tile. Encodings with small blocks also get a width that is not a multiple of 256."""
    samples, encoding = Samples(), GGML[name]
    for cols in {768, 9 * encoding.block}:
        matrix = samples.matrix(encoding, 131, cols)
        assert max(difference(fast, "linear", samples.normal(tokens, cols), matrix) for tokens in (1, 9, 17)) < BOUND
    layout = ExpertLayout(512, 256, encoding, GGML["Q2_K"], encoding)
    assert deviation(fast, "experts", samples.experts(layout, Activation(limit=1.0), np.array([[2, 0, 1]]))) < BOUND
    if fast.backend == "cpu":
        rounding = kernels.cpu_kernels(fast.add.args[0].variant, exact=False)
        assert deviation(rounding, "experts", samples.experts(layout, SITU, np.array([[2, 0, 1]]))) < 3e-4


def test_the_router_breaks_a_tie_for_the_lower_numbered_expert(fast):
    logits = np.zeros((2, 896), np.float32)
    logits[0, 700] = 1
    logits[1] = np.arange(896) // 3 / 100
    chosen, _ = fast.route(mx.array(logits), mx.zeros(896), 4, True, 1.0)
    assert chosen.tolist() == [[700, 0, 1, 2], [894, 895, 891, 892]]


def test_strided_inputs_and_weights_are_read_as_such(fast):
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((1, 64), np.float32), random.standard_normal((32, 24), np.float32)
    matrix = Dense(mx.float32).encode(mx.array(weights).T)
    assert np.allclose(fast.linear(mx.array(x)[:, ::2], matrix), x[:, ::2] @ weights, atol=1e-5)
