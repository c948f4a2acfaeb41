"""The layouts and encodings in which mlx-lm writes or reads an MoE, compared with mlx-lm itself."""

import base64
import json
import re
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
import numpy as np
import pytest
import synthetic
from hosted_models import CONFIGS, MORE, OTHERS, as_published, write
from mlx_lm.convert import mixed_quant_predicate_builder
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from support import IDS, INDEX, K3, LINEAR, ON_A_MAC, TOLERANCE, edit_json, error, in_blocks, logits, reported, shared

import mlx_kimi
from mlx_kimi.checkpoint import waste

OUR_OWN_NETWORKS = {"kimi_k3": K3, "kimi_linear": LINEAR}
DBRX = {"d_model": 64, "n_layers": 1, "n_heads": 2, "attn_config": {"kv_n_heads": 1, "clip_qkv": 8, "rope_theta": 1e4}}
DBRX |= {"ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2}}
NEMOTRON = dict.fromkeys(["mamba_num_heads", "mamba_head_dim", "ssm_state_size", "conv_kernel", "n_groups"], 4)
NEMOTRON |= dict.fromkeys(["mamba_proj_bias", "mlp_bias", "use_bias", "use_conv_bias"], False)
NEMOTRON |= {"hybrid_override_pattern": "*EE", "layer_norm_epsilon": 1e-5, "n_routed_experts": 4}
# The architectures that are refused: what their configs need, and the reason.
REFUSED = {
    "dbrx": (DBRX, "no routed experts that are stacked"),
    "nemotron_h": (NEMOTRON, "experts without a gate"),
    "phixtral": ({"num_layers": 1}, "experts without a gate"),
}


def moe_architectures():
    """The installed mlx-lm's models that speak of experts, or that are built on a model that does."""
    sources = {path.stem: path.read_text() for path in Path(mlx_lm.models.__path__[0]).glob("*.py")}
    sources = {
        name: text for name, text in sources.items() if re.search(r"^class Model\b|import.* Model\b", text, re.M)
    }
    direct = {name for name, text in sources.items() if re.search("expert|moe", text, re.IGNORECASE)}
    return sorted(
        direct | {name for name, text in sources.items() if re.search(r"import.*(DeepseekV3M|gemma4_t)", text)}
    )


def mlx_lm_logits(folder):
    theirs, _ = load_model(folder)
    theirs.set_dtype(mx.float32)
    for _, module in theirs.named_modules():
        table = module.get("embed_tokens")
        if isinstance(table, nn.QuantizedEmbedding) and table.mode != "affine":  # It would return bfloat16.
            module.embed_tokens = nn.Embedding(table.num_embeddings, table.dims)
            module.embed_tokens.weight = table(mx.arange(table.num_embeddings)).astype(mx.float32)
    return theirs(mx.array([IDS]), cache=make_prompt_cache(theirs))[0]


@pytest.fixture
def check(load):
    def gives_mlx_lms_logits(folder, **options):
        model, _ = load(folder, dtype="float32", trunk_bits="stored", **options)
        got = logits(model, IDS, [18, 1, 2])
        assert error(got, mlx_lm_logits(folder)) <= TOLERANCE
        return model, got

    return gives_mlx_lms_logits


def converted_kimi(folder, config, bits=None):
    """A Kimi release as mlx_lm.convert saves it."""
    release = synthetic.write_release(folder / "release", config, mxfp4=False)
    unused = {
        "model_max_length": 4096,
        "head_dim": 64,
        "rope_theta": 1e4,
        "num_key_value_heads": 2,
    }  # mlx-lm needs them
    edit_json(release / "config.json", lambda stored: stored.get("text_config", stored).update(unused))
    model, config = load_model(release, strict=False)
    if bits:
        model, config = quantize_model(model, config, 32, bits)
    save_model(folder / "mlx", model)
    save_config(config, folder / "mlx/config.json")
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(release / name, folder / "mlx")
    return folder / "mlx"


@pytest.mark.parametrize("name", moe_architectures())
def test_every_moe_architecture_runs_or_is_refused_with_its_reason(name, tmp_path, check):
    if name in OUR_OWN_NETWORKS:
        check(converted_kimi(tmp_path, OUR_OWN_NETWORKS[name]))
    elif name == "muse_spark" and not ON_A_MAC:  # mlx-lm's own code for it needs a GPU.
        with pytest.raises(mlx_kimi.UnsupportedError, match="No Metal"):
            mlx_kimi.load(write(tmp_path, name, "stacked"))
    elif name in REFUSED:
        config, reason = REFUSED[name]
        edit_json(write(tmp_path, "qwen3_moe") / "config.json", lambda stored: stored.update(config, model_type=name))
        with pytest.raises(mlx_kimi.UnsupportedError, match=reason):
            mlx_kimi.load(tmp_path)
    else:
        assert name in CONFIGS | OTHERS | MORE, "mlx-lm has a new architecture: give it a config in hosted_models.py"
        check(write(tmp_path, name, "stacked"))


@pytest.mark.parametrize("config", [K3 | {"num_experts": 5}, LINEAR], ids=["pruned K3", "Kimi-Linear"])
def test_quantized_kimi_in_mlx_lms_layout(config, tmp_path, check, load):
    folder = converted_kimi(tmp_path, config, bits=4)
    _, wanted = check(folder)
    assert reported("verify", "--model", folder)["ok"]
    out = tmp_path / "container"
    assert not reported("convert", "--model", folder, "--out", out, "--effort", "0")["waste_compatible"]
    assert np.corrcoef(logits(load(out)[0], IDS).ravel(), wanted.ravel())[0, 1] > 0.8


def by_projection(path, module):
    widths = {"gate_proj": (3, 32), "up_proj": (5, 64), "down_proj": (8, 32)}
    bits, group = widths.get(path.rpartition(".")[2], (4, 64))
    return {"bits": bits, "group_size": group}


RECIPES = {
    "a width for each projection": {"group_size": 32, "quant_predicate": by_projection},
    "mxfp8": {"mode": "mxfp8"},
    "nvfp4": {"mode": "nvfp4"},
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_quantizations(recipe, backend, tmp_path, check):
    check(write(tmp_path, "qwen3_moe", "stacked", quantize=RECIPES[recipe]), backend=backend)


def test_a_mixed_recipe(tmp_path, check):
    model, _ = load_model(write(tmp_path, "qwen3_moe", "stacked", moe_intermediate_size=128))
    predicate = mixed_quant_predicate_builder("mixed_3_6", model, None)
    write(tmp_path, "qwen3_moe", "stacked", quantize={"quant_predicate": predicate}, moe_intermediate_size=128)
    assert '"group_size": null' in (tmp_path / "config.json").read_text()
    check(tmp_path)


def test_nvfp4_with_a_scale_for_each_expert(tmp_path, load):
    """MLX cannot run these scales on a CPU, so mlx-lm is given the weights that they stand for."""
    factors = mx.array([0.5, 1, 2, 0.25, 3, 1.5])

    def with_scales(weights):
        stacks = [name.removesuffix("weight") for name in weights if re.search(r"switch_mlp.*weight", name)]
        return weights | {f"{stack}global_scale": 448 * 6 * factors for stack in stacks}

    def dequantized(weights):
        for stem in [name.removesuffix("scales") for name in weights if re.search(r"switch_mlp.*scales", name)]:
            stack = mx.dequantize(
                weights[stem + "weight"], weights.pop(stem + "scales"), mode="nvfp4", dtype=mx.float32
            )
            weights[stem + "weight"] = stack * factors[:, None, None]
        return weights

    wanted = mlx_lm_logits(write(tmp_path, "qwen3_moe", "stacked", dequantized, RECIPES["nvfp4"]))
    write(tmp_path, "qwen3_moe", "stacked", with_scales, RECIPES["nvfp4"])
    assert error(logits(load(tmp_path, dtype="float32")[0], IDS), wanted) <= TOLERANCE


def as_gpt_oss_is_released(weights):
    for prefix in [name.removesuffix("gate_proj.bias") for name in weights if name.endswith("experts.gate_proj.bias")]:
        for part, released in (("weight", "blocks"), ("scales", "scales"), ("bias", "bias")):
            gate, up, down = (weights.pop(f"{prefix}{role}_proj.{part}") for role in ("gate", "up", "down"))
            for name, array in (("gate_up", mx.stack([gate, up], axis=2).flatten(1, 2)), ("down", down)):
                blocks = array.view(mx.uint8).reshape(*array.shape[:2], -1, 16) if part == "weight" else array
                weights[f"{prefix}{name}_proj_{released}"] = blocks
    return weights


def test_gpt_oss_as_released(backend, tmp_path, check, load):
    only_experts = {"mode": "mxfp4", "quant_predicate": lambda path, _: "experts" in path}
    write(tmp_path, "gpt_oss", "stacked", as_gpt_oss_is_released, only_experts)
    model, got = check(tmp_path, backend=backend)
    small, _ = load(tmp_path, backend=backend, dtype="float32", expert_cache="min")
    assert np.array_equal(logits(small, IDS, [18, 1, 2]), got)
    assert error(logits(in_blocks(model, 7), IDS), got) <= TOLERANCE


def test_gpt_oss_is_interleaved_under_mlxs_names_too(tmp_path, check):
    def renamed(weights):
        return {
            name.replace("_blocks", ".weight").replace("_scales", ".scales"): (
                array.flatten(-2).view(mx.uint32) if name.endswith("_blocks") else array
            )
            for name, array in as_gpt_oss_is_released(weights).items()
        }

    only_experts = {"mode": "mxfp4", "quant_predicate": lambda path, _: "experts" in path}
    check(write(tmp_path, "gpt_oss", "stacked", renamed, only_experts))


def fused(weights, transposed=False):
    """As Qwen3.5 is released, or transposed as Qwen3-VL is."""
    for prefix in {name.partition("switch_mlp")[0] for name in weights if "switch_mlp" in name}:
        gate, up, down = (weights.pop(f"{prefix}switch_mlp.{role}_proj.weight") for role in ("gate", "up", "down"))
        for name, stack in (("gate_up_proj", mx.concatenate([gate, up], axis=1)), ("down_proj", down)):
            weights[f"{prefix}experts.{name}"] = stack.swapaxes(1, 2) if transposed else stack
    return {name.replace("language_model.model", "model.language_model"): array for name, array in weights.items()}


def with_pytorchs_convolutions(weights):
    return weights | {name: array.swapaxes(1, 2) for name, array in weights.items() if "conv1d" in name}


def with_drafting_block(weights, prefix="mtp.layers.0"):
    """Adds a block whose experts differ from the first layer's."""
    return weights | {prefix + name.partition("layers.2")[2]: w for name, w in weights.items() if "layers.2." in name}


def qwen3_next_as_released(weights):
    return with_drafting_block(with_pytorchs_convolutions(as_published("qwen3_next", weights)))


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("qwen3_5_moe", lambda weights: with_drafting_block(weights, "language_model.mtp.layers.0")),
        ("qwen3_5_moe", lambda weights: with_drafting_block(with_pytorchs_convolutions(fused(weights)))),
        ("qwen3_next", qwen3_next_as_released),
        ("glm4_moe", lambda weights: with_drafting_block(as_published("glm4_moe", weights), "model.layers.3")),
        ("kimi_k25", lambda weights: as_published("kimi_k25", weights) | {"vision_tower.x": mx.ones(2)}),
        ("qwen3_5_moe", lambda weights: weights | {"vision_tower.empty": mx.ones(0)}),
    ],
)
def test_releases(name, rewrite, tmp_path, check):
    check(write(tmp_path, name, "stacked", rewrite))


