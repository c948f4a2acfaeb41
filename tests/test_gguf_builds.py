"""More of the GGUF builds that people have, each compared with another engine: see `scripts/peer_logits.py`."""

import re

import gguf
import granite_gguf
import mlx.core as mx
import numpy as np
import pytest
import synthetic_gguf
from hosted_models import write
from mlx_lm.models import deepseek_v41
from support import IDS, ROOT, TOLERANCE, error, logits, reported

import mlx_kimi
from mlx_kimi.configs.deepseek4 import DeepseekV4Config
from mlx_kimi.model.deepseek4 import rounding
from mlx_kimi.quants import GGML

PEERS = np.load(ROOT / "tests/data/peers.npz")


def test_every_type_that_the_gguf_package_decodes_is_read():
    decoded = {kind.name for kind in gguf.quants._type_traits}
    assert decoded - GGML.keys() <= {"BF16", "NVFP4"}  # llama-quantize does not write NVFP4.


def test_unsloths_own_types_are_refused_by_name(tmp_path):
    path = synthetic_gguf.write(tmp_path / "a.gguf", ("kimi-k3", {}, {"tensor": ("F32", (256,))}))
    path.write_bytes(re.sub(rb"(?s)(?<=tensor.{12})\0", bytes([66]), path.read_bytes(), count=1))
    with pytest.raises(mlx_kimi.UnsupportedError, match=r"IQ1_XXXS.*Unsloth.*UD-IQ1_S"):
        mlx_kimi.load(path)


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek2"])
def test_logits_are_those_of_llama_cpp(name, tmp_path, load):
    model, tokenizer = load(synthetic_gguf.write(tmp_path / "a.gguf", getattr(synthetic_gguf, name)()), dtype="float32")
    assert error(logits(model, tokenizer.encode(str(PEERS["text"])), [30, 1, 30])[-1], PEERS[name]) < TOLERANCE


def test_kimi_k2_stops_at_the_end_of_its_turn(tmp_path):
    architecture, keys, table = synthetic_gguf.deepseek2()
    tokens = list(keys["tokenizer.ggml.tokens"])
    tokens[265] = "<|im_end|>"
    path = synthetic_gguf.write(tmp_path / "a.gguf", (architecture, keys | {"tokenizer.ggml.tokens": tokens}, table))
    assert mlx_kimi.load_tokenizer(path).eos_token_ids == {261, 265}


def test_deepseek2_with_kv_b_whole(tmp_path, load, monkeypatch):
    architecture, keys, table = model = synthetic_gguf.deepseek2()
    wanted = logits(load(synthetic_gguf.write(tmp_path / "halves.gguf", model), dtype="float32")[0], IDS)
    stored = synthetic_gguf.weights(table)
    for block in ("blk.0.", "blk.1.", "blk.2."):
        halves = stored[block + "attn_k_b.weight"].swapaxes(1, 2), stored[block + "attn_v_b.weight"]
        stored[block + "attn_kv_b.weight"] = np.concatenate(halves, axis=1).reshape(-1, 64)
    monkeypatch.setattr(synthetic_gguf, "data", lambda name, *_: stored[name])
    for name, left_out in (("both", "^$"), ("whole", "attn_[kv]_b")):
        table = {name: ("F32", array.shape) for name, array in stored.items() if not re.search(left_out, name)}
        path = synthetic_gguf.write(tmp_path / f"{name}.gguf", (architecture, keys, table))
        assert error(logits(load(path, dtype="float32")[0], IDS), wanted) < TOLERANCE


def test_granite_gives_the_logits_of_its_release(tmp_path, tmp_path_factory, load):
    def in_float16(weights):
        return {name: array.astype(mx.float16) for name, array in weights.items()}

    release = write(tmp_path, "granitemoe", rewrite=in_float16, attention_bias=False, tie_word_embeddings=True)
    path = granite_gguf.write(release, tmp_path_factory.mktemp("gguf") / "a.gguf")
    wanted = logits(load(release, dtype="float32")[0], IDS)
    assert error(logits(load(path, dtype="float32")[0], IDS), wanted) < TOLERANCE
    reported("convert", "--model", path, "--out", path.parent / "trunk", "--trunk-only", "--trunk-bits", "8")
    saved, at_load = (logits(load(each, trunk_bits=8)[0], IDS) for each in (path.parent / "trunk", release))
    assert error(saved, at_load) < 1e-3


