"""The hyperparameters of the vision tower and projector, in K3's design or in Kimi K2.5's, which GLM-5.2 has."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from mlx_kimi.configs.common import Keys
from mlx_kimi.errors import UnsupportedError

MERGE = 2  # One image token merges a square of MERGE × MERGE patches.
# Config keys that change the arithmetic, each with the only value that we implement.
_SUPPORTED = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "patch_embed_proj_bias": False,
    "merge_kernel_size": [MERGE, MERGE],
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}


@dataclass(frozen=True)
class VisionConfig:
    """The sizes of the vision tower (`vt_`) and its projector. The defaults are those of the released K3."""

    patch_size: int = 14
    init_pos_emb_height: int = 64
    init_pos_emb_width: int = 64
    vt_hidden_size: int = 1024
    qkv_hidden_size: int = 1536
    vt_num_attention_heads: int = 12
    vt_num_hidden_layers: int = 27
    vt_intermediate_size: int = 4096
    text_hidden_size: int = 7168
    projector_ln_eps: float = 1e-5
    is_k25: bool = False

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "VisionConfig":
        """Reads the "vision_config" section of a model's config. Absent keys take their defaults."""
        keys = Keys(Keys(config).get("vision_config", dict, {}))
        unsupported = [key for key, value in _SUPPORTED.items() if keys.values.get(key, value) != value]
        if unsupported:
            listed = ", ".join(f"{key} = {keys.values[key]!r}" for key in unsupported)
            raise UnsupportedError(f"The vision_config asks for {listed}, which mlx_kimi does not compute.")
        readers: dict[Any, Any] = {int: keys.count, float: keys.number}
        sizes = {each.name: readers[each.type](each.name, each.default) for each in fields(cls) if each.type in readers}
        return cls(**sizes, is_k25=keys.get("design", str, "k3") == "k25")


KEYS = {"design", *_SUPPORTED, *(each.name for each in fields(VisionConfig))}
