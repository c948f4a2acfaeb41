"""Compares K3.1, GLM-5.2 and DeepSeek-V4 each with an independent computation."""

import mlx.core as mx
import numpy as np
import pytest
import reference
import synthetic
import synthetic_gguf
from gguf_models import MODELS
from mlx_lm.models import glm_moe_dsa
from support import BRIEF, INDEXER, ROOT, TOLERANCE, edit_json, error, in_blocks, logits, passes, reported

import mlx_kimi
from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import trunk
from mlx_kimi.experts import slot_bytes
from mlx_kimi.kernels import mla
from mlx_kimi.model import latent_cache

OUTSIDE = np.load(ROOT / "tests/data/transformers.npz")
IDS = OUTSIDE["ids"].tolist()


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    return {name: synthetic_gguf.write(folder / f"{name}.gguf", make()) for name, make in MODELS.items()}


@pytest.fixture
def small_pages(monkeypatch):
    for module, name in ((latent_cache, "PAGE"), (latent_cache, "CACHE_STEP"), (mla, "QUERY_BLOCK")):
        monkeypatch.setattr(module, name, 8)


@pytest.mark.parametrize("write", [synthetic.write_release, synthetic.write_container])
def test_k31(write, backend, tmp_path, load, small_pages):
    folder = write(tmp_path / "k31", BRIEF | {"dsa_config": INDEXER})
    ids = IDS[:30]
    config, weights = reference.read(folder)
    wanted = reference.logits(config | {"dsa_config": INDEXER}, weights, ids)
    dense = reference.logits(config | {"dsa_config": None}, weights, ids)
    got = logits(load(folder, backend=backend)[0], ids, [9, 1, 17, 1])
    assert error(got, wanted) < TOLERANCE and error(got[:12], dense[:12]) < TOLERANCE < 1e-2 < error(got, dense)


def test_k31_in_a_sweep(tmp_path, load, small_pages):
    folder = synthetic.write_release(tmp_path / "k31", BRIEF | {"dsa_config": INDEXER})
    config, weights = reference.read(folder)
    wanted = reference.logits(config | {"dsa_config": INDEXER}, weights, IDS[:30])
    assert error(logits(in_blocks(load(folder, dtype="float32")[0], 7), IDS[:30]), wanted) < TOLERANCE


def test_deepseek4_in_a_sweep(builds, load):
    model = in_blocks(load(builds["deepseek4"], dtype="float32")[0], 11)
    with passes(model) as rows:
        whole = logits(model, IDS)
    assert rows == [len(IDS)] and error(whole, logits(in_blocks(model, 512), IDS)) < TOLERANCE
    assert error(in_blocks(model, 11).next_logits(IDS, model.make_cache()), whole[-1:]) < TOLERANCE


def test_k31_as_a_gguf_a_container_and_a_preset(tmp_path, load):
    sizes = {"moe_intermediate_size": 256, "routed_expert_hidden_size": 256, "attn_res_block_size": 12}
    config = BRIEF | sizes | {"dsa_config": INDEXER}
    _, keys, table = synthetic_gguf.antirez(config)
    path = synthetic_gguf.write(tmp_path / "a.gguf", ("kimi-k31", keys | {"attention.indexer.top_k": 12}, table))
    weights = {name.removeprefix("language_model."): w for name, w in synthetic_gguf.weights(table).items()}
    for layer in (1, 2):
        for gguf_name, release_name in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
            stack = enumerate(weights[f"blk.{layer}.ffn_{gguf_name}_exps.weight"])
            prefix = f"model.layers.{layer}.block_sparse_moe.experts"
            weights |= {f"{prefix}.{expert}.{release_name}.weight": matrix for expert, matrix in stack}
    wanted = reference.logits(config, {name: w.astype(float) for name, w in weights.items()}, IDS[:30])
    assert error(logits(load(path, dtype="float32")[0], IDS[:30]), wanted) < TOLERANCE
    release = synthetic.write_release(tmp_path / "release", BRIEF | {"dsa_config": INDEXER})
    assert not reported("convert", "--model", release, "--out", tmp_path / "out", "--effort", "0")["waste_compatible"]
    assert load(tmp_path / "out", kv_bits=8)[0].plan.lines["index keys"] > 0
    edit_json(release / "config.json", lambda c: c["text_config"]["dsa_config"].update(index_topk_freq=2))
    with pytest.raises(mlx_kimi.UnsupportedError, match="index_topk_freq"):
        load(release)
    k3, k31 = (mlx_kimi.plan(name, ram="256GB", context=4096, kv_bits=16) for name in ("kimi-k3", "Kimi-K3.1-Pro"))
    assert round((k31.disk_bytes - k3.disk_bytes) / 1e6) == 357 and 6100 < k31.lines["index keys"] / 4096 < 6300


@pytest.mark.parametrize("name", ["glm", "deepseek4"])
def test_logits_are_those_of_transformers(name, builds, backend, load, small_pages):
    model, _ = load(builds[name], backend=backend, dtype="float32", expert_cache="min")
    chunkings = [[3, 1, 1, 61, 1]]
    if backend != "metal":
        chunkings.append([70])
    for chunks in chunkings:
        assert error(logits(model, IDS, chunks)[:, ::8], OUTSIDE[name]) < TOLERANCE


