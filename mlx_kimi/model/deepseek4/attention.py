"""DeepSeek-V4's attention. One vector a token is both key and value, for all heads.

A token attends to a sliding window of those, and to a sink. In most layers it also attends to the past compressed: each
group of `ratio` tokens becomes one vector, a softmax-weighted average for each channel. Where the ratio is 4, groups
overlap, and an indexer with its own compressed keys chooses among them. The last channels are rotated by position, and
the result is rotated back.
"""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.deepseek4 import INDEXED_RATIO, DeepseekV4Config
from mlx_kimi.kernels import Kernels
from mlx_kimi.kernels.window_attention import Past, Window
from mlx_kimi.model import sparse_attention
from mlx_kimi.model.cache import RecurrentCache, State
from mlx_kimi.model.latent_cache import LatentCache
from mlx_kimi.model.layers import Linear, RMSNorm, Weight, rotate
from mlx_kimi.quants import Dense
from mlx_kimi.utils.memory import from_numpy

Caches = dict[str, RecurrentCache | LatentCache]


def frequencies(config: DeepseekV4Config, compressed: bool) -> np.ndarray:
    """Layers that compress have a base of their own, with the slow channels stretched by YaRN."""
    width, base = config.qk_rope_head_dim, config.compress_rope_theta if compressed else config.rope_theta
    plain = base ** (-np.arange(0, width, 2) / width)
    if not compressed:
        return plain
    betas = config.yarn_beta_fast, config.yarn_beta_slow
    fast, slow = (width * math.log(config.yarn_context / (2 * math.pi * beta)) / (2 * math.log(base)) for beta in betas)
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
    stretched = ((np.arange(len(plain)) - low) / (high - low or 1e-3)).clip(0, 1)
    return plain * (1 - stretched + stretched / config.yarn_factor)


def turned(x: mx.array, positions: np.ndarray, rates: np.ndarray) -> mx.array:
    """x is [positions, …, width]."""
    angles = (positions[:, None] * rates).reshape(len(x), *[1] * (x.ndim - 2), -1)
    return mx.concatenate([x[..., : -2 * len(rates)], rotate(x[..., -2 * len(rates) :], angles)], axis=-1)


def slide_window(cache: RecurrentCache, new: mx.array) -> mx.array:
    """Advances a cache of a sequence's last rows. Returns the rows that it held, followed by the new ones."""
    (held,) = cache.state
    rows = mx.concatenate([held, new.astype(mx.float32)])
    size = len(held)

    def last_rows(state: State, start: int, end: int) -> tuple[None, State]:
        window = rows[mx.arange(size) + end]  # a copy, since a slice would keep all of `rows` alive
        mx.async_eval(window)
        return None, (window,)

    cache.scan(last_rows, len(new))
    return rows


