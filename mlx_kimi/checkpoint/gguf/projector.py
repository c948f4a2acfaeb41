"""The `kimik3` projector file, which holds K3's vision tower."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.gguf import common, names
from mlx_kimi.checkpoint.gguf.build import Build
from mlx_kimi.checkpoint.ranges import Tensor
from mlx_kimi.configs.vision import MERGE
from mlx_kimi.errors import CheckpointError, Error, UnsupportedError

_PREFERRED = ("bf16", "f16", "f32")
_OUTER = {
    "v.patch_embd": "vision_tower.patch_embed.proj",
    "v.position_embd": "vision_tower.patch_embed.pos_emb",
    "v.post_ln": "vision_tower.encoder.final_layernorm",
    "mm.1": "mm_projector.proj.0",
    "mm.2": "mm_projector.proj.2",
    "mm.post_norm": "mm_projector.post_norm",
}
_BLOCK = {
    "attn_qkv": "wqkv",
    "attn_out": "wo",
    "ffn_up": "mlp.fc0",
    "ffn_down": "mlp.fc1",
    "ln1": "norm0",
    "ln2": "norm1",
}

Projector = tuple[dict[str, Any], dict[str, Tensor]]  # what it adds to the config, and its tensors


def candidates(folder: Path) -> list[Path]:
    """Beside the model and one folder up, the best first."""

    def rank(path: Path) -> tuple[int, bool, str]:
        kind = next((i for i, kind in enumerate(_PREFERRED) if kind in path.name.lower()), len(_PREFERRED))
        return kind, path.parent != folder, path.name

    return sorted(
        {p for own in (folder, folder.parent) for p in own.glob("*.gguf") if names.is_projector(p.name)}, key=rank
    )


def find(folder: Path, width: int) -> Projector:
    """The first that fits. Text needs none, so a misfit is only a warning, and only if it is beside the model."""
    problems = []
    for path in candidates(folder):
        try:
            return read(path, width)
        except Error as error:
            problems += [error] * (path.parent == folder)
    if problems:
        warnings.warn(f"{problems[0]} The model will take no images.", stacklevel=2)
    return {}, {}


def read(path: Path, width: int) -> Projector:
    build = Build([path])
    kind = build.keys.get("clip.projector_type") or build.keys.get("clip.vision.projector_type")
    if kind not in ("kimik3", "kimik31"):
        raise UnsupportedError(f"{path} is not a projector for Kimi K3: its clip.projector_type is {kind!r}.")
    build.require_whole()
    keys = common.Keys(build, "clip.vision")
    keys.require("projector.scale_factor", MERGE)
    with files.parsing(path):
        tensors = common.renamed(build.tensors, _OUTER, _BLOCK, "vision_tower.encoder.blocks")
        if (found := tensors["mm_projector.proj.2.weight"].rows) != width:
            raise CheckpointError(f"{path} is another model's projector: its rows are {found} wide, not {width}.")
        heads, patch = keys.count("attention.head_count", 1024), keys.count("patch_size", 1024)
        *_, rows, columns, inner = tensors["vision_tower.patch_embed.pos_emb.weight"].shape
        for name in [name for name in tensors if name.endswith("wqkv.weight")]:
            tensors[name] = replace(tensors[name], restore=partial(_interleaved, heads))
        vision = {
            "patch_size": patch,
            "init_pos_emb_height": rows,
            "init_pos_emb_width": columns,
            "vt_hidden_size": inner,
            "qkv_hidden_size": tensors["vision_tower.encoder.blocks.0.wqkv.weight"].rows // 3,
            "vt_num_attention_heads": heads,
            "vt_num_hidden_layers": keys.count("block_count", 1024),
            "vt_intermediate_size": tensors["vision_tower.encoder.blocks.0.mlp.fc0.weight"].rows,
            "text_hidden_size": width,
        }
        processor = {"patch_size": patch, **{key: keys[key] for key in ("image_mean", "image_std") if keys.get(key)}}
        if pixels := keys.get("image_max_pixels"):
            processor["in_patch_limit"] = pixels // patch**2
    return {"vision_config": vision, "media_proc_cfg": processor, "projector": path.name}, tensors


def _interleaved(heads: int, stored: mx.array) -> mx.array:
    """In each head of q and k, the checkpoint's row 4i + 2a + b is stored at (head / 2) a + 2i + b."""
    turned = len(stored) * 2 // 3
    restored = stored[:turned].reshape(2 * heads, 2, -1, 2, stored.shape[1]).swapaxes(1, 2)
    return mx.concatenate([restored.reshape(turned, -1), stored[turned:]])
