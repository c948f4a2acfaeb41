"""The vision tower and projector. Attribute names mirror the checkpoint's. In K3:

    u = proj patch + Pos[y, x]                      Pos is a learned grid, resampled bilinearly
    u += wo attention(RoPE(q), RoPE(k), v)          [q ; k ; v] = wqkv RMS(u); every patch attends to every patch
    u += fc1 gelu_tanh(fc0 RMS(u))                  this line and the one above are a block, and repeat
    embedding = RMS(proj.2 gelu(proj.0 cell))       a cell is 2 × 2 patches of RMS(u), and becomes one token

GLM-5.2 has Kimi K2.5's design. There every norm is a LayerNorm, every linear map has a bias, and the grid is resampled
bicubically. The projector's norm comes first, on each patch, instead of last.

An image can have 65,536 patches. To bound memory, they are held as a list of chunks that are evaluated one at a time,
and within a block only the keys and values are concatenated.
"""

import math
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.vision import MERGE, VisionConfig
from mlx_kimi.errors import CheckpointError
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.layers import Linear, RMSNorm, Weight, rope
from mlx_kimi.quants import Dense
from mlx_kimi.utils.memory import from_numpy

PATCH_CHUNK = 1024  # the number of patches that go through a block of the tower at a time
RMS_EPS = 2**-23  # the epsilon of the tower's RMS norms: PyTorch's default, whatever the dtype
LAYER_NORM_EPS = 1e-5


def evaluated(array: mx.array) -> mx.array:
    """Evaluates `array` and returns it, so that the temporaries behind it are freed."""
    mx.eval(array)
    return array


def linear_weight(distance: np.ndarray) -> np.ndarray:
    return 1 - distance


def cubic_weight(d: np.ndarray) -> np.ndarray:
    """The weight of a grid point at the distance d in PyTorch's bicubic interpolation, whose A is -0.75."""
    return np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))


def position_embeddings(
    grid: mx.array, y: np.ndarray, x: np.ndarray, shape: tuple[int, int], bicubic: bool = False
) -> mx.array:
    """Interpolates the learned `grid` at the centres of patches (y, x), in an image of `shape` patches."""
    weight, offsets = (cubic_weight, (-1, 0, 1, 2)) if bicubic else (linear_weight, (0, 1))

    def neighbours(coordinates: np.ndarray, axis: int) -> list[tuple[mx.array, mx.array]]:
        """Returns (grid indices, weights) for the grid points around the patches, along one axis."""
        on_grid = (coordinates + 0.5) * grid.shape[axis] / shape[axis] - 0.5
        if not bicubic:
            on_grid = np.maximum(0, on_grid)
        points = [np.floor(on_grid).astype(int) + offset for offset in offsets]
        return [
            (from_numpy(point.clip(0, grid.shape[axis] - 1)), from_numpy(weight(abs(on_grid - point))[:, None]))
            for point in points
        ]

    total = mx.array(0.0)
    for i, row_weight in neighbours(y, 0):
        for j, column_weight in neighbours(x, 1):
            total = total + grid[i, j] * (row_weight * column_weight)
        mx.eval(total)
    return total


def rope_angles(y: np.ndarray, x: np.ndarray, head_dim: int) -> np.ndarray:
    """Returns 2D RoPE's angles, [patches, head_dim / 2]. Even channel pairs encode the column, and odd ones the row."""
    frequencies = 10000 ** (-np.arange(0, head_dim, 4) / head_dim)
    return (np.stack([x, y], -1)[:, None] * frequencies[:, None]).reshape(len(x), -1)


def gelu_tanh(x: mx.array) -> mx.array:
    """GELU's tanh approximation, written with the identity (1 + tanh z) / 2 = σ(2 z)."""
    return x * mx.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def gelu(x: mx.array) -> mx.array:
    return x * (1 + mx.erf(x / math.sqrt(2))) / 2


def make_norm(config: VisionConfig, kernels: Kernels) -> nn.Module:
    width = config.vt_hidden_size
    return nn.LayerNorm(width, LAYER_NORM_EPS) if config.is_k25 else RMSNorm(width, RMS_EPS, kernels)


def make_linear(config: VisionConfig, kernels: Kernels, inputs: int, outputs: int) -> Linear:
    layer = Linear(inputs, outputs, kernels)
    if config.is_k25:
        layer.bias = mx.zeros(outputs)
    return layer


