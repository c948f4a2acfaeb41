"""A K3 with a vision tower and RANDOM weights, for trying the image and tool interfaces. Its replies are noise."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import mlx.core as mx

from mlx_kimi import checkpoint
from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.configs.vision import VisionConfig
from mlx_kimi.kernels import reference_kernels
from mlx_kimi.loading.parameters import parameters
from mlx_kimi.model.kimi.model import Kimi
from mlx_kimi.model.vision.encoder import Vision


def write(folder: Path) -> Path:
    """It has the demo's sizes and tokenizer."""
    config = checkpoint.read_config(checkpoint.DEMO)
    text = KimiConfig.from_dict(config)
    vision = VisionConfig(14, 8, 8, 64, 128, 2, 2, 128, text.hidden_size)
    shapes = {p.name: p.shape for p in parameters(Kimi(text, reference_kernels(), mx.float32))}
    shapes |= {p.name: p.shape for p in parameters(Vision(vision, reference_kernels()))}
    inner, width = text.moe_intermediate_size, text.expert_width
    for layer in text.moe_layers:
        for expert in range(text.num_experts):
            stem = f"model.layers.{layer}.block_sparse_moe.experts.{expert}"
            shapes |= {f"{stem}.w1.weight": (inner, width), f"{stem}.w3.weight": (inner, width)}
            shapes[f"{stem}.w2.weight"] = (width, inner)
    mx.random.seed(0)
    weights = {name: mx.random.uniform(-1, 1, s) / s[-1] ** 0.5 + ("norm" in name) for name, s in shapes.items()}
    mx.save_safetensors(folder / "model.safetensors", weights)
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": asdict(vision)}))
    for name in ("tokenizer.model", "specials.json"):
        shutil.copyfile(checkpoint.DEMO / name, folder / name)
    return folder
