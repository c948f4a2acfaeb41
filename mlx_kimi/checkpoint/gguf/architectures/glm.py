"""Reads GLM-5 and GLM-5.2 GGUFs (`glm-dsa`) into the config and tensor names of mlx-lm's `glm_moe_dsa`."""

from typing import Any

from mlx_kimi.checkpoint.gguf import common, deepseek_family
from mlx_kimi.checkpoint.gguf.common import Keys
from mlx_kimi.checkpoint.ranges import Bank, Tensor

GGUF_NAMES = ("glm-dsa",)


def glm_5_2_indexers(layers: int) -> list[bool]:
    """Returns, for each layer of GLM-5.2, whether it has an indexer: the first three do, and then every fourth."""
    return [max(i - 2, 0) % 4 == 0 for i in range(layers)]


def _layers_with_indexer(keys: Keys, tensors: dict[str, Tensor], layers: int) -> list[bool]:
    """Returns, for each layer, whether it runs a sparse-attention indexer.

    In GLM-5 every layer does. In GLM-5.2 most layers reuse the selection of the last layer that has one. Some GLM-5.2
    builds copy the indexer's tensors to all layers without saying so, and only the context length tells them from
    GLM-5.
    """
    stated = keys.get("attention.indexer.types")
    if stated is not None:
        return list(map(bool, stated[:layers]))
    present = [f"blk.{i}.indexer.attn_k.weight" in tensors for i in range(layers)]
    if all(present) and layers == 78 and keys["context_length"] >= 2**20:
        return glm_5_2_indexers(layers)
    return present


def read(keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the model's config and its non-expert tensors."""
    keys.require("expert_gating_func", 2)  # 2 means that router scores are a sigmoid.
    layers = common.count_layers(keys, tensors, banks)
    has_indexer = _layers_with_indexer(keys, tensors, layers)

    def is_used(name: str) -> bool:
        """Returns False for the tensors of indexers that do not run."""
        number, rest = common.split_name(name)
        return number is None or number >= layers or has_indexer[number] or not rest.startswith("indexer.")

    used = {name: tensor for name, tensor in tensors.items() if is_used(name)}
    config, trunk = deepseek_family.read(keys, used, banks, layers)
    return config | {
        "model_type": "glm_moe_dsa",
        "rope_parameters": deepseek_family.rope(keys),
        "index_n_heads": keys["attention.indexer.head_count"],
        "index_head_dim": keys["attention.indexer.key_length"],
        "index_topk": keys.count("attention.indexer.top_k", 2**31),
        "indexer_types": ["full" if full else "shared" for full in has_indexer],
    }, trunk
