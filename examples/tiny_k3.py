"""Writes a tiny Kimi K3 with a vision encoder and RANDOM weights, for trying the image and tool interfaces.

The model's replies are noise. Its config keys and tensor names are those of Moonshot's release, so this file is also a
picture of that checkpoint's layout. The release has larger sizes and more layers, is split into many files, and stores
its routed experts in MXFP4 rather than as floats.
"""

import base64
import json
from pathlib import Path

import mlx.core as mx

Shapes = dict[str, tuple[int, ...]]

# The vocabulary is one token for each byte, followed by K3's 256 special tokens. Only these special tokens need names.
SPECIAL_TOKENS = {
    256: "[BOS]",
    257: "[EOS]",
    258: "<|end_of_msg|>",
    259: "<|open|>",
    260: "<|close|>",
    261: "<|sep|>",
    274: "<|media_begin|>",
    275: "<|media_content|>",
    276: "<|media_end|>",
    277: "<|media_pad|>",
}
VOCAB = 512
HIDDEN = 256

# Three layers use Kimi Delta Attention (KDA), a linear attention. The last uses multi-head latent attention (MLA).
LAYERS = 4
KDA_LAYERS = [1, 2, 3]  # The config counts layers from 1, but tensor names count them from 0.
MLA_LAYERS = [4]
KDA_HEADS = 4
MLA_HEADS = 2
HEAD_DIM = 32
LORA_RANK = 64
CONV_KERNEL = 4

# The first layer has a dense MLP. The others have a mixture of experts (MoE).
DENSE_INTERMEDIATE = 384
EXPERTS = 16
EXPERT_HIDDEN = 128  # Routed experts work on a down-projection of the hidden state, which has this size.
EXPERT_INTERMEDIATE = 128

VISION_LAYERS = 2
VISION_HIDDEN = 64
VISION_QKV = 128
VISION_INTERMEDIATE = 128
PATCH = 14  # pixels along each side of a patch
POSITION_GRID = 8