class Attention(nn.Module):
    """The base of a block, because the checkpoint names a block's tensors without nesting them."""

    def __init__(self, config: DeepseekV4Config, ratio: int, kernels: Kernels) -> None:
        super().__init__()
        c, width = config, config.hidden_size
        self.config, self.ratio, self.kernels, self.rates = config, ratio, kernels, frequencies(config, ratio > 0)
        self.attn_q_a = Linear(width, c.q_lora_rank, kernels)
        self.attn_q_a_norm = RMSNorm(c.q_lora_rank, c.rms_norm_eps, kernels)
        self.attn_q_b = Linear(c.q_lora_rank, c.num_attention_heads * c.head_dim, kernels)
        self.attn_kv = Linear(width, c.head_dim, kernels)
        self.attn_kv_a_norm = RMSNorm(c.head_dim, c.rms_norm_eps, kernels)
        self.attn_sinks = Weight(c.num_attention_heads)
        self.attn_output_a = Linear(
            c.num_attention_heads * c.head_dim // c.o_groups, c.o_groups * c.o_lora_rank, kernels
        )
        self.attn_output_b = Linear(c.o_groups * c.o_lora_rank, width, kernels)
        self.spans = 2 if ratio == INDEXED_RATIO else 1  # groups that a compressed vector covers
        self.compressors = (("attn", c.head_dim), ("indexer", c.index_head_dim))[: self.spans if ratio else 0]
        for name, size in self.compressors:
            self[f"{name}_compressor_kv"] = Linear(width, self.spans * size, kernels, min_bits=8)
            self[f"{name}_compressor_gate"] = Linear(width, self.spans * size, kernels, min_bits=8)
            self[f"{name}_compressor_ape"] = Weight(ratio, self.spans * size)
            self[f"{name}_compressor_norm"] = RMSNorm(size, c.rms_norm_eps, kernels)
        if ratio == INDEXED_RATIO:
            queries = Linear(c.q_lora_rank, c.index_n_heads * c.index_head_dim, kernels, min_bits=8)
            self.indexer = {"attn_q_b": queries, "proj": Linear(width, c.index_n_heads, kernels, min_bits=8)}

    def make_caches(self, dtype: mx.Dtype) -> Caches:
        caches: Caches = {"window": RecurrentCache(mx.zeros((self.config.sliding_window, self.config.head_dim)))}
        for name, size in self.compressors:
            caches[f"{name} inputs"] = RecurrentCache(mx.zeros((self.spans * self.ratio, 2 * self.spans * size)))
            caches[name] = LatentCache(Dense(dtype), self.ratio)
        return caches

    def attend(self, x: mx.array, caches: dict) -> mx.array:
        c, window = self.config, self.config.sliding_window
        positions = caches["window"].offset + np.arange(len(x))
        latent = self.attn_q_a_norm(self.attn_q_a(x))
        recent = slide_window(caches["window"], turned(self.attn_kv_a_norm(self.attn_kv(x)), positions, self.rates))
        for name, _ in self.compressors:
            self._compress(name, x, caches[f"{name} inputs"], caches[name])
        q = self.attn_q_b(latent).reshape(len(x), c.num_attention_heads, -1)
        index = [self["indexer"]["attn_q_b"](latent), self["indexer"]["proj"](x)] if "indexer" in self else []
        runs = []
        for start in range(0, len(x), sparse_attention.RUN):
            run = slice(start, start + sparse_attention.RUN)
            queries = turned(
                mx.fast.rms_norm(q[run].astype(mx.float32), None, c.rms_norm_eps), positions[run], self.rates
            )
            # Of `recent`, from this run's first window on. Before the sequence's start it holds zeros.
            rows = [range(max(i, i + window - 1 - at), i + window) for i, at in enumerate(positions[run].tolist())]
            near = Window(recent[start + 1 : start + window + len(rows)], rows)
            past = self._past(positions[run], [array[run] for array in index], caches)
            out, log_sum = self.kernels.window_attention(queries, near, past, c.head_dim**-0.5)
            out = out * mx.sigmoid(log_sum - self.attn_sinks.weight[:, None])  # the sink takes its share
            runs.append(turned(out, -positions[run], self.rates).astype(x.dtype))
            mx.async_eval(runs[-1])
        groups = mx.concatenate(runs).reshape(len(x), c.o_groups, -1)
        return self.attn_output_b(
            self.kernels.per_head(groups, self.attn_output_a.matrix, range(c.o_lora_rank), False).flatten(1)
        )

    def _compress(self, name: str, x: mx.array, history: RecurrentCache, cache: LatentCache) -> None:
        """Adds a vector for each group that these tokens complete."""
        ratio, span, first = self.ratio, self.spans * self.ratio, history.offset
        rows = slide_window(
            history, mx.concatenate([self[f"{name}_compressor_{part}"](x) for part in ("kv", "gate")], axis=1)
        )
        groups = np.arange(first // ratio, history.offset // ratio)
        if len(groups):
            positions = (groups[:, None] + 1) * ratio - span + np.arange(span)
            values, gates = mx.split(rows[from_numpy(positions - first + span)], 2, axis=-1)
            gates = gates + mx.tile(self[f"{name}_compressor_ape"].weight, (self.spans, 1))
            if self.spans == 2:  # a token's first half counts in the next group, and its second in its own
                half = values.shape[-1] // 2
                values, gates = (
                    mx.concatenate([a[:, :ratio, :half], a[:, ratio:, half:]], axis=1) for a in (values, gates)
                )
            shares = mx.softmax(mx.where(from_numpy(positions)[..., None] < 0, -mx.inf, gates), axis=1)
            cache.append(
                turned(self[f"{name}_compressor_norm"]((shares * values).sum(axis=1)), groups * ratio, self.rates)
            )
        cache.offset = history.offset

    def _past(self, positions: np.ndarray, index: list[mx.array], caches: dict) -> Past:
        """The compressed vectors that each of these tokens sees."""
        c = self.config
        if not self.ratio:
            return Past([], [0] * len(positions), None)
        visible, chosen = ((positions + 1) // self.ratio).tolist(), None
        if index and max(visible) > c.index_topk:
            queries = turned(index[0].reshape(len(positions), c.index_n_heads, -1), positions, self.rates)
            chosen = sparse_attention.choose(queries, index[1], caches["indexer"], visible, c.index_topk, self.kernels)
        return Past(caches["attn"].pages(c.head_dim), visible, chosen)
