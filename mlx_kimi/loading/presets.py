"""Published models, as checkpoints that have shapes but no files."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.checkpoint import Bank, Checkpoint, Extent, Record, Tensor
from mlx_kimi.checkpoint.gguf.architectures.glm import GLM_ROUTING, glm_5_2_indexers
from mlx_kimi.configs.deepseek4 import DeepseekV4Config
from mlx_kimi.configs.kimi import KimiConfig, is_kimi
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.kernels import plain_kernels
from mlx_kimi.loading.parameters import parameters
from mlx_kimi.model.deepseek4.model import DeepseekV4
from mlx_kimi.model.kimi.model import Kimi
from mlx_kimi.quants import GGML, Dense, Encoding, ExpertLayout, Mxfp4

_NOWHERE = Path()


def _config(layers: int, heads: int, gates: dict[str, Any], **sizes: Any) -> dict[str, Any]:
    full = [*range(4, layers, 4), layers]
    kda = {"full_attn_layers": full, "kda_layers": [i for i in range(1, layers) if i not in full]}
    return {
        "model_type": "kimi_linear",
        "vocab_size": 163840,
        "max_position_embeddings": 2**20,
        "num_hidden_layers": layers,
        "linear_attn_config": {**kda, "num_heads": heads, "head_dim": 128, **gates},
        "num_attention_heads": heads,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
        **sizes,
    }


_K3 = _config(
    93,
    96,
    {"gate_lower_bound": -5.0, "use_full_rank_gate": True},
    hidden_size=7168,
    attn_res_block_size=12,
    hidden_act="situ",
    activation_situ_beta=4.0,
    activation_situ_linear_beta=25.0,
    q_lora_rank=1536,
    mla_use_output_gate=True,
    intermediate_size=33792,
    num_experts=896,
    num_experts_per_token=16,
    num_shared_experts=2,
    moe_intermediate_size=3072,
    routed_expert_hidden_size=3584,
    latent_moe_use_norm=True,
)
_LINEAR = _config(
    27,
    32,
    {},
    hidden_size=2304,
    hidden_act="silu",
    intermediate_size=9216,
    num_experts=256,
    num_experts_per_token=8,
    num_shared_experts=1,
    moe_intermediate_size=1024,
    routed_scaling_factor=2.446,
)
_K31 = _K3 | {"dsa_config": {"index_num_heads": 32, "index_head_dim": 128, "index_topk": 2048}}
_GLM = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "num_hidden_layers": 78,
    "max_position_embeddings": 2**20,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "attention_bias": False,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "indexer_types": ["full" if own else "shared" for own in glm_5_2_indexers(78)],
    "first_k_dense_replace": 3,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    **GLM_ROUTING,
}
_DEEPSEEK = {"model_type": "deepseek4", "max_position_embeddings": 2**20}


class Preset(NamedTuple):
    config: dict[str, Any]
    trunk: Encoding
    experts: tuple[Encoding, ...]  # of gate, up and down
    vision: int = 0  # weights of the tower and the projector


_BF16, _TWO_BITS = Dense(mx.bfloat16), (GGML["IQ2_XXS"], GGML["IQ2_XXS"], GGML["Q2_K"])
PRESETS = {
    "kimi-k3": Preset(_K3, _BF16, (Mxfp4(),) * 3, 447_358_976),
    "kimi-k3.1": Preset(_K31, _BF16, (Mxfp4(),) * 3, 447_358_976),
    "kimi-linear": Preset(_LINEAR, _BF16, (_BF16,) * 3),
    "glm-5.2": Preset(_GLM, GGML["Q8_0"], _TWO_BITS),
    "deepseek-v4": Preset(_DEEPSEEK, GGML["Q8_0"], _TWO_BITS),
}


def preset_name(model: object) -> str | None:
    """However it is punctuated, and with or without the Pro of K3.1 or the Flash of V4."""

    def bare(name: str) -> str:
        return re.sub(r"[-_. ]|pro$(?<=1.pro)|flash$", "", name.lower())

    return next((name for name in PRESETS if isinstance(model, str) and bare(model) == bare(name)), None)


@dataclass
class _AbsentBank(Bank):
    def record(self, expert: int) -> Record:
        return Record((Extent(_NOWHERE, 0, self.layout.nbytes),), ())

    def extent(self) -> tuple[int, int]:
        return self.layout.nbytes, 1

    def check(self, expert: int, data: list[np.ndarray], checksum: bool) -> None:
        """There is nothing to read."""


def _network(config: dict[str, Any]) -> nn.Module:
    if is_kimi(config):
        return Kimi(KimiConfig.from_dict(config), plain_kernels(), mx.float32)
    if config is _DEEPSEEK:
        return DeepseekV4(DeepseekV4Config(), plain_kernels(), mx.float32)
    from mlx_kimi.model.hosted.model import Hosted  # importing mlx-lm takes seconds

    hosted = Hosted(config)
    hosted.adopt(set(), plain_kernels(), mx.float32)
    return hosted.inner


def preset(name: str) -> Checkpoint:
    config, stored, experts, vision = PRESETS[name]

    def tensor(shape: tuple[int, ...]) -> Tensor:
        own = Tensor(shape, stored if len(shape) > 1 and shape[-1] % 32 == 0 else _BF16, ())
        return replace(own, extents=(Extent(_NOWHERE, 0, own.encoding.nbytes(own.rows, own.cols)),))

    network = _network(config)
    banks: dict[int, Bank] = {
        own.layer: _AbsentBank(own.layer, own.count, ExpertLayout(own.width, own.inner, *experts))
        for own in network.modules()
        if isinstance(own, StreamedExperts)
    }
    trunk = {parameter.name: tensor(parameter.shape) for parameter in parameters(network)}
    return Checkpoint(
        _NOWHERE, config, trunk, {"vision_tower": tensor((vision // 1024, 1024))} if vision else {}, banks
    )