def test_glm_gives_mlx_lms_logits(builds, load):
    source = checkpoint.open_path(builds["glm-5"])
    table = synthetic_gguf.glm()[2]
    weights = [(name, trunk.read_array(tensor)) for name, tensor in source.trunk.items()]
    experts = {name: tensor for name, tensor in table.items() if "_exps" in name and "blk.4" not in name}
    for name, stack in synthetic_gguf.weights(experts).items():
        weights.append((f"model.layers.{name[4]}.mlp.switch_mlp.{name.split('_')[1]}_proj.weight", mx.array(stack)))
    theirs = glm_moe_dsa.Model(glm_moe_dsa.ModelArgs.from_dict(source.config)).load_weights(weights)
    assert error(logits(load(builds["glm-5"], dtype="float32")[0], IDS), theirs(mx.array([IDS]))[0]) < TOLERANCE


@pytest.mark.parametrize("name", ["glm", "deepseek4"])
def test_chatting(name, builds, load, tmp_path):
    model, tokenizer = load(builds[name], dtype="float32")
    user = [{"role": "user", "content": "1234 a</s> é" * 3}]
    assert [tokenizer.decode([i]) for i in tokenizer.encode("1234 a")] == ["123", "4", " a"]
    ids = tokenizer.apply_chat_template(user)
    assert tokenizer.decode(ids) == f"<s><|user|>{user[0]['content']}<|assistant|><think>" and 261 not in ids
    script = iter([*tokenizer.encode("hm"), 265, *tokenizer.encode("yes"), 261])
    forced = [lambda tokens, scores: mx.where(mx.arange(266) == next(script), 0, -mx.inf)[None]]
    steps = list(
        mlx_kimi.stream_generate(model, tokenizer, user, logits_processors=forced, prompt_cache_file=tmp_path / "state")
    )
    assert "".join(step.reasoning for step in steps) == "hm"
    assert "".join(step.text for step in steps) == "yes"
    assert steps[-1].finish_reason == "stop"
    model, _ = load(builds[name], dtype="float32")
    with passes(model) as rows:
        (step,) = mlx_kimi.stream_generate(
            model, tokenizer, ids + IDS[:9], 1, logprobs=True, prompt_cache_file=tmp_path / "state"
        )
    last = logits(model, ids + IDS[:9])[-1]
    assert rows == [9] and error(step.logprobs + mx.logsumexp(mx.array(last)), last) < TOLERANCE
    assert reported("verify", "--model", builds[name])["ok"] and reported("inspect", "--model", builds[name])["adds_up"]
    reported("convert", "--model", builds[name], "--out", tmp_path / "trunk", "--trunk-only")
    assert np.isfinite(logits(load(tmp_path / "trunk", dtype="bfloat16")[0], IDS, [60, 1])).all()


def test_a_template_cannot_leave_its_sandbox(tmp_path):
    architecture, keys, table = synthetic_gguf.glm()
    keys["tokenizer.chat_template"] = "{{ messages.__class__.__base__.__subclasses__() }}"
    tokenizer = mlx_kimi.load_tokenizer(
        synthetic_gguf.write(tmp_path / "a.gguf", (architecture, keys, table), sparse=True)
    )
    with pytest.raises(mlx_kimi.InputError, match="unsafe"):
        tokenizer.apply_chat_template([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize(
    ("name", "billions"), [("glm-5.2", 744), ("deepseek-v4", 284), ("DeepSeek-V4-Pro", 1573), ("kimi-k2", 1026)]
)
def test_presets_have_the_published_sizes(name, billions):
    footprint = mlx_kimi.plan(name, ram="128GB").footprint
    weights = (
        sum(w.rows * w.cols for w in footprint.weights)
        + footprint.table_weights
        + footprint.max_slots * 3 * footprint.layout.width * footprint.layout.inner
    )
    assert weights / 1e9 == pytest.approx(billions, rel=0.005)


def test_glm_keeps_every_real_layer(builds, tmp_path, load):
    architecture, keys, table = synthetic_gguf.glm()
    without_draft_layer = {name: tensor for name, tensor in table.items() if not name.startswith("blk.4.")}
    wanted = logits(load(builds["glm-5"])[0], IDS[:9])
    for blocks in (4, 5):
        path = synthetic_gguf.write(
            tmp_path / f"{blocks}.gguf", (architecture, keys | {"block_count": blocks}, without_draft_layer)
        )
        assert np.array_equal(logits(load(path)[0], IDS[:9]), wanted)
    with pytest.raises(mlx_kimi.UnsupportedError, match=r"blk\.3\."):
        load(synthetic_gguf.write(tmp_path / "3.gguf", (architecture, keys | {"block_count": 3}, without_draft_layer)))


def test_smaller_experts_have_smaller_slots(builds, load):
    whole = load(builds["deepseek4"])[0]
    wanted = logits(whole, IDS[:20], [9, 1])
    footprint = whole.plan.footprint
    sizes = [slot_bytes(bank) * bank.count for bank in whole.experts.store.banks.values()]
    assert whole.plan.expert_cache_bytes == sum(sizes) < footprint.max_slots * footprint.slot_bytes
    missed = whole.stats.missed
    logits(whole, IDS[:20], [9, 1])
    assert whole.stats.missed == missed
    for slots in (3, 7):
        model = load(builds["deepseek4"], expert_cache=footprint.cache_bytes(slots))[0]
        assert model.plan.slots == slots and np.array_equal(logits(model, IDS[:20], [9, 1]), wanted)