def community_name(name):
    for old, new in (
        ("attn_kv.", "attn_kv_latent."),
        ("attn_compressor_", "attn_compress_"),
        ("output_hc_", "hc_head_"),
    ):
        name = name.replace(old, new)
    name = name.replace("indexer_compressor_", "indexer.compress_").replace("exp_probs_b.bias", "exp_probs_b")
    return name.removesuffix(".weight") if re.search("hc_|sinks|_ape|tid2eid", name) else name


def test_deepseek4s_other_dialects(tmp_path, load, monkeypatch):
    architecture, keys, table = model = synthetic_gguf.deepseek4()
    wanted = logits(load(synthetic_gguf.write(tmp_path / "plain.gguf", model))[0], IDS)
    table |= {name.replace("blk.2", "blk.4"): value for name, value in table.items() if name.startswith("blk.2.")}
    table["blk.4.nextn.eh_proj.weight"] = "F16", (256, 512)
    stored = {community_name(name): synthetic_gguf.data(name, *value) for name, value in table.items()}
    monkeypatch.setattr(synthetic_gguf, "data", lambda name, *_: stored[name])
    table = {community_name(name): value for name, value in table.items()}
    keys = {key: value for key, value in keys.items() if not re.search(r"hash_layer|connection\.count|\.output_", key)}
    keys |= {"block_count": 5, "nextn_predict_layers": 1}
    path = synthetic_gguf.write(tmp_path / "other.gguf", (architecture, keys, table))
    assert np.array_equal(logits(load(path)[0], IDS), wanted)
    path = synthetic_gguf.write(tmp_path / "uncounted.gguf", (architecture, keys | {"block_count": 4}, table))
    assert np.array_equal(logits(load(path)[0], IDS), wanted)
    split = {name.replace("blk.4.nextn", "mtp.0"): value for name, value in table.items()}
    with pytest.raises(mlx_kimi.Error, match="rest of that drafting block"):
        load(synthetic_gguf.write(tmp_path / "split.gguf", (architecture, keys, split), sparse=True))
    del keys["attention.sliding_window"]
    with pytest.raises(mlx_kimi.CheckpointError, match=r"lacks the key deepseek4.attention.sliding_window. Its conv"):
        load(synthetic_gguf.write(tmp_path / "lacking.gguf", (architecture, keys, table), sparse=True))


def test_the_rounding_is_that_of_mlx_lms_deepseek_v41():
    random = np.random.default_rng(0)
    x = random.standard_normal((200, 144)) * 10.0 ** random.uniform(-7, 3, (200, 1))
    x[:50] = random.integers(-1024, 1024, (50, 144)) / 64  # These have many ties.
    x[0] = 0
    x = mx.array(x, mx.float32)
    wanted = mx.concatenate([deepseek_v41._fake_quant_fp8(x[:, :128], 64), x[:, 128:]], axis=1)
    assert mx.array_equal(rounding.round_kv(x, 16), wanted)
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)], np.float32)
    x = x[:50, :64]  # Their sums are exact in any order.
    assert mx.array_equal(
        rounding.round_for_indexer(x), deepseek_v41._fake_quant_fp4(x @ mx.array(signs / 8), block_size=32)
    )


def test_deepseek4_rounds_as_gmlx_does(tmp_path, load, monkeypatch):
    """A value that is nearly halfway may round the other way on another processor, so this compares medians."""
    path = synthetic_gguf.write(tmp_path / "a.gguf", synthetic_gguf.deepseek4(128, 80))

    def median_difference():
        got = logits(load(path, dtype="float32")[0], PEERS["ids"].tolist(), [3, 1, 130, 1])[:, ::8]
        return np.median(np.abs(got - PEERS["deepseek4"]))

    with_rounding = median_difference()
    monkeypatch.setattr(DeepseekV4Config, "rounds_activations", False)
    assert with_rounding < median_difference() / 20


def test_deepseek4s_state_from_before_the_rounding_is_computed_again(tmp_path, load, monkeypatch):
    path = synthetic_gguf.write(tmp_path / "a.gguf", synthetic_gguf.deepseek4(128, 80))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(DeepseekV4Config, "rounds_activations", False)
        mlx_kimi.generate(*load(path), IDS, 1, prompt_cache_file=tmp_path / "state")
    with pytest.warns(UserWarning, match="other arithmetic"):
        (step,) = mlx_kimi.stream_generate(*load(path), IDS, 1, prompt_cache_file=tmp_path / "state")
    assert step.cached_tokens == 0
