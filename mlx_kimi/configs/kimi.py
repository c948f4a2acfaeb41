"""The hyperparameters of a Kimi text model, read from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mlx_kimi.configs import vision
from mlx_kimi.configs.common import REQUIRED, Activation, Keys, text_config
from mlx_kimi.configs.kimi_keys import unknown_in
from mlx_kimi.errors import CheckpointError, UnsupportedError

_ARCHITECTURES = {"KimiK3ForConditionalGeneration", "KimiK31ForConditionalGeneration", "KimiLinearForCausalLM"}
_MODEL_TYPES = ("kimi_k3", "kimi_k31", "kimi_linear")

# Config keys that change the model's arithmetic, with the values that we implement. None also means an absent key.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("situ", "silu"),
    "mla_use_nope": (True,),
    "rope_scaling": (None,),
    "moe_router_activation_func": ("sigmoid", None),
    "topk_method": ("noaux_tc", None),
    "num_expert_group": (1, None),
    "topk_group": (1, None),
    "num_nextn_predict_layers": (0, None),
    "tie_word_embeddings": (False, None),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "sliding_window": (None,),
    "scoring_func": ("sigmoid", None),
    "n_group": (1, None),
    "swiglu_limit": (None,),
    "final_logit_softcapping": (None,),
}
_SUPPORTED_IN_KDA = {"use_short_conv": True, "allow_neg_eigval": False}
_SUPPORTED_IN_DSA = {"index_rope_dim": 0, "index_k_norm_type": "layernorm", "index_topk_freq": 1}


class Indexing(NamedTuple):
    """The sizes of K3.1's sparse-attention indexer, which selects the past tokens that a query attends to."""

    heads: int
    head_dim: int
    top: int  # how many tokens are selected for each query


@dataclass(frozen=True)
class KimiConfig:
    """The validated hyperparameters of Kimi K3, K3.1 or Kimi-Linear. Most fields are named as in config.json."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    rms_norm_eps: float
    attn_res_block_size: int | None
    activation: Activation
    # Kimi Delta Attention (KDA), the linear-attention layers
    kda_layers: frozenset[int]  # layer indices counted from 0, although config.json counts from 1
    kda_heads: int
    kda_head_dim: int
    conv_kernel_size: int
    gate_lower_bound: float | None
    use_full_rank_gate: bool
    # Multi-head latent attention (MLA), the full-attention layers
    num_attention_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    mla_use_output_gate: bool
    split_kv_b: bool  # whether kv_b_proj is stored as llama.cpp does: k_b_proj (transposed per head) and v_b_proj
    indexing: Indexing | None
    # Feed-forward
    intermediate_size: int
    moe_layers: tuple[int, ...]
    num_experts: int
    num_experts_per_token: int
    num_shared_experts: int
    moe_intermediate_size: int
    routed_expert_hidden_size: int | None
    latent_moe_use_norm: bool
    moe_renormalize: bool
    routed_scaling_factor: float
    unknown_keys: tuple[str, ...] = field(default=(), compare=False)  # which may ask for arithmetic that we lack

    @property
    def expert_width(self) -> int:
        """The width of a routed expert's input and output."""
        return self.routed_expert_hidden_size or self.hidden_size

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "KimiConfig":
        """Reads a parsed config.json. Raises if it is invalid or asks for a feature that is not implemented."""
        text = Keys(text_config(config))
        _refuse_unsupported(config, text.values)
        kda = Keys(text.get("linear_attn_config", dict))
        dsa = Keys(text.get("dsa_config", dict, REQUIRED if config["model_type"] == "kimi_k31" else {}))
        layers = text.count("num_hidden_layers")
        first_moe = text.count("first_k_dense_replace", 0, minimum=0)
        moe_interval = text.count("moe_layer_freq", 1)
        activation = Activation()
        if text.values["hidden_act"] == "situ":
            activation = Activation(
                text.number("activation_situ_beta"), text.number("activation_situ_linear_beta", 0.0)
            )
        result = cls(
            vocab_size=text.count("vocab_size"),
            hidden_size=text.count("hidden_size"),
            num_hidden_layers=layers,
            rms_norm_eps=text.number("rms_norm_eps", 1e-5),
            attn_res_block_size=text.count("attn_res_block_size", None),
            activation=activation,
            kda_layers=_kda_layers(kda, layers),
            kda_heads=kda.count("num_heads"),
            kda_head_dim=kda.count("head_dim"),
            conv_kernel_size=kda.count("short_conv_kernel_size", 4, minimum=2),
            gate_lower_bound=kda.number("gate_lower_bound", None),
            use_full_rank_gate=kda.get("use_full_rank_gate", bool, False),
            num_attention_heads=text.count("num_attention_heads"),
            q_lora_rank=text.count("q_lora_rank", None),
            kv_lora_rank=text.count("kv_lora_rank"),
            qk_nope_head_dim=text.count("qk_nope_head_dim"),
            qk_rope_head_dim=text.count("qk_rope_head_dim"),
            v_head_dim=text.count("v_head_dim"),
            mla_use_output_gate=text.get("mla_use_output_gate", bool, False),
            split_kv_b=text.get("split_kv_b", bool, False),
            indexing=_indexing(dsa),
            intermediate_size=text.count("intermediate_size"),
            moe_layers=tuple(i for i in range(first_moe, layers) if i % moe_interval == 0),
            num_experts=text.count("num_experts"),
            num_experts_per_token=text.count("num_experts_per_token"),
            num_shared_experts=text.count("num_shared_experts", 0, minimum=0),
            moe_intermediate_size=text.count("moe_intermediate_size"),
            routed_expert_hidden_size=text.count("routed_expert_hidden_size", None),
            latent_moe_use_norm=text.get("latent_moe_use_norm", bool, False),
            moe_renormalize=text.get("moe_renormalize", bool, True),
            routed_scaling_factor=text.number("routed_scaling_factor", 1.0),
        )
        if result.rms_norm_eps <= 0:
            raise CheckpointError(
                "The model's config has an rms_norm_eps that is not positive. Restore its own config."
            )
        if result.num_experts_per_token > result.num_experts:
            raise CheckpointError("The model's config has num_experts_per_token above num_experts. Lower it.")
        if result.gate_lower_bound is not None and result.gate_lower_bound >= 0:
            raise UnsupportedError("The model's gate_lower_bound is not negative: KDA's state would not decay.")
        if result.indexing and not result.q_lora_rank:
            raise UnsupportedError("The model's dsa_config needs a q_lora_rank: its indexer reads that latent.")
        unknown = [
            *unknown_in("", {**config, **text.values}, {*text.read, *_SUPPORTED}),
            *unknown_in("linear_attn_config", kda.values, {*kda.read, *_SUPPORTED_IN_KDA}),
            *unknown_in("dsa_config", dsa.values, {*dsa.read, *_SUPPORTED_IN_DSA}),
            *unknown_in("vision_config", Keys(config).get("vision_config", dict, {}), vision.KEYS),
        ]
        return replace(result, unknown_keys=tuple(unknown))


