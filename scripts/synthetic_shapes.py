"""Kimi configs, and the names and shapes of the tensors that a config calls for. `synthetic.py` fills them in."""

from typing import Any

Config = dict[str, Any]
Shape = tuple[int, ...]


def text_config(attention: str, linear_attn: Config, **changes: Any) -> Config:
    """Returns K3's text config, with `changes` applied. A key whose value is None is left out.

    `attention` has a letter for each layer: K for Kimi Delta Attention (KDA), or M for multi-head latent attention
    (MLA). `linear_attn` holds changes to the KDA settings.
    """
    kda_layers = [number for number, kind in enumerate(attention, 1) if kind == "K"]
    mla_layers = [number for number, kind in enumerate(attention, 1) if kind == "M"]
    kda_settings: Config = {
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
        **linear_attn,
    }
    config: Config = {
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "vocab_size": 163840,
        "hidden_size": 7168,
        "num_hidden_layers": len(attention),
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5,
        "attn_res_block_size": 12,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "linear_attn_config": {"kda_layers": kda_layers, "full_attn_layers": mla_layers, **_without_none(kda_settings)},
        "num_attention_heads": 96,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "first_k_dense_replace": 1,
        "intermediate_size": 33792,
        "num_experts": 896,
        "num_experts_per_token": 16,
        "num_shared_experts": 2,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "latent_moe_use_norm": True,
        "moe_renormalize": True,
        "routed_scaling_factor": 1.0,
    } | changes
    return _without_none(config | {"eos_token_id": config["vocab_size"] - 254})


def _without_none(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def is_k3(config: Config) -> bool:
    """Whether a config describes K3 rather than Kimi-Linear."""
    return config["hidden_act"] == "situ"


def tensor_prefix(config: Config) -> str:
    """Returns what the release puts before the name of each of the text model's tensors."""
    return "language_model." if is_k3(config) else ""


def moe_layers(config: Config) -> list[int]:
    """Returns the indices of the layers that have routed experts."""
    layers = range(config["first_k_dense_replace"], config["num_hidden_layers"])
    return [layer for layer in layers if layer % config.get("moe_layer_freq", 1) == 0]


def expert_shapes(config: Config) -> dict[str, Shape]:
    """Returns the shapes of one routed expert's gate (w1), up (w3) and down (w2) matrices."""
    inner = config["moe_intermediate_size"]
    width = config.get("routed_expert_hidden_size") or config["hidden_size"]
    return {"w1": (inner, width), "w3": (inner, width), "w2": (width, inner)}


def _prefixed(prefix: str, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _kda_shapes(config: Config) -> dict[str, Shape]:
    width, kda = config["hidden_size"], config["linear_attn_config"]
    heads, head_dim = kda["num_heads"], kda["head_dim"]
    all_heads = heads * head_dim
    shapes: dict[str, Shape] = {f"{name}_proj": (all_heads, width) for name in "qkv"}
    shapes |= {f"{name}_conv1d": (all_heads, 1, kda["short_conv_kernel_size"]) for name in "qkv"}
    shapes |= {
        "f_a_proj": (head_dim, width),
        "f_b_proj": (all_heads, head_dim),
        "b_proj": (heads, width),
        "o_norm": (head_dim,),
        "dt_bias": (all_heads,),
        "A_log": (128,) if is_k3(config) else (1, 1, heads, 1),
        "o_proj": (width, all_heads),
    }
    if kda.get("use_full_rank_gate"):
        return shapes | {"g_proj": (all_heads, width)}
    return shapes | {"g_a_proj": (head_dim, width), "g_b_proj": (all_heads, head_dim)}


def _indexer_shapes(config: Config) -> dict[str, Shape]:
    """Returns the shapes of sparse attention's indexer, which picks the earlier tokens that a query attends to."""
    width, sparse = config["hidden_size"], config["dsa_config"]
    heads, head_dim = sparse["index_num_heads"], sparse["index_head_dim"]
    return {
        "wq_b": (heads * head_dim, config["q_lora_rank"]),
        "wk": (head_dim, width),
        "weights_proj": (heads, width),
        "k_norm": (head_dim,),
        "k_norm.bias": (head_dim,),
    }


def _mla_shapes(config: Config) -> dict[str, Shape]:
    width, heads, kv_rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    nope_dim, rope_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    queries = heads * (nope_dim + rope_dim)
    values = heads * config["v_head_dim"]
    shapes: dict[str, Shape] = {
        "kv_a_proj_with_mqa": (kv_rank + rope_dim, width),
        "kv_a_layernorm": (kv_rank,),
        "kv_b_proj": (heads * nope_dim + values, kv_rank),
        "o_proj": (width, values),
    }
    if config.get("mla_use_output_gate"):
        shapes["g_proj"] = (values, width)
    if config.get("dsa_config"):
        shapes |= _prefixed("indexer", _indexer_shapes(config))
    if q_rank := config.get("q_lora_rank"):
        return shapes | {"q_a_proj": (q_rank, width), "q_a_layernorm": (q_rank,), "q_b_proj": (queries, q_rank)}
    return shapes | {"q_proj": (queries, width)}


def _mlp_shapes(width: int, inner: int) -> dict[str, Shape]:
    return {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}


def _moe_shapes(config: Config) -> dict[str, Shape]:
    """Returns the shapes of an MoE block's tensors, other than its routed experts."""
    width, experts = config["hidden_size"], config["num_experts"]
    shapes: dict[str, Shape] = {"gate": (experts, width), "gate.e_score_correction_bias": (experts,)}
    if config["num_shared_experts"]:
        inner = config["num_shared_experts"] * config["moe_intermediate_size"]
        shapes |= _prefixed("shared_experts", _mlp_shapes(width, inner))
    if latent := config.get("routed_expert_hidden_size"):
        shapes |= {"routed_expert_down_proj": (latent, width), "routed_expert_up_proj": (width, latent)}
        if config.get("latent_moe_use_norm"):
            shapes["routed_expert_norm"] = (latent,)
    return shapes


def _attention_residual_shapes(config: Config, name: str) -> dict[str, Shape]:
    if not config.get("attn_res_block_size"):
        return {}
    return {f"{name}_norm": (config["hidden_size"],), f"{name}_proj": (1, config["hidden_size"])}


def _layer_shapes(config: Config, layer: int) -> dict[str, Shape]:
    width = config["hidden_size"]
    is_kda = layer + 1 in config["linear_attn_config"]["kda_layers"]  # The config counts layers from 1.
    shapes = _prefixed("self_attn", _kda_shapes(config) if is_kda else _mla_shapes(config))
    shapes |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes |= _attention_residual_shapes(config, "self_attention_res")
    shapes |= _attention_residual_shapes(config, "mlp_res")
    if layer in moe_layers(config):
        return shapes | _prefixed("block_sparse_moe", _moe_shapes(config))
    return shapes | _prefixed("mlp", _mlp_shapes(width, config["intermediate_size"]))


def trunk_shapes(config: Config) -> dict[str, Shape]:
    """Returns the shapes of the trunk (all weights but the routed experts), by the tensors' names in the release."""
    width, vocab = config["hidden_size"], config["vocab_size"]
    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,), "lm_head": (vocab, width)}
    shapes |= _attention_residual_shapes(config, "model.output_attn_res")
    for layer in range(config["num_hidden_layers"]):
        shapes |= _prefixed(f"model.layers.{layer}", _layer_shapes(config, layer))

    def full_name(name: str) -> str:
        suffix = "" if name.endswith(("bias", "A_log")) else ".weight"
        return tensor_prefix(config) + name + suffix

    return {full_name(name): shape for name, shape in shapes.items()}