class Block(nn.Module):
    """One transformer block of the vision tower: attention over all patches, and then an MLP."""

    def __init__(self, config: VisionConfig, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.heads = config.vt_num_attention_heads
        width, qkv_width, inner = config.vt_hidden_size, config.qkv_hidden_size, config.vt_intermediate_size
        linear = partial(make_linear, config, kernels)
        self.norm0 = make_norm(config, kernels)
        self.norm1 = make_norm(config, kernels)
        self.wqkv = linear(width, 3 * qkv_width)
        self.wo = linear(qkv_width, width)
        self.mlp = {"fc0": linear(width, inner), "fc1": linear(inner, width)}

    def __call__(self, chunks: list[mx.array], angles: list[np.ndarray]) -> None:
        """Replaces each chunk of patches in the list with its output. `angles` has each chunk's RoPE angles."""
        queries, k, v = self._project(chunks, angles)
        for i, q in enumerate(queries):
            attended = self.kernels.attention(q, k, v, q.shape[-1] ** -0.5, None)
            u = chunks[i] + self.wo(attended[0].swapaxes(0, 1).flatten(1))
            chunks[i] = evaluated(u + self.mlp["fc1"](gelu_tanh(self.mlp["fc0"](self.norm1(u)))))

    def _project(self, chunks: list[mx.array], angles: list[np.ndarray]) -> tuple[list[mx.array], mx.array, mx.array]:
        """Returns each chunk's queries, and all patches' keys and values. Each is [1, heads, patches, head_dim]."""
        queries, keys, values = [], [], []
        for u, chunk_angles in zip(chunks, angles, strict=True):
            q, k, v = self.wqkv(self.norm0(u)).reshape(1, len(u), 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
            queries.append(evaluated(rope(q, chunk_angles)))
            keys.append(evaluated(rope(k, chunk_angles)))
            values.append(evaluated(mx.contiguous(v)))
        return queries, evaluated(mx.concatenate(keys, axis=2)), evaluated(mx.concatenate(values, axis=2))


class Vision(nn.Module):
    """The vision encoder: from an image's patches to the embeddings that stand for the image in a prompt."""

    def __init__(self, config: VisionConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.kernels = kernels
        width = config.vt_hidden_size
        cell_width = MERGE**2 * width
        grid = Weight(config.init_pos_emb_height, config.init_pos_emb_width, width)
        blocks = [Block(config, kernels) for _ in range(config.vt_num_hidden_layers)]
        patch_projection = Weight(width, 3 * config.patch_size**2)
        self.vision_tower = {
            "patch_embed": {"proj": patch_projection, "pos_emb": grid},
            "encoder": {"blocks": blocks, "final_layernorm": make_norm(config, kernels)},
        }
        linear = partial(make_linear, config, kernels, cell_width)
        # The checkpoint's item 1 is the GELU, which has no weights.
        self.mm_projector = {"proj": [linear(cell_width), None, linear(config.text_hidden_size)]}
        if config.is_k25:
            patch_projection.bias = mx.zeros(width)
            self["mm_projector"]["pre_norm"] = make_norm(config, kernels)
        else:
            self["mm_projector"]["post_norm"] = RMSNorm(config.text_hidden_size, config.projector_ln_eps, kernels)

    def tower(self, patches: np.ndarray, shape: tuple[int, int]) -> mx.array:
        """Returns the features [cells, 4, width] of patches in row-major order. `shape` is their rows and columns."""
        embed, encoder = self["vision_tower"]["patch_embed"], self["vision_tower"]["encoder"]
        head_dim = self.config.qkv_hidden_size // self.config.vt_num_attention_heads
        # No patch's result depends on the order of the patches, so they are grouped into cells from the start.
        order = np.arange(len(patches)).reshape(-1, MERGE, shape[1] // MERGE, MERGE).swapaxes(1, 2).ravel()
        projection = Dense(mx.float32).encode(embed["proj"].weight)
        chunks, angles = [], []
        for indices in np.split(order, range(PATCH_CHUNK, len(order), PATCH_CHUNK)):
            y, x = np.divmod(indices, shape[1])
            position = position_embeddings(embed["pos_emb"].weight, y, x, shape, bicubic=self.config.is_k25)
            if "bias" in embed["proj"]:
                position = position + embed["proj"].bias
            chunks.append(evaluated(self.kernels.linear(from_numpy(patches[indices]), projection) + position))
            angles.append(rope_angles(y, x, head_dim))
        for block in encoder["blocks"]:
            block(chunks, angles)
        return encoder["final_layernorm"](mx.concatenate(chunks)).reshape(-1, MERGE**2, self.config.vt_hidden_size)

    def projector(self, cells: mx.array) -> mx.array:
        """Maps the tower's features to one embedding for each cell."""
        first, _, second = self["mm_projector"]["proj"]
        before, after = (self["mm_projector"].get(name, nn.Identity()) for name in ("pre_norm", "post_norm"))
        chunks = (before(cells[start : start + PATCH_CHUNK]).flatten(1) for start in range(0, len(cells), PATCH_CHUNK))
        return evaluated(mx.concatenate([evaluated(after(second(gelu(first(chunk))))) for chunk in chunks]))

    def __call__(self, patches: np.ndarray, shape: tuple[int, int]) -> mx.array:
        """Returns the image's embeddings, as float32 [cells, the text model's hidden size]."""
        if patches.shape[1] != 3 * self.config.patch_size**2:
            raise CheckpointError("The model's preprocessor and its vision_config differ in patch_size. Restore them.")
        return self.projector(self.tower(patches, shape))