def test_a_container_remembers_that_its_source_needed_sanitizing(tmp_path_factory, load):
    source, out = (
        write(tmp_path_factory.mktemp("a"), "qwen3_next", "stacked", qwen3_next_as_released),
        tmp_path_factory.mktemp("b"),
    )
    reported("convert", "--model", source, "--out", out, "--experts", "mxfp4", "--trunk-bits", "stored")
    norms = [load(folder)[0].network.inner.model.norm.weight for folder in (source, out)]
    assert mx.array_equal(*norms) and norms[0].mean() > 1.5
    stored = json.loads((out / "manifest.json").read_text())["trunk"]
    assert all(np.prod(entry["shape"]) < waste.MIN_QUANTIZED_WEIGHTS for entry in stored if "mtp." in entry["name"])


STACK = "model.layers.0.mlp.switch_mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("rewrite", "cause"),
    [
        (lambda w: w | {f"draft.{STACK}": w[STACK]}, r"does not call for, such as draft\.model"),
        (lambda w: w | {STACK.replace("switch_mlp", "experts"): w[STACK]}, "for the same weights"),
        (lambda w: w | {n.replace("s.0", "s.1"): w[n] for n in w if "0.mlp.switch" in n}, "experts in layer 1"),
        (lambda w: w | {n.replace("s.0", "s.7"): w[n] for n in w if "0.mlp.switch" in n}, "experts in layer 7"),
        (lambda w: w | {"model.layers.0.mlp.switch_mlp.up_proj.bias": w[STACK][..., 0]}, "does not call for"),
        (lambda w: {name: array for name, array in w.items() if name != "model.norm.weight"}, "lacks the tensor"),
        (lambda w: fused(w, transposed=True), "transposed.*mlx_lm.convert"),
    ],
)
def test_a_sound_file_is_refused_for_what_it_is(rewrite, cause, tmp_path):
    with pytest.raises(mlx_kimi.Error, match=cause) as raised:
        mlx_kimi.load(write(tmp_path, "qwen3_moe", "stacked", rewrite))
    assert "download" not in str(raised.value).lower()


