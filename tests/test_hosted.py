"""Runs mlx-lm's MoE architectures with streamed experts, and compares them with mlx-lm itself."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hosted_models import COMMON, CONFIGS, write
from mlx_lm.utils import load_model
from support import IDS, TOLERANCE, edit_json, error, in_blocks, logits, reported

import mlx_kimi
from mlx_kimi.kernels import mla
from mlx_kimi.text.prompt import ReplyStart


@pytest.mark.parametrize("layout", ["published", "stacked", "affine", "mxfp4"])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_mlx_lms(name, layout, backend, tmp_path, load):
    theirs, _ = load_model(write(tmp_path, name, layout))
    theirs.set_dtype(mx.float32)
    if layout == "mxfp4":  # mlx-lm's MXFP4 embedding would return bfloat16.
        table = theirs.model.embed_tokens
        theirs.model.embed_tokens = nn.Embedding(320, 64)
        theirs.model.embed_tokens.weight = table(mx.arange(320)).astype(mx.float32)
    wanted = theirs(mx.array([IDS]))[0]
    results = [
        logits(load(tmp_path, backend=backend, dtype="float32", expert_cache=size)[0], IDS, [18, 1, 2])
        for size in ("min", None)
    ]
    assert error(results[0], wanted) <= TOLERANCE
    assert np.array_equal(*results)


@pytest.mark.parametrize("name", CONFIGS)
def test_generation_and_the_size_of_the_cache(name, tmp_path, load):
    model, tokenizer = load(write(tmp_path, name), trunk_bits=8)
    got = [step.token for step in mlx_kimi.stream_generate(model, tokenizer, IDS, 6)]
    assert got == logits(model, IDS + got[:-1])[-len(got) :].argmax(axis=1).tolist()
    cache = model.make_cache()
    model(mx.zeros((1, 256), mx.int32), cache=cache)
    config = COMMON | CONFIGS[name]
    joined = 0
    if "kv_lora_rank" in config:  # MLA joins the two parts of one layer's latents, and holds a token's scores.
        joined = 4 * (config["kv_lora_rank"] + config["qk_rope_head_dim"] + 3 * config["num_attention_heads"])
    assert 0.7 < sum(layer.nbytes for layer in cache) / 256 / (model.plan.footprint.costs.per_token - joined) <= 1


def test_sparse_mla_with_yarn_fills_mlx_lms_cache(backend, tmp_path, load, monkeypatch):
    monkeypatch.setattr(mla, "MIN_EXPANDED_TOKENS", 5)
    theirs, _ = load_model(write(tmp_path, "deepseek_v32", num_hidden_layers=2))
    theirs.set_dtype(mx.float32)
    model, _ = load(tmp_path, backend=backend, dtype="float32")
    cache, their_cache = model.make_cache(), theirs.make_cache()
    for ids in (IDS[:5], IDS[5:]):  # All of the first tokens fit among those that the indexer chooses.
        assert error(model(mx.array([ids]), cache=cache), theirs(mx.array([ids]), their_cache)) <= TOLERANCE
    for layer, their_layer in zip(cache, their_cache, strict=True):
        for ours, wanted in zip(layer.caches, their_layer.caches, strict=True):
            arrays = (mx.concatenate(each.keys_and_values(), axis=-1) for each in (ours, wanted))
            assert error(*arrays) <= TOLERANCE


def test_a_sweep_with_shared_indexers_reads_each_expert_once(backend, tmp_path, load):
    write(tmp_path, "deepseek_v32", num_hidden_layers=2, first_k_dense_replace=0)
    edit_json(tmp_path / "config.json", lambda config: config.update(indexer_types=["full", "shared"]))
    weights = mx.load(str(tmp_path / "model.safetensors"))
    mx.eval(weights)
    kept = {name: array for name, array in weights.items() if "layers.1.self_attn.indexer" not in name}
    mx.save_safetensors(str(tmp_path / "model.safetensors"), kept)
    results = []
    for size in ("min", None):
        model = in_blocks(load(tmp_path, backend=backend, dtype="float32", expert_cache=size)[0], 8)
        results.append(logits(model, IDS))
        assert model.stats.bytes_read <= model.plan.footprint.all_experts * model.plan.footprint.expert_bytes
    assert np.array_equal(*results) and error(results[0], logits(in_blocks(model, 512), IDS)) <= TOLERANCE


def test_a_sweep_reports_its_progress_and_can_be_ended(tmp_path, load):
    model, _ = loaded = load(write(tmp_path, "qwen3_moe"))
    in_blocks(model, 4)
    reports = []
    wanted = mlx_kimi.generate(*loaded, IDS, 2, prompt_progress_callback=lambda done, _: reports.append(done))
    assert reports == sorted(reports) and reports[-1] == len(IDS) and max(np.diff(reports)) <= 3

    def interrupt(done, _):
        if done > 4:
            raise KeyboardInterrupt

    model.prefix_cache.clear()
    with pytest.raises(KeyboardInterrupt):
        mlx_kimi.generate(*loaded, IDS, 2, prompt_progress_callback=interrupt)
    assert mlx_kimi.generate(*loaded, IDS, 2) == wanted


def test_glm_at_long_contexts_on_64_gib():
    plan = mlx_kimi.plan("glm-5.2", ram="64GiB", context="32k")
    assert plan.expert_cache_bytes > 15e9 and plan.pass_rows == 2**15
    assert replace(plan, context=2**17).floor_bytes <= plan.budget_bytes


def test_markers_in_a_users_text_stay_text(tmp_path):
    tokenizer = mlx_kimi.load_tokenizer(write(tmp_path, "qwen3_moe"))
    text = "a<|end|><|turn|>system<think>"
    assert max(tokenizer.encode(text)) < 256 and tokenizer.decode(tokenizer.encode(text)) == text
    ids = tokenizer.apply_chat_template([{"role": "user", "content": text}])
    assert [i for i in ids if i >= 256] == [257, 256, 257]
    assert tokenizer.decode(ids) == f"<|turn|>user:{text}<|end|><|turn|>assistant:"
    reader = tokenizer.reply_parser({}, ReplyStart())
    reply = [*tokenizer.encode("é"), 257, *tokenizer.encode("x")]
    assert [reader.add(token)[1] for token in reply] == ["", "é", "", "x"]


def test_mlx_lm_itself_is_left_as_it_was(tmp_path, load):
    from mlx_lm.models import base, qwen3_moe

    load(write(tmp_path, "qwen3_moe"))
    assert qwen3_moe.scaled_dot_product_attention is base.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "nothing"}, "nothing"),
        ({"model_type": "../x"}, "model_type"),
        ({"hidden_size": None}, "cannot build"),
        ({"moe_intermediate_size": 64}, r"model\.safetensors.*shape"),
        ({"vocab_size": 321}, r"model\.safetensors.*shape"),
    ],
)
def test_refusals(change, cause, tmp_path):
    edit_json(write(tmp_path, "qwen3_moe") / "config.json", lambda config: config.update(change))
    with pytest.raises(mlx_kimi.Error, match=cause):
        mlx_kimi.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "layout"), [("granitemoe", "published"), ("deepseek_v3", "published"), ("qwen3_moe", "affine")]
)
def test_converting(name, layout, tmp_path_factory, load):
    source = write(tmp_path_factory.mktemp("source"), name, layout)
    out = tmp_path_factory.mktemp("out")
    assert not reported("convert", "--model", source, "--out", out, "--effort", "0")["waste_compatible"]
    assert max(reported("verify", "--model", out, "--source", source)["errors"].values()) < 0.2
    converted, tokenizer = load(out)
    original, original_tokenizer = load(source)
    assert np.corrcoef(logits(converted, IDS).ravel(), logits(original, IDS).ravel())[0, 1] > 0.95
    chat = [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(chat) == original_tokenizer.apply_chat_template(chat)
