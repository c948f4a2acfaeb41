"""Writes the logits that transformers gives for the tests' tiny GLM-5.2 and DeepSeek-V4, into tests/data.

It needs PyTorch, which mlx_kimi does not depend on: run it in an environment with torch, transformers, pillow and gguf.
"""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import synthetic_gguf
import torch
import transformers
from PIL import Image
from transformers.models.kimi_k25 import modeling_kimi_k25

IDS = np.random.RandomState(0).randint(0, 256, 70)
HAS_INDEXER = (True, False, True, False)  # for each GLM layer; a layer without an indexer shares an earlier one
_COMMON_CONFIG = {
    "vocab_size": 266,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "q_lora_rank": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "qk_rope_head_dim": 16,
    "index_n_heads": 24,
    "index_head_dim": 32,
    "index_topk": 6,
}
# Regular expression substitutions, applied in order, that turn GGUF's tensor names into those of transformers.
_COMMON_RENAMES = [
    (r"^blk", "model.layers"),
    (r"^token_embd", "model.embed_tokens"),
    (r"^output_norm", "model.norm"),
    (r"^output_hc_(\w+).weight", r"model.hc_head.hc_\1"),
    (r"^output", "lm_head"),
    (r"\.attn_norm", ".input_layernorm"),
    (r"\.ffn_norm", ".post_attention_layernorm"),
    (r"ffn_gate_inp", "mlp.gate"),
    (r"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    (r"ffn_(\w+)_shexp", r"mlp.shared_experts.\1_proj"),
    (r"ffn_(gate_up|down)_exps.weight", r"mlp.experts.\1_proj"),
    (r"ffn_(gate|up|down)\.", r"mlp.\1_proj."),
    (r"(?<=\d)\.attn_(q_a|q_b|kv|kv_b)\.", r".self_attn.\1_proj."),
]
_GLM_RENAMES = [
    (r"attn_(q|kv)_a_norm", r"self_attn.\1_a_layernorm"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_output", "self_attn.o_proj"),
    ("indexer.attn_q_b", "indexer.wq_b"),
    ("indexer.attn_k", "indexer.wk"),
    ("indexer.proj", "indexer.weights_proj"),
    ("indexer", "self_attn.indexer"),
]
_DEEPSEEK_RENAMES = [
    (r"hc_(attn|ffn)_(\w+).weight", r"\1_hc.\2"),
    ("attn_q_a_norm", "self_attn.q_a_norm"),
    ("attn_kv_a_norm", "self_attn.kv_norm"),
    ("attn_sinks.weight", "self_attn.sinks"),
    (r"attn_output_(\w)", r"self_attn.o_\1_proj"),
    ("ffn_gate_tid2eid.weight", "mlp.gate.tid2eid"),
    (r"compressor_(kv|gate)", r"compressor.\1_proj"),
    ("compressor_ape.weight", "compressor.position_bias"),
    ("compressor_norm", "compressor.kv_norm"),
    ("indexer.attn_q_b", "indexer_compressor.q_b_proj"),
    ("indexer.proj", "indexer_compressor.scorer.weights_proj"),
    ("indexer_compressor", "attn_compressor.indexer"),
    ("attn_compressor", "self_attn.compressor"),
]

_VISION_RENAMES = [
    (r"^v.patch_embd", "patch_embed.proj"),
    (r"^v.position_embd.weight", "patch_embed.pos_emb.position_embeddings"),
    (r"^v.post_ln", "final_layernorm"),
    (r"^v.blk", "layers"),
    (r"\.ln(\d)", r".norm\1"),
    ("attn_out", "attn.proj"),
    ("ffn_up", "mlp.fc1"),
    ("ffn_down", "mlp.fc2"),
    ("mm.input_norm", "pre_norm"),
    ("mm.1", "in_proj"),
    ("mm.2", "out_proj"),
]


def load(config: Any, table: synthetic_gguf.Table, renames: list[tuple[str, str]]) -> Any:
    """Loads a synthetic GGUF model's weights into transformers."""
    stored = synthetic_gguf.weights(table)
    # GGUF keeps apart some pairs of matrices that transformers stores as one.
    for block in (f"blk.{i}" for i in range(4)):
        if f"{block}.ffn_up_exps.weight" in stored:
            both = [stored.pop(f"{block}.ffn_{role}_exps.weight") for role in ("gate", "up")]
            stored[f"{block}.ffn_gate_up_exps.weight"] = np.concatenate(both, axis=1)
        if f"{block}.attn_k_b.weight" in stored:
            both = [stored.pop(f"{block}.attn_k_b.weight").swapaxes(1, 2), stored.pop(f"{block}.attn_v_b.weight")]
            stored[f"{block}.attn_kv_b.weight"] = np.concatenate(both, axis=1).reshape(-1, 64)
    weights = {}
    for name, array in stored.items():
        for pattern, new in _COMMON_RENAMES + renames:
            name = re.sub(pattern, new, name)
        weights[name] = torch.tensor(array)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model


def logits(model: Any) -> np.ndarray:
    """Returns every eighth logit for each of `IDS`."""
    return model(torch.tensor(IDS)[None]).logits[0, :, ::8].detach().numpy()


def image_patches() -> tuple[torch.Tensor, int, int]:
    """Preprocesses the test image as Kimi K2.5 does, with Pillow's filter. Returns patches, rows and columns."""
    with tempfile.TemporaryDirectory() as folder:
        image = Image.open(synthetic_gguf.write_image(Path(folder, "a.png"))).convert("RGB")
    scale = math.sqrt(40 / (image.width // 14 * (image.height // 14)))
    image = image.resize((int(image.width * scale), int(image.height * scale)), Image.Resampling.BICUBIC)
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)
    pixels = torch.nn.functional.pad(pixels, (0, -image.width % 28, 0, -image.height % 28)) / 127.5 - 1
    grid = pixels.unfold(1, 14, 14).unfold(2, 14, 14).permute(1, 2, 0, 3, 4)
    return grid.flatten(0, 1), grid.shape[0], grid.shape[1]


def image_embeddings() -> torch.Tensor:
    """Runs transformers' Kimi K2.5 tower and projector, with the synthetic projector's weights, on the test image."""
    sizes = {"hidden_size": 144, "intermediate_size": 112, "num_attention_heads": 2, "num_hidden_layers": 2}
    vision = transformers.Kimi_K25VisionConfig(**sizes, pos_emb_height=5, pos_emb_width=5, attn_implementation="eager")
    config = transformers.Kimi_K25Config(
        vision_config=vision, text_config={"hidden_size": 256}, projection_hidden_size=144
    )
    # For the frequency i, the axis a and the member b of a pair, a head's row in the GGUF is 36 a + 2 i + b. In
    # transformers it is 36 b + 2 i + a.
    order = [36 * a + 2 * i + b for b in range(2) for i in range(18) for a in range(2)]
    weights = {}
    for name, array in synthetic_gguf.weights(synthetic_gguf.kimik25_projector()[2]).items():
        for pattern, new in _VISION_RENAMES:
            name = re.sub(pattern, new, name)
        if "attn_qkv" not in name:
            weights[name] = torch.tensor(array)
            continue
        for letter, part in zip("qkv", np.split(array, 3), strict=True):
            rows = range(144) if letter == "v" else [72 * head + row for head in range(2) for row in order]
            weights[name.replace("attn_qkv", f"attn.{letter}_proj")] = torch.tensor(part[list(rows)])
    tower = modeling_kimi_k25.Kimi_K25VisionModel(vision).eval()
    projector = modeling_kimi_k25.Kimi_K25MultimodalProjection(config)
    for module in (tower, projector):
        module.load_state_dict({name: weights.pop(name) for name in module.state_dict()})
    assert not weights
    patches, *grid = image_patches()
    return projector(tower(patches, torch.tensor([[1, *grid]])).pooler_output).flatten(0, -2)


def main() -> None:
    glm = transformers.GlmMoeDsaConfig(
        **_COMMON_CONFIG,
        num_key_value_heads=4,
        kv_lora_rank=64,
        qk_nope_head_dim=32,
        v_head_dim=64,
        rms_norm_eps=1e-6,
        intermediate_size=256,
        first_k_dense_replace=1,
        routed_scaling_factor=1.5,
        indexer_types=["full" if has_indexer else "shared" for has_indexer in HAS_INDEXER],
    )
    deepseek = transformers.DeepseekV4Config(
        **_COMMON_CONFIG,
        head_dim=64,
        o_groups=2,
        o_lora_rank=32,
        sliding_window=9,
        swiglu_limit=1.5,
        compress_ratios=[0, 4, 128, 4],
        compress_rate_hca=16,
        num_hash_layers=1,
        rope_parameters={"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 1024},
    )
    data = Path(__file__).parents[1] / "tests/data"
    glm_model = load(glm, synthetic_gguf.glm(HAS_INDEXER)[2], _GLM_RENAMES)
    deepseek_model = load(deepseek, synthetic_gguf.deepseek4()[2], _DEEPSEEK_RENAMES)
    np.savez(
        data / "transformers.npz", format_version=1, ids=IDS, glm=logits(glm_model), deepseek4=logits(deepseek_model)
    )

    # The prompt is "<s><|user|>A", the image, and "?<|assistant|><think>".
    embed, image = glm_model.get_input_embeddings(), image_embeddings()
    before, after = torch.tensor([260, 262, 32, 257]), torch.tensor([259, 30, 263, 264])
    last = glm_model(inputs_embeds=torch.cat([embed(before), image, embed(after)])[None]).logits[0, -1]
    np.savez(data / "transformers_vision.npz", format_version=1, image=image.detach(), logits=last.detach())


if __name__ == "__main__":
    main()
