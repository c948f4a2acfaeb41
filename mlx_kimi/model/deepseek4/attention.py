"""DeepSeek-V4's attention. Each token has one vector, which is both key and value for all heads.

A token attends to a sliding window of those vectors, and to an attention sink. In most layers it also attends to a
compressed past: each group of `ratio` tokens becomes one vector, a softmax-weighted average in each channel. Where the
ratio is 4, the groups overlap, and an indexer with separate compressed keys chooses which of them to attend to.

RoPE is applied to the last channels of the queries and the vectors. Since the vectors are the values too, the inverse
rotation is applied to the output. The vectors, and the indexer's queries and keys, are then rounded: see `rounding.py`.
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
from mlx_kimi.model.deepseek4.rounding import round_for_indexer, round_kv
from mlx_kimi.model.latent_cache import LatentCache
from mlx_kimi.model.layers import Linear, RMSNorm, Weight, rope
from mlx_kimi.quants import Dense
from mlx_kimi.utils.memory import from_numpy

Caches = dict[str, RecurrentCache | LatentCache]  # one layer's caches, by name: see `Attention.make_caches`


def rope_frequencies(config: DeepseekV4Config, compressed: bool) -> np.ndarray:
    """Returns RoPE's angle per position for each pair of channels.

    Layers with a compressed past use a different base, and YaRN scales down their low frequencies.
    """
    width = config.qk_rope_head_dim
    base = config.compress_rope_theta if compressed else config.rope_theta
    frequencies = base ** (-np.arange(0, width, 2) / width)
    if not compressed:
        return frequencies

    def pair_with(rotations: float) -> float:
        """Returns the index of the pair of channels that makes this many rotations over YaRN's original context."""
        return width * math.log(config.yarn_context / (2 * math.pi * rotations)) / (2 * math.log(base))

    low = max(math.floor(pair_with(config.yarn_beta_fast)), 0)
    high = min(math.ceil(pair_with(config.yarn_beta_slow)), width - 1)
    ramp = ((np.arange(len(frequencies)) - low) / (high - low or 1e-3)).clip(0, 1)
    return frequencies * (1 - ramp + ramp / config.yarn_factor)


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
    """One layer's attention. `ratio` is the number of tokens in a compressed group, or 0 for a window alone.

    `Layer` inherits from this class instead of holding one, because the checkpoint's names within a layer are flat.
    """

    def __init__(self, config: DeepseekV4Config, ratio: int, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.ratio = ratio
        self.kernels = kernels
        self.frequencies = rope_frequencies(config, compressed=ratio > 0)
        width, heads, head_dim = config.hidden_size, config.num_attention_heads, config.head_dim
        output_rank = config.o_groups * config.o_lora_rank
        self.attn_q_a = Linear(width, config.q_lora_rank, kernels)
        self.attn_q_a_norm = RMSNorm(config.q_lora_rank, config.rms_norm_eps, kernels)
        self.attn_q_b = Linear(config.q_lora_rank, heads * head_dim, kernels)
        self.attn_kv = Linear(width, head_dim, kernels)
        self.attn_kv_a_norm = RMSNorm(head_dim, config.rms_norm_eps, kernels)
        self.attn_sinks = Weight(heads)
        self.attn_output_a = Linear(heads * head_dim // config.o_groups, output_rank, kernels)
        self.attn_output_b = Linear(output_rank, width, kernels)

        self.groups_per_vector = 2 if ratio == INDEXED_RATIO else 1  # 2 means that the compressed vectors overlap
        compressors = []
        if ratio:
            compressors.append(("attn", head_dim))
        if ratio == INDEXED_RATIO:
            compressors.append(("indexer", config.index_head_dim))
        self.compressors = tuple(compressors)  # each compressor's name, and the width of the vectors that it makes
        for name, size in self.compressors:
            channels = self.groups_per_vector * size
            self[f"{name}_compressor_kv"] = Linear(width, channels, kernels, min_bits=8)
            self[f"{name}_compressor_gate"] = Linear(width, channels, kernels, min_bits=8)
            self[f"{name}_compressor_ape"] = Weight(ratio, channels)  # the gate's bias for each position in a group
            self[f"{name}_compressor_norm"] = RMSNorm(size, config.rms_norm_eps, kernels)
        if ratio == INDEXED_RATIO:
            index_heads = config.index_n_heads
            self.indexer = {
                "attn_q_b": Linear(config.q_lora_rank, index_heads * config.index_head_dim, kernels, min_bits=8),
                "proj": Linear(width, index_heads, kernels, min_bits=8),
            }

    def make_caches(self, dtype: mx.Dtype) -> Caches:
        """Returns empty caches: the sliding window, and each compressor's latest inputs and finished vectors."""
        caches: Caches = {"window": RecurrentCache(mx.zeros((self.config.sliding_window, self.config.head_dim)))}
        for name, size in self.compressors:
            inputs = mx.zeros((self.groups_per_vector * self.ratio, 2 * self.groups_per_vector * size))
            caches[f"{name} inputs"] = RecurrentCache(inputs)
            caches[name] = LatentCache(Dense(dtype), self.ratio)
        return caches

    def attend(self, x: mx.array, caches: dict) -> mx.array:
        """Returns the attention's output for one sequence's new tokens, and advances that sequence's caches."""
        config = self.config
        positions = caches["window"].offset + np.arange(len(x))
        q_latent = self.attn_q_a_norm(self.attn_q_a(x))
        recent = slide_window(caches["window"], self._encode("attn", self.attn_kv_a_norm(self.attn_kv(x)), positions))
        for name, _ in self.compressors:
            self._compress(name, x, caches[f"{name} inputs"], caches[name])
        q = self.attn_q_b(q_latent).reshape(len(x), config.num_attention_heads, -1)
        index_inputs = []
        if "indexer" in self:
            index_inputs = [self["indexer"]["attn_q_b"](q_latent), self["indexer"]["proj"](x)]

        outputs = []
        for start in range(0, len(x), sparse_attention.QUERY_CHUNK):
            chunk = slice(start, start + sparse_attention.QUERY_CHUNK)
            queries = mx.fast.rms_norm(q[chunk].astype(mx.float32), None, config.rms_norm_eps)
            queries = self._rope(queries, positions[chunk])
            window = self._window(recent, start, positions[chunk])
            past = self._past(positions[chunk], [array[chunk] for array in index_inputs], caches)
            out, log_sum = self.kernels.window_attention(queries, window, past, config.head_dim**-0.5)
            # The sink is one more logit in the softmax, with a value of zero, so it only scales the output down.
            out = out * mx.sigmoid(log_sum - self.attn_sinks.weight[:, None])
            outputs.append(self._rope(out, -positions[chunk]).astype(x.dtype))
            mx.async_eval(outputs[-1])

        # The output projection is low-rank, and its first factor is a separate matrix for each group of heads.
        head_groups = mx.concatenate(outputs).reshape(len(x), config.o_groups, -1)
        return self.attn_output_b(
            self.kernels.per_head(head_groups, self.attn_output_a.matrix, range(config.o_lora_rank), False).flatten(1)
        )

    def _encode(self, user: str, x: mx.array, positions: np.ndarray) -> mx.array:
        """Applies RoPE and then the rounding for `user`, which is "attn" or "indexer"."""
        x = self._rope(x, positions)
        if not self.config.rounds_activations:
            return x
        return round_for_indexer(x) if user == "indexer" else round_kv(x, self.config.qk_rope_head_dim)

    def _rope(self, x: mx.array, positions: np.ndarray) -> mx.array:
        """Applies RoPE to the last channels of x, which is [positions, width] or [positions, heads, width]."""
        rope_width = 2 * len(self.frequencies)
        angles = positions[:, None] * self.frequencies
        if x.ndim == 3:
            angles = angles[:, None]
        return mx.concatenate([x[..., :-rope_width], rope(x[..., -rope_width:], angles)], axis=-1)

    def _window(self, recent: mx.array, start: int, positions: np.ndarray) -> Window:
        """Returns the sliding windows of a chunk of tokens, which begins at new token `start`.

        `recent` is what `slide_window` returned. Its rows from before the sequence's start are zeros, and are left out.
        """
        size = self.config.sliding_window
        # The rows are counted from the start of the chunk's first window.
        rows = [range(max(i, i + size - 1 - position), i + size) for i, position in enumerate(positions.tolist())]
        return Window(recent[start + 1 : start + size + len(rows)], rows)

    def _compress(self, name: str, x: mx.array, history: RecurrentCache, cache: LatentCache) -> None:
        """Runs the compressor `name`: appends a vector to `cache` for each group that the new tokens complete.

        `history` holds the values and gates of the latest tokens, which a later group will still need.
        """
        ratio = self.ratio
        span = self.groups_per_vector * ratio  # the tokens that one compressed vector averages
        first_position = history.offset
        rows = slide_window(
            history, mx.concatenate([self[f"{name}_compressor_kv"](x), self[f"{name}_compressor_gate"](x)], axis=1)
        )
        groups = np.arange(first_position // ratio, history.offset // ratio)
        if len(groups):
            positions = (groups[:, None] + 1) * ratio - span + np.arange(span)  # [groups, span]
            values, gates = mx.split(rows[from_numpy(positions - first_position + span)], 2, axis=-1)
            gates = gates + mx.tile(self[f"{name}_compressor_ape"].weight, (self.groups_per_vector, 1))
            if self.groups_per_vector == 2:
                values, gates = self._overlap(values), self._overlap(gates)
            weights = mx.softmax(mx.where(from_numpy(positions)[..., None] < 0, -mx.inf, gates), axis=1)
            norm = self[f"{name}_compressor_norm"]
            cache.append(self._encode(name, norm((weights * values).sum(axis=1)), groups * ratio))
        cache.offset = history.offset

    def _overlap(self, x: mx.array) -> mx.array:
        """Selects the channels of overlapping groups, from [groups, 2 ratio, 2 width] to [groups, 2 ratio, width].

        A vector takes the first half of the channels from the previous group's tokens, and the second from its group's.
        """
        half = x.shape[-1] // 2
        return mx.concatenate([x[:, : self.ratio, :half], x[:, self.ratio :, half:]], axis=1)

    def _past(self, positions: np.ndarray, index_inputs: list[mx.array], caches: dict) -> Past:
        """Returns the compressed vectors that the tokens at `positions` attend to.

        `index_inputs` is the indexer's queries and head weights for those tokens, or empty if the layer has no indexer.
        """
        config = self.config
        if not self.ratio:
            return Past([], [0] * len(positions), None)
        visible = ((positions + 1) // self.ratio).tolist()
        chosen = None
        if index_inputs and max(visible) > config.index_topk:
            queries, weights = index_inputs
            queries = self._encode("indexer", queries.reshape(len(positions), config.index_n_heads, -1), positions)
            keys = caches["indexer"].pages(queries.shape[-1])
            chosen = sparse_attention.choose_positions(queries, weights, keys, visible, config.index_topk, self.kernels)
        return Past(caches["attn"].pages(config.head_dim), visible, chosen)
