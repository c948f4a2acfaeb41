"""Kimi K3 and Kimi-Linear: one architecture, switched by its config. Attribute names mirror the checkpoint's.

Activations are [tokens, width], with no batch axis: see `model/batching.py`.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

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
from mlx_kimi.model.module import Module
from mlx_kimi.model.network import Block, ImageEmbeddings, Network, OnProgress, part_of, take_rows
from mlx_kimi.quants import Affine, Dense

Cache = KDACache | LatentCache


def attention_residual_weights(config: KimiConfig) -> tuple[Weight | None, Weight | None]:
    """Returns the norm and the projection that score one attention residual, or two Nones if the model has none."""
    if not config.attn_res_block_size:
        return None, None
    return Weight(config.hidden_size), Weight(1, config.hidden_size)


class Layer(Module):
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
        x = self._attend(stream, caches)
        stream.add(self.mlp(x) if "mlp" in self else self.block_sparse_moe(x, next_moe))

    def sweep(self, streams: Sequence[Residuals], caches: Sequence[list[Cache]], progress: OnProgress) -> None:
        """Does the same for all the blocks of rows of a long pass, each of which has a stream and caches."""
        is_dense = "mlp" in self  # Otherwise the routed experts are about half of the work.

        def attended() -> Iterator[mx.array]:
            for i, stream in enumerate(streams):
                yield self._attend(stream, caches[i])
                progress((i + 1) / len(streams) / (1 if is_dense else 2))

        if is_dense:
            outputs: Iterator[mx.array] = map(self.mlp, attended())
        else:
            outputs = self.block_sparse_moe.sweep(attended(), part_of(progress, 1, 2))
        for stream, output in zip(streams, outputs, strict=True):
            stream.add(output)
            mx.eval(output)

    def _attend(self, stream: Residuals, caches: list[Cache]) -> mx.array:
        """Adds the attention's output to `stream`, and returns the input of the second sublayer."""
        x = stream.read(self.self_attention_res_norm, self.self_attention_res_proj, self.input_layernorm)
        if self.starts_block:
            stream.start_block()
        stream.add(self.self_attn(x, *caches))
        return stream.read(self.mlp_res_norm, self.mlp_res_proj, self.post_attention_layernorm)


class Transformer(Module):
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
        stream = self._embed(ids, images)
        next_moe = {i: self.layers[j].block_sparse_moe for i, j in pairwise(self.config.moe_layers)}
        for index, caches in enumerate(self._by_layer(cache)):
            self.layers[index](stream, caches, next_moe.get(index))
        return self._final_hidden(stream)

    def sweep(self, blocks: Sequence[Block], progress: OnProgress) -> Iterator[mx.array]:
        """Takes all the blocks through one layer before the next. Yields the hidden states that each block asks for."""
        streams = [self._embed(block.ids, block.images) for block in blocks]
        caches = zip(*(self._by_layer(block.cache) for block in blocks), strict=True)
        for index, layer_caches in enumerate(caches):
            self.layers[index].sweep(streams, layer_caches, part_of(progress, index, len(self.layers)))
        for block in blocks:
            stream = streams.pop(0)
            if block.logit_rows is None or len(block.logit_rows):
                yield take_rows(self._final_hidden(stream), block.logit_rows)

    def _embed(self, ids: mx.array, images: ImageEmbeddings) -> Residuals:
        x = self.embed_tokens(ids)
        for start, embeddings in images:
            x[start : start + len(embeddings)] = embeddings.astype(x.dtype)
        return Residuals(x, self.kernels)

    def _by_layer(self, cache: list[Cache]) -> Iterator[list[Cache]]:
        """Yields each layer's caches. In the flat list, K3.1's indexer caches follow all the attention caches."""
        index_keys = iter(cache[len(self.layers) :])
        for index, layer in enumerate(self.layers):
            yield [cache[index], next(index_keys)] if "indexer" in layer.self_attn else [cache[index]]

    def _final_hidden(self, stream: Residuals) -> mx.array:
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
        return self.lm_head(take_rows(self.model(ids, cache, images), logit_rows))

    def sweep(self, blocks: Sequence[Block], progress: OnProgress) -> mx.array:
        return mx.concatenate([self.lm_head(hidden) for hidden in self.model.sweep(blocks, progress)])

    def decoder_layers(self) -> list[Layer]:
        return self.model.layers

    def hidden_state(self, arguments: tuple[Any, ...], result: None) -> mx.array:
        return mx.stack(arguments[0].terms).sum(axis=0)  # The layer has added to its `Residuals`.

    def make_cache(self) -> list[LayerCache]:
        config = self.config
        cache: list[LayerCache] = [
            KDACache(config) if i in config.kda_layers else LatentCache(self.latents)
            for i in range(config.num_hidden_layers)
        ]
        cache += [LatentCache(self.index_keys) for layer in self.model.layers if "indexer" in layer.self_attn]
        return cache
