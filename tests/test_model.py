"""Compares whole models with the float64 reference implementation in `reference.py`."""

import mlx.core as mx
import numpy as np
import pytest
import reference
from support import IDS, MODELS, TOLERANCE, edit_json, error, logits

import mlx_kimi
from mlx_kimi.checkpoint import files, trunk
from mlx_kimi.model import latent_cache
from mlx_kimi.model.layers import Linear


@pytest.mark.parametrize("name", MODELS)
def test_logits(name, backend, tiny, load):
    wanted = reference.logits(*reference.read(tiny(name)), IDS)
    model, _ = load(tiny(name), backend=backend, dtype="float32")
    assert model.backend == backend
    for chunks in ([21], [2, 1, 1, 17]):
        assert error(logits(model, IDS, chunks), wanted) <= TOLERANCE


def test_attention_across_pages(backend, tiny, load, monkeypatch):
    monkeypatch.setattr(latent_cache, "PAGE", 256)
    ids = np.random.default_rng(2).integers(0, 256, 530).tolist()
    wanted = reference.logits(*reference.read(tiny("linear")), ids)
    model, _ = load(tiny("linear"), backend=backend)
    assert error(logits(model, ids, [3, 252, 1, 1, 250, 23]), wanted) <= TOLERANCE


@pytest.mark.parametrize("bits", [8, 6, 5, 4])
def test_a_trunk_quantized_at_load(bits, backend, tiny, load):
    """The model computes exactly with its quantized weights, and those are as near the source as their bits allow."""
    config, weights = reference.read(tiny("k3"))
    model, _ = load(tiny("k3"), backend=backend, trunk_bits=bits)
    linears = {f"{path}.weight": layer for path, layer in model.network.named_modules() if isinstance(layer, Linear)}
    held = {name: np.array(module.matrix.decode(), float) for name, module in linears.items()}
    for name, module in linears.items():
        layer_bits = 8 if name.endswith(("lm_head.weight", "gate.weight")) else bits
        if bits == 4 and name.endswith(("lm_head.weight", "kv_a_proj_with_mqa.weight", "kv_b_proj.weight")):
            layer_bits = 6
        assert module.encoding.bits == layer_bits
        assert 0 < error(held[name], weights[name]) <= 2.2 / (2**layer_bits - 1)
    assert error(logits(model, IDS, [20, 1]), reference.logits(config, weights | held, IDS)) <= TOLERANCE


@pytest.mark.parametrize(("bits", "share", "bound"), [(8, 0.3, 1e-2), (16, 0.5, 1e-3)])
def test_a_low_precision_latent_cache(bits, share, bound, backend, tiny, load, monkeypatch):
    monkeypatch.setattr(latent_cache, "PAGE", 256)
    ids = np.random.default_rng(3).integers(0, 256, 270).tolist()
    full, _ = load(tiny("linear"), backend=backend, kv_bits=None, context=512)
    small, _ = load(tiny("linear"), backend=backend, kv_bits=bits, context=512)
    got = logits(small, ids, [250, 1, 19])
    assert TOLERANCE < np.median([error(*rows) for rows in zip(got, logits(full, ids), strict=True)]) < bound
    cache = small.make_cache()
    sizes = []
    for _ in range(2):  # The cache grows as it is used, up to the size in the plan.
        small(mx.array([ids[:200]]), cache=cache)
        sizes.append(sum(part.nbytes for page in cache[1].state for part in page))
    assert 2 * sizes[0] == sizes[1] == small.plan.lines["latent cache"] <= share * full.plan.lines["latent cache"]


def test_a_trunk_read_in_pieces_and_quantized_in_blocks(tiny, load, monkeypatch):
    wanted = [logits(load(tiny("k3"), trunk_bits=bits)[0], IDS) for bits in ("stored", 5)]
    monkeypatch.setattr(files, "MAX_READ_BYTES", 5000)
    monkeypatch.setattr(trunk, "BLOCK_WEIGHTS", 3000)
    assert np.array_equal([logits(load(tiny("k3"), trunk_bits=bits)[0], IDS) for bits in ("stored", 5)], wanted)


def test_a_low_bit_trunk_is_not_dequantized_or_requantized(tiny, load):
    stored, at_4_bits = (
        load(tiny("linear-vq2r"), trunk_bits=bits)[0].network.model.layers[0].mlp.up_proj for bits in ("stored", 4)
    )
    assert stored.encoding == at_4_bits.encoding
    assert mx.array_equal(stored.weight, at_4_bits.weight)


@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 5e-2), ("float16", 1e-2)])
def test_sixteen_bit_activations(dtype, bound, backend, tiny, load):
    wanted = reference.logits(*reference.read(tiny("k3-vq3r")), IDS)
    model, _ = load(tiny("k3-vq3r"), backend=backend, dtype=dtype)
    assert model(mx.array([IDS[:2]])).dtype == getattr(mx, dtype)
    by_row = [error(*rows) for rows in zip(logits(model, IDS, [19, 1]), wanted, strict=True)]
    assert TOLERANCE < np.median(by_row) < bound  # the median, since rounding can change a token's experts


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mla_use_nope", False),
        ("hidden_act", "gelu"),
        ("num_expert_group", 8),
        ("moe_router_activation_func", "softmax"),
        ("tie_word_embeddings", True),
        ("num_nextn_predict_layers", 1),
        ("rope_scaling", {"factor": 2}),
        ("dsa_config", "on"),
        ("num_key_value_heads", 1),
        ("hidden_size", "128"),
        ("num_hidden_layers", 5),
        ("num_experts_per_token", 13),
        ("kv_lora_rank", None),
    ],
)
def test_a_config_that_we_do_not_compute_is_refused_by_name(key, value, scratch_copy):
    folder = scratch_copy("k3")
    edit_json(folder / "config.json", lambda config: config["text_config"].update({key: value}))
    with pytest.raises(mlx_kimi.Error, match=key):
        mlx_kimi.load(folder)


def test_tensors_that_the_config_does_not_use_are_refused(scratch_copy):
    folder = scratch_copy("k3")
    edit_json(folder / "config.json", lambda config: config["text_config"].pop("mla_use_output_gate"))
    with pytest.raises(mlx_kimi.UnsupportedError, match=r"layers\.2\.self_attn\.g_proj"):
        mlx_kimi.load(folder)


@pytest.mark.parametrize("ids", [[1, 2], [[1], [2]], [[576]], [[-1]], [[0.5]], [[]]])
def test_bad_ids(ids, tiny, load):
    with pytest.raises(mlx_kimi.InputError):
        load(tiny("k3"))[0](mx.array(ids))