def is_kimi(config: Mapping[str, Any]) -> bool:
    """Returns whether a config describes Kimi K3, K3.1 or Kimi-Linear."""
    return config.get("model_type") in _MODEL_TYPES or text_config(config).get("model_type") == "kimi_linear"


def _refuse_unsupported(config: Mapping[str, Any], text: Mapping[str, Any]) -> None:
    """Raises an error that lists every setting in the config that mlx_kimi does not implement."""
    unsupported = [(key, text.get(key)) for key, values in _SUPPORTED.items() if text.get(key) not in values]
    if config.get("model_type") not in _MODEL_TYPES:
        unsupported.append(("model_type", config.get("model_type")))
    for name, supported in (("dsa_config", _SUPPORTED_IN_DSA), ("linear_attn_config", _SUPPORTED_IN_KDA)):
        section = Keys(text).get(name, dict, {})
        unsupported += [(key, section[key]) for key, value in supported.items() if section.get(key, value) != value]
    names = Keys(config).get("architectures", list, [])
    unsupported += [("architectures", name) for name in names if str(name) not in _ARCHITECTURES]
    if text.get("num_key_value_heads") not in (None, text.get("num_attention_heads")):
        unsupported.append(("num_key_value_heads", text["num_key_value_heads"]))
    if unsupported:
        listed = ", ".join(f"{key} = {value!r}" for key, value in unsupported)
        raise UnsupportedError(
            f"The model's config asks for {listed}, which mlx_kimi does not compute. "
            "Use a Kimi K3 or Kimi-Linear checkpoint with its own config."
        )


def _indexing(dsa: Keys) -> Indexing | None:
    if not dsa.values:
        return None
    return Indexing(dsa.count("index_num_heads"), dsa.count("index_head_dim"), dsa.count("index_topk"))


def _kda_layers(kda: Keys, layers: int) -> frozenset[int]:
    """Returns the KDA layers' indices from 0, after checking that the config gives every layer exactly one kind."""
    linear, full = kda.get("kda_layers", list), kda.get("full_attn_layers", list)
    listed = linear + full
    if len(listed) != layers or any(type(i) is not int for i in listed) or sorted(listed) != [*range(1, layers + 1)]:
        raise CheckpointError(
            f"The model's kda_layers and full_attn_layers must together name layers 1 to {layers} "
            "(num_hidden_layers), each once. Restore the model's own config."
        )
    return frozenset(i - 1 for i in linear)
