"""K3's vision tower and projector. Names mirror the checkpoint's.

    u = proj patch + Pos[y, x]                          Pos is a learnt grid, resampled bilinearly
    u += wo attention(rotate(q), rotate(k), v)          [q ; k ; v] = wqkv RMS(u); every patch sees every patch
    u += fc1 gelu_tanh(fc0 RMS(u))
    rows = RMS(proj.2 gelu(proj.0 cell))                a cell is 2 × 2 patches of RMS(u)

An image can have 65,536 patches, so they are held as a list of runs, and only keys and values are ever whole.
"""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.vision import MERGE, VisionConfig
from mlx_kimi.errors import CheckpointError
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.layers import Linear, RMSNorm, Weight, rotate
from mlx_kimi.quants import Dense
from mlx_kimi.utils.memory import from_numpy

PATCH_CHUNK = 1024  # an image's patches that go through a block of the tower at a time
EPS = 2**-23  # PyTorch's default for these norms, whatever the type


def evaluated(array: mx.array) -> mx.array:
    mx.eval(array)
    return array


def resampled(grid: mx.array, y: np.ndarray, x: np.ndarray, shape: tuple[int, int]) -> mx.array:
    """The grid at the centres of patches (y, x) of an image of `shape`."""

    def neighbours(at: np.ndarray, axis: int) -> list[tuple[mx.array, mx.array]]:
        place = np.maximum(0, (at + 0.5) * grid.shape[axis] / shape[axis] - 0.5)
        low, share = place.astype(int), place % 1
        pairs = (low, 1 - share), (np.minimum(low + 1, grid.shape[axis] - 1), share)
        return [(from_numpy(index), from_numpy(weight[:, None])) for index, weight in pairs]

    return sum((grid[i, j] * (a * b) for i, a in neighbours(y, 0) for j, b in neighbours(x, 1)), mx.array(0.0))


def angles(y: np.ndarray, x: np.ndarray, head: int) -> np.ndarray:
    """[patches, head / 2]. Even pairs turn with the column, and odd ones with the row."""
    return (np.stack([x, y], -1)[:, None] * 10000 ** (-np.arange(0, head, 4) / head)[:, None]).reshape(len(x), -1)


def gelu_tanh(a: mx.array) -> mx.array:
    return a * mx.sigmoid(2 * math.sqrt(2 / math.pi) * (a + 0.044715 * a * a * a))  # (1 + tanh z) / 2 = σ(2 z)


def gelu(a: mx.array) -> mx.array:
    return a * (1 + mx.erf(a / math.sqrt(2))) / 2


class Block(nn.Module):
    def __init__(self, config: VisionConfig, kernels: Kernels) -> None:
        super().__init__()
        width, qkv, inner = config.vt_hidden_size, config.qkv_hidden_size, config.vt_intermediate_size
        self.kernels, self.heads = kernels, config.vt_num_attention_heads
        self.norm0, self.norm1 = RMSNorm(width, EPS, kernels), RMSNorm(width, EPS, kernels)
        self.wqkv, self.wo = Linear(width, 3 * qkv, kernels), Linear(qkv, width, kernels)
        self.mlp = {"fc0": Linear(width, inner, kernels), "fc1": Linear(inner, width, kernels)}

    def __call__(self, runs: list[mx.array], turns: list[np.ndarray]) -> None:
        queries, k, v = self._project(runs, turns)
        for i, q in enumerate(queries):
            seen = self.kernels.attention(q, k, v, q.shape[-1] ** -0.5, None)
            u = runs[i] + self.wo(seen[0].swapaxes(0, 1).flatten(1))
            runs[i] = evaluated(u + self.mlp["fc1"](gelu_tanh(self.mlp["fc0"](self.norm1(u)))))

    def _project(self, runs: list[mx.array], turns: list[np.ndarray]) -> tuple[list[mx.array], mx.array, mx.array]:
        """Each is [1, heads, patches, head]."""
        queries, keys, values = [], [], []
        for u, by in zip(runs, turns, strict=True):
            q, k, v = self.wqkv(self.norm0(u)).reshape(1, len(u), 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
            queries.append(evaluated(rotate(q, by)))
            keys.append(evaluated(rotate(k, by)))
            values.append(evaluated(mx.contiguous(v)))
        return queries, evaluated(mx.concatenate(keys, axis=2)), evaluated(mx.concatenate(values, axis=2))


class Vision(nn.Module):
    def __init__(self, config: VisionConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        width, cell = config.vt_hidden_size, MERGE**2 * config.vt_hidden_size
        grid = Weight(config.init_pos_emb_height, config.init_pos_emb_width, width)
        blocks = [Block(config, kernels) for _ in range(config.vt_num_hidden_layers)]
        self.vision_tower = {
            "patch_embed": {"proj": Weight(width, 3 * config.patch_size**2), "pos_emb": grid},
            "encoder": {"blocks": blocks, "final_layernorm": RMSNorm(width, EPS, kernels)},
        }
        self.mm_projector = {
            "proj": [Linear(cell, cell, kernels), None, Linear(cell, config.text_hidden_size, kernels)],
            "post_norm": RMSNorm(config.text_hidden_size, config.projector_ln_eps, kernels),
        }

    def tower(self, patches: np.ndarray, shape: tuple[int, int]) -> mx.array:
        """[cells, 4, width], from patches in row-major order."""
        embed, encoder = self["vision_tower"]["patch_embed"], self["vision_tower"]["encoder"]
        # No patch's result depends on their order, so they are put into cells from the start.
        order = np.arange(len(patches)).reshape(-1, MERGE, shape[1] // MERGE, MERGE).swapaxes(1, 2).ravel()
        kernel, runs, turns = Dense(mx.float32).encode(embed["proj"].weight), [], []
        for run in np.split(order, range(PATCH_CHUNK, len(order), PATCH_CHUNK)):
            y, x = np.divmod(run, shape[1])
            position = resampled(embed["pos_emb"].weight, y, x, shape)
            runs.append(evaluated(self.kernels.linear(from_numpy(patches[run]), kernel) + position))
            turns.append(angles(y, x, self.config.qkv_hidden_size // self.config.vt_num_attention_heads))
        for block in encoder["blocks"]:
            block(runs, turns)
        return encoder["final_layernorm"](mx.concatenate(runs)).reshape(-1, MERGE**2, self.config.vt_hidden_size)

    def projector(self, cells: mx.array) -> mx.array:
        (first, _, second), norm = self["mm_projector"]["proj"], self["mm_projector"]["post_norm"]
        runs = (cells[start : start + PATCH_CHUNK].flatten(1) for start in range(0, len(cells), PATCH_CHUNK))
        return evaluated(mx.concatenate([evaluated(norm(second(gelu(first(run))))) for run in runs]))

    def __call__(self, patches: np.ndarray, shape: tuple[int, int]) -> mx.array:
        """The image's rows of the prompt, float32 [cells, the text model's width]."""
        if patches.shape[1] != 3 * self.config.patch_size**2:
            raise CheckpointError("The model's preprocessor and its vision_config differ in patch_size. Restore them.")
        return self.projector(self.tower(patches, shape))
