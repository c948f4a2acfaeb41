"""Writes tests/data/transformers.npz: the logits that transformers gives for the tests' tiny GLM-5.2 and DeepSeek-V4.

It needs PyTorch, which mlx_kimi does not depend on: run it in an environment with torch, transformers and gguf.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import synthetic_gguf
import torch
import transformers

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


def logits(config: Any, table: synthetic_gguf.Table, renames: list[tuple[str, str]]) -> np.ndarray:
    """Loads a synthetic GGUF model's weights into transformers, and returns every eighth logit for each of `IDS`."""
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
    return model(torch.tensor(IDS)[None]).logits[0, :, ::8].detach().numpy()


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
    np.savez(
        Path(__file__).parents[1] / "tests/data/transformers.npz",
        format_version=1,
        ids=IDS,
        glm=logits(glm, synthetic_gguf.glm(HAS_INDEXER)[2], _GLM_RENAMES),
        deepseek4=logits(deepseek, synthetic_gguf.deepseek4()[2], _DEEPSEEK_RENAMES),
    )


if __name__ == "__main__":
    main()