@pytest.mark.parametrize(
    ("dtype", "settings", "kind"),
    [
        ("F8_E4M3", {"quant_method": "fp8", "weight_block_size": [128, 128]}, "block FP8"),
        ("I32", {"quant_method": "compressed-tensors", "format": "pack-quantized"}, "packed integers"),
        ("F8_E4M3", {"quant_method": "modelopt"}, "NVIDIA"),
    ],
)
def test_other_engines_quantizations_are_named(dtype, settings, kind, tmp_path):
    header = json.dumps({"w": {"dtype": dtype, "shape": [4], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2", "quantization_config": settings}))
    with pytest.raises(mlx_kimi.UnsupportedError, match=f"{kind}.*MLX or GGUF build") as raised:
        mlx_kimi.load(tmp_path)
    assert "download" not in str(raised.value).lower()


@pytest.mark.parametrize("shard", ["model.safetensors", "model-00001-of-00003.safetensors"])
def test_a_stale_index(shard, tmp_path, check):
    write(tmp_path, "qwen3_moe", "affine")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"model.norm.weight": shard, "gone": shard}}))
    check(tmp_path)


def test_kimi_k2_has_its_own_template_and_tiktokens_ids(tmp_path):
    write(tmp_path, "deepseek_v3")
    edit_json(tmp_path / "config.json", lambda config: config.update(model_type="kimi_k2"))
    (tmp_path / "tokenizer.json").unlink()
    words = [bytes([byte]) for byte in range(256)] + [b"he", b"ll", b"llo", b"hello", b"12", "你".encode()[:2]]
    (tmp_path / "tiktoken.model").write_bytes(
        b"".join(b"%b %d\n" % (base64.b64encode(w), i) for i, w in enumerate(words))
    )
    names = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>"]
    settings = {"added_tokens_decoder": {262 + i: {"content": name} for i, name in enumerate(names)}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "hellos, Hello 1234你好<|im_end|>\n\n"
    wanted = mlx_kimi.load_tokenizer(tmp_path).encode(text)  # Without a template, tiktoken does the encoding.
    (tmp_path / "chat_template.jinja").write_text("<|im_user|>{{ messages[0].content }}<|im_end|>")
    tokenizer = mlx_kimi.load_tokenizer(tmp_path)
    assert tokenizer.apply_chat_template([{"role": "user", "content": text}]) == [265, *wanted, 264]
    assert 259 in wanted and {263, 264} <= tokenizer.eos_token_ids


@pytest.mark.slow
def test_the_real_vocabulary_gives_tiktokens_ids_through_transformers(tmp_path):
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(shared("reference/kimi-k3", name), tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k2"}')
    edit_json(tmp_path / "tokenizer_config.json", lambda settings: settings.pop("chat_template", None))
    text = Path(__file__).read_text() + "naïve ÉCOLE l'été I'VE 你好，世界abc ١٢٣٤ 🙂🙂 \t \r\n\r\n  x"
    wanted = mlx_kimi.load_tokenizer(tmp_path).encode(text)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert mlx_kimi.load_tokenizer(tmp_path).apply_chat_template([{"role": "user", "content": text}]) == wanted
