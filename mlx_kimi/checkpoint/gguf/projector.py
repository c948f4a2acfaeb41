"""Finds and reads a GGUF projector ("mmproj") file, which holds the vision tower of K3 or of GLM-5.2."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_kimi.checkpoint.gguf import common, names
from mlx_kimi.checkpoint.gguf.build import Build
from mlx_kimi.checkpoint.ranges import Tensor
from mlx_kimi.configs.vision import MERGE
from mlx_kimi.errors import CheckpointError, Error, InputError, UnsupportedError

# The values of `clip.projector_type` that each architecture takes. GLM-5.2's tower has Kimi K2.5's design.
_KINDS = {"kimi-k3": ("kimik3", "kimik31"), "kimi-k31": ("kimik3", "kimik31"), "glm-dsa": ("kimik25",)}
_K25_PATCH_LIMIT = 16384
_PREFERRED = ("bf16", "f16", "f32")  # precisions in a file's name, the most preferred first
# llama.cpp's tensor names mapped to the original checkpoint's, outside and within the encoder's blocks.
_OUTER = {
    "v.patch_embd": "vision_tower.patch_embed.proj",
    "v.position_embd": "vision_tower.patch_embed.pos_emb",
    "v.post_ln": "vision_tower.encoder.final_layernorm",
    "mm.1": "mm_projector.proj.0",
    "mm.2": "mm_projector.proj.2",
    "mm.post_norm": "mm_projector.post_norm",
    "mm.input_norm": "mm_projector.pre_norm",
}
_BLOCK = {
    "attn_qkv": "wqkv",
    "attn_out": "wo",
    "ffn_up": "mlp.fc0",
    "ffn_down": "mlp.fc1",
    "ln1": "norm0",
    "ln2": "norm1",
}

Projector = tuple[dict[str, Any], dict[str, Tensor]]  # (keys to add to the model's config, vision tensors)


def precision_rank(name: str) -> int:
    """Orders projectors' file names by their precision, the most preferred first."""
    return next((i for i, kind in enumerate(_PREFERRED) if kind in name.lower()), len(_PREFERRED))


def candidates(folder: Path) -> list[Path]:
    """Returns the projector files in the model's folder and in its parent, the most preferred first."""

    def rank(path: Path) -> tuple[int, bool, str]:
        return precision_rank(path.name), path.parent != folder, path.name

    nearby = {*folder.glob("*.gguf"), *folder.parent.glob("*.gguf")}
    return sorted((path for path in nearby if names.is_projector(path.name)), key=rank)


def find(model: Build) -> Projector:
    """Reads the first projector near a model that fits it, or returns empty dicts.

    Text needs no projector, so an unusable one causes only a warning, and only if it is in the model's folder.
    """
    if str(model.keys.get("general.architecture")) not in _KINDS:
        return {}, {}
    folder = model.paths[0].parent
    problems = []
    for path in candidates(folder):
        try:
            return read(path, model)
        except Error as error:
            if path.parent == folder:
                problems.append(error)
    if problems:
        warnings.warn(f"{problems[0]} The model will take no images.", stacklevel=2)
    return {}, {}


def read(path: Path, model: Build) -> Projector:
    """Reads a projector file, and raises unless it is for this model."""
    architecture = model.keys["general.architecture"]
    if architecture not in _KINDS:
        raise InputError(f"{model.paths[0]} is not Kimi K3 or GLM-5.2, and takes no projector. Leave out mmproj.")
    width = model.keys.get(f"{architecture}.embedding_length", 0)
    build = Build([path])
    kind = build.keys.get("clip.projector_type") or build.keys.get("clip.vision.projector_type")
    if kind not in _KINDS[architecture]:
        name = "GLM-5.2" if architecture == "glm-dsa" else "Kimi K3"
        raise UnsupportedError(f"{path} is not a projector for {name}: its clip.projector_type is {kind!r}.")
    build.require_whole()
    keys = common.Keys(build, "clip.vision")
    keys.require("projector.scale_factor", MERGE)
    with common.interpreting(path):
        tensors = common.renamed(build.tensors, _OUTER, _BLOCK, "vision_tower.encoder.blocks")
        if (found := tensors["mm_projector.proj.2.weight"].rows) != width:
            raise CheckpointError(f"{path} is another model's projector: its rows are {found} wide, not {width}.")
        heads = keys.count("attention.head_count", 1024)
        patch_size = keys.count("patch_size", 1024)
        *_, rows, columns, inner = tensors["vision_tower.patch_embed.pos_emb.weight"].shape
        for name in [name for name in tensors if name.endswith((".wqkv.weight", ".wqkv.bias"))]:
            tensors[name] = replace(tensors[name], restore=partial(_restore_qk_row_order, heads))
        vision = {
            "patch_size": patch_size,
            "init_pos_emb_height": rows,
            "init_pos_emb_width": columns,
            "vt_hidden_size": inner,
            "qkv_hidden_size": tensors["vision_tower.encoder.blocks.0.wqkv.weight"].rows // 3,
            "vt_num_attention_heads": heads,
            "vt_num_hidden_layers": keys.count("block_count", 1024),
            "vt_intermediate_size": tensors["vision_tower.encoder.blocks.0.mlp.fc0.weight"].rows,
            "text_hidden_size": width,
        }
        processor = {
            "patch_size": patch_size,
            **{key: keys[key] for key in ("image_mean", "image_std") if keys.get(key)},
        }
        if kind == "kimik25":
            vision["design"] = "k25"
            processor |= {"in_patch_limit": _K25_PATCH_LIMIT, "drops_alpha": True, "projector_path": str(path)}
        if pixels := keys.get("image_max_pixels"):
            processor["in_patch_limit"] = pixels // patch_size**2
    return {"vision_config": vision, "media_proc_cfg": processor, "projector": path.name}, tensors


def _restore_qk_row_order(heads: int, stored: mx.array) -> mx.array:
    """Undoes llama.cpp's reordering of the q and k rows of a fused qkv matrix or its bias. The v rows are unchanged.

    Within each head, the original row 4i + 2a + b is stored at row (head_dim / 2) a + 2i + b.
    """
    qk_rows = len(stored) * 2 // 3
    restored = stored[:qk_rows].reshape(2 * heads, 2, -1, 2, *stored.shape[1:]).swapaxes(1, 2)
    return mx.concatenate([restored.reshape(qk_rows, *stored.shape[1:]), stored[qk_rows:]])