CONFIG = {
    "model_type": "kimi_k3",
    "architectures": ["KimiK3ForConditionalGeneration"],
    "text_config": {
        "model_type": "kimi_linear",
        "vocab_size": VOCAB,
        "eos_token_id": 258,
        "hidden_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "attn_res_block_size": 2,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        # KDA
        "linear_attn_config": {
            "kda_layers": KDA_LAYERS,
            "full_attn_layers": MLA_LAYERS,
            "num_heads": KDA_HEADS,
            "head_dim": HEAD_DIM,
            "short_conv_kernel_size": CONV_KERNEL,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
        # MLA
        "num_attention_heads": MLA_HEADS,
        "q_lora_rank": LORA_RANK,
        "kv_lora_rank": LORA_RANK,
        "qk_nope_head_dim": HEAD_DIM,
        "qk_rope_head_dim": HEAD_DIM,
        "v_head_dim": HEAD_DIM,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        # MLP and MoE
        "first_k_dense_replace": 1,
        "intermediate_size": DENSE_INTERMEDIATE,
        "num_experts": EXPERTS,
        "num_experts_per_token": 2,
        "num_shared_experts": 1,
        "moe_intermediate_size": EXPERT_INTERMEDIATE,
        "routed_expert_hidden_size": EXPERT_HIDDEN,
        "latent_moe_use_norm": True,
        "moe_renormalize": True,
        "routed_scaling_factor": 1.0,
    },
    "vision_config": {
        "patch_size": PATCH,
        "init_pos_emb_height": POSITION_GRID,
        "init_pos_emb_width": POSITION_GRID,
        "vt_hidden_size": VISION_HIDDEN,
        "qkv_hidden_size": VISION_QKV,
        "vt_num_attention_heads": 2,
        "vt_num_hidden_layers": VISION_LAYERS,
        "vt_intermediate_size": VISION_INTERMEDIATE,
        "text_hidden_size": HIDDEN,
    },
    # The release has no such key. It makes mlx_kimi skip the model's thinking unless the caller asks for it.
    "chat_defaults": {"thinking": False},
}


def prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def kda_shapes() -> Shapes:
    all_heads = KDA_HEADS * HEAD_DIM
    return {
        "q_proj.weight": (all_heads, HIDDEN),
        "k_proj.weight": (all_heads, HIDDEN),
        "v_proj.weight": (all_heads, HIDDEN),
        "q_conv1d.weight": (all_heads, 1, CONV_KERNEL),
        "k_conv1d.weight": (all_heads, 1, CONV_KERNEL),
        "v_conv1d.weight": (all_heads, 1, CONV_KERNEL),
        "f_a_proj.weight": (HEAD_DIM, HIDDEN),
        "f_b_proj.weight": (all_heads, HEAD_DIM),
        "dt_bias": (all_heads,),
        "A_log": (128,),  # one value for each head, padded to 128
        "b_proj.weight": (KDA_HEADS, HIDDEN),
        "g_proj.weight": (all_heads, HIDDEN),
        "o_norm.weight": (HEAD_DIM,),
        "o_proj.weight": (HIDDEN, all_heads),
    }


def mla_shapes() -> Shapes:
    all_heads = MLA_HEADS * HEAD_DIM
    return {
        "q_a_proj.weight": (LORA_RANK, HIDDEN),
        "q_a_layernorm.weight": (LORA_RANK,),
        "q_b_proj.weight": (2 * all_heads, LORA_RANK),  # the "nope" and "rope" parts of each query
        "kv_a_proj_with_mqa.weight": (LORA_RANK + HEAD_DIM, HIDDEN),  # the latent, and the keys' shared "rope" part
        "kv_a_layernorm.weight": (LORA_RANK,),
        "kv_b_proj.weight": (2 * all_heads, LORA_RANK),  # the keys' "nope" parts, and the values
        "g_proj.weight": (all_heads, HIDDEN),
        "o_proj.weight": (HIDDEN, all_heads),
    }


def mlp_shapes(intermediate: int) -> Shapes:
    return {
        "gate_proj.weight": (intermediate, HIDDEN),
        "up_proj.weight": (intermediate, HIDDEN),
        "down_proj.weight": (HIDDEN, intermediate),
    }


def moe_shapes() -> Shapes:
    shapes: Shapes = {
        "gate.weight": (EXPERTS, HIDDEN),  # the router
        "gate.e_score_correction_bias": (EXPERTS,),
        "routed_expert_down_proj.weight": (EXPERT_HIDDEN, HIDDEN),
        "routed_expert_norm.weight": (EXPERT_HIDDEN,),
        "routed_expert_up_proj.weight": (HIDDEN, EXPERT_HIDDEN),
        **prefixed("shared_experts", mlp_shapes(EXPERT_INTERMEDIATE)),
    }
    # These routed experts are the tensors that mlx_kimi streams from the SSD.
    for expert in range(EXPERTS):
        shapes[f"experts.{expert}.w1.weight"] = (EXPERT_INTERMEDIATE, EXPERT_HIDDEN)  # gate
        shapes[f"experts.{expert}.w3.weight"] = (EXPERT_INTERMEDIATE, EXPERT_HIDDEN)  # up
        shapes[f"experts.{expert}.w2.weight"] = (EXPERT_HIDDEN, EXPERT_INTERMEDIATE)  # down
    return shapes


def layer_shapes(layer: int) -> Shapes:
    shapes: Shapes = {
        "input_layernorm.weight": (HIDDEN,),
        "post_attention_layernorm.weight": (HIDDEN,),
        # Attention residuals: each sublayer reads a learned, weighted average of the outputs of earlier layers.
        "self_attention_res_norm.weight": (HIDDEN,),
        "self_attention_res_proj.weight": (1, HIDDEN),
        "mlp_res_norm.weight": (HIDDEN,),
        "mlp_res_proj.weight": (1, HIDDEN),
    }
    shapes |= prefixed("self_attn", kda_shapes() if layer + 1 in KDA_LAYERS else mla_shapes())
    if layer == 0:
        return shapes | prefixed("mlp", mlp_shapes(DENSE_INTERMEDIATE))
    return shapes | prefixed("block_sparse_moe", moe_shapes())


def text_shapes() -> Shapes:
    shapes: Shapes = {
        "model.embed_tokens.weight": (VOCAB, HIDDEN),
        "model.output_attn_res_norm.weight": (HIDDEN,),
        "model.output_attn_res_proj.weight": (1, HIDDEN),
        "model.norm.weight": (HIDDEN,),
        "lm_head.weight": (VOCAB, HIDDEN),
    }
    for layer in range(LAYERS):
        shapes |= prefixed(f"model.layers.{layer}", layer_shapes(layer))
    return prefixed("language_model", shapes)


def vision_shapes() -> Shapes:
    merged = 4 * VISION_HIDDEN  # The projector turns each square of 2 × 2 patches into one token.
    shapes: Shapes = {
        "vision_tower.patch_embed.proj.weight": (VISION_HIDDEN, 3, PATCH, PATCH),
        "vision_tower.patch_embed.pos_emb.weight": (POSITION_GRID, POSITION_GRID, VISION_HIDDEN),
        "vision_tower.encoder.final_layernorm.weight": (VISION_HIDDEN,),
        "mm_projector.proj.0.weight": (merged, merged),
        "mm_projector.proj.2.weight": (HIDDEN, merged),
        "mm_projector.post_norm.weight": (HIDDEN,),
    }
    block: Shapes = {
        "norm0.weight": (VISION_HIDDEN,),
        "wqkv.weight": (3 * VISION_QKV, VISION_HIDDEN),
        "wo.weight": (VISION_HIDDEN, VISION_QKV),
        "norm1.weight": (VISION_HIDDEN,),
        "mlp.fc0.weight": (VISION_INTERMEDIATE, VISION_HIDDEN),
        "mlp.fc1.weight": (VISION_HIDDEN, VISION_INTERMEDIATE),
    }
    for layer in range(VISION_LAYERS):
        shapes |= prefixed(f"vision_tower.encoder.blocks.{layer}", block)
    return shapes


def random_tensor(name: str, shape: tuple[int, ...]) -> mx.array:
    """Returns random weights that are small enough to keep activations stable. A norm's weights are close to 1."""
    noise = mx.random.uniform(-1, 1, shape) / shape[-1] ** 0.5
    return 1 + noise if "norm" in name else noise


def write_tokenizer(folder: Path) -> None:
    """Writes a tiktoken vocabulary of single bytes, and the names of the special tokens."""
    lines = [f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256)]
    (folder / "tiktoken.model").write_text("".join(lines))
    names = {token: {"content": name} for token, name in SPECIAL_TOKENS.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": names}))


def write(folder: Path) -> Path:
    """Writes the model into an existing folder, and returns that folder, ready for `mlx_kimi.load`."""
    mx.random.seed(0)
    shapes = text_shapes() | vision_shapes()
    weights = {name: random_tensor(name, shape) for name, shape in shapes.items()}
    mx.save_safetensors(folder / "model.safetensors", weights)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    write_tokenizer(folder)
    return folder
