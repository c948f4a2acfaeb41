"""Kimi K3 and Kimi-Linear: one architecture, switched by its config. Attribute names mirror the checkpoint's.

Activations are [tokens, width], with no batch axis: see `model/batching.py`.
"""

from itertools import pairwise

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.cache import LayerCache
from mlx_kimi.model.kimi.kda import KDA, KDACache
from mlx_kimi.model.kimi.mla import MLA
from mlx_kimi.model.kimi.moe import MoE
from mlx_kimi.model.kimi.residuals import Residuals
from mlx_kimi.model.latent_cache import LatentCache
from mlx_kimi.model.layers import Embedding, FeedForward, Linear, RMSNorm, Weight
from mlx_kimi.model.network import ImageEmbeddings, Network
from mlx_kimi.quants import Affine, Dense
from mlx_kimi.utils.memory import from_numpy

Cache = KDACache | LatentCache


def attention_residual_weights(config: KimiConfig) -> tuple[Weight | None, Weight | None]:
    """Returns the norm and the projection that score one attention residual, or two Nones if the model has none."""
    if not config.attn_res_block_size:
        return None, None
    return Weight(config.hidden_size), Weight(1, config.hidden_size)


class Layer(nn.Module):
    """A decoder layer: KDA or MLA attention, and then a mixture of experts or a dense MLP."""

    def __init__(self, config: KimiConfig, index: int, kernels: Kernels) -> None:
        super().__init__()
        width = config.hidden_size
        block_size = config.attn_res_block_size
        self.starts_block = block_size is not None and index % block_size == 0
        self.self_attention_res_norm, self.self_attention_res_proj = attention_residual_weights(config)
        self.input_layernorm = RMSNorm(width, config.rms_norm_eps, kernels)
        self.self_attn: nn.Module = KDA(config, kernels) if index in config.kda_layers else MLA(config, kernels)
        self.mlp_res_norm, self.mlp_res_proj = attention_residual_weights(config)
        self.post_attention_layernorm = RMSNorm(width, config.rms_norm_eps, kernels)
        if index in config.moe_layers:
            self.block_sparse_moe = MoE(config, index, kernels)
        else:
            self.mlp = FeedForward(width, config.intermediate_size, config.activation, kernels)

    def __call__(self, stream: Residuals, caches: list[Cache], next_moe: MoE | None) -> None:
        """Adds both sublayers' outputs to `stream`. `next_moe` is used only to predict the experts to prefetch."""
        x = stream.read(self.self_attention_res_norm, self.self_attention_res_proj, self.input_layernorm)
        if self.starts_block:
            stream.start_block()
        stream.add(self.self_attn(x, *caches))
        x = stream.read(self.mlp_res_norm, self.mlp_res_proj, self.post_attention_layernorm)
        stream.add(self.mlp(x) if "mlp" in self else self.block_sparse_moe(x, next_moe))


class Transformer(nn.Module):
    """The model without its output layer: from token ids to the final, normalized hidden states."""

    def __init__(self, config: KimiConfig, kernels: Kernels, dtype: mx.Dtype) -> None:
        super().__init__()
        self.config = config
        self.kernels = kernels
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, dtype)
        self.layers = [Layer(config, index, kernels) for index in range(config.num_hidden_layers)]
        self.output_attn_res_norm, self.output_attn_res_proj = attention_residual_weights(config)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, kernels)

    def __call__(self, ids: mx.array, cache: list[Cache], images: ImageEmbeddings = ()) -> mx.array:
        x = self.embed_tokens(ids)
        for start, embeddings in images:
            x[start : start + len(embeddings)] = embeddings.astype(x.dtype)
        stream = Residuals(x, self.kernels)
        next_moe = {i: self.layers[j].block_sparse_moe for i, j in pairwise(self.config.moe_layers)}
        index_keys = iter(cache[len(self.layers) :])  # K3.1's indexer caches follow all the attention caches.
        for index, layer in enumerate(self.layers):
            caches = [cache[index]]
            if "indexer" in layer.self_attn:
                caches.append(next(index_keys))
            layer(stream, caches, next_moe.get(index))
        return stream.read(self.output_attn_res_norm, self.output_attn_res_proj, self.norm)


class Kimi(Network):
    """The whole text model, from token ids to logits. `latents` is the encoding of the MLA layers' caches."""

    def __init__(
        self, config: KimiConfig, kernels: Kernels, dtype: mx.Dtype, latents: Dense | Affine | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.latents = latents or Dense(dtype)
        # The encoding of the indexers' key caches, which are never quantized.
        self.index_keys = self.latents if isinstance(self.latents, Dense) else Dense(mx.float16)
        self.model = Transformer(config, kernels, dtype)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, kernels, min_bits=8)

    def __call__(
        self, ids: mx.array, cache: list[Cache], logit_rows: np.ndarray | None, images: ImageEmbeddings = ()
    ) -> mx.array:
        hidden = self.model(ids, cache, images)
        return self.lm_head(hidden if logit_rows is None else hidden[from_numpy(logit_rows)])

    def make_cache(self) -> list[LayerCache]:
        config = self.config
        cache: list[LayerCache] = [
            KDACache(config) if i in config.kda_layers else LatentCache(self.latents)
            for i in range(config.num_hidden_layers)
        ]
        cache += [LatentCache(self.index_keys) for layer in self.model.layers if "indexer" in layer.self_attn]
        return cache
