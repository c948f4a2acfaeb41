"""Reads GGUF builds. A build is one quantization of a model, stored in one file or in several parts.

The code that is specific to each model architecture is in `architectures/`.
"""

from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.gguf import common, projector
from mlx_kimi.checkpoint.gguf.architectures import k3, readers
from mlx_kimi.checkpoint.gguf.build import Build
from mlx_kimi.checkpoint.ranges import Checkpoint, Tensor
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.errors import InputError, UnsupportedError


def _architecture(build: Build) -> str:
    """Returns the build's `general.architecture`, and raises if mlx_kimi has no reader for it."""
    name = build.keys.get("general.architecture")
    if name == "clip":
        raise InputError(f"{build.paths[0]} is a projector. Give the model itself, and this as --mmproj.")
    if not isinstance(name, str) or name not in readers():
        raise UnsupportedError(
            f"{build.paths[0]} has the architecture {name!r}. mlx_kimi runs GGUFs of {', '.join(readers())}."
        )
    return name


def text_config(build: Build) -> dict[str, Any]:
    """Returns the config keys that a build's tokenizer needs. The first part and any vision projector suffice."""
    config = _tokenizer_config(build)
    if not is_kimi(config):
        return config
    width = build.keys.get(f"{_architecture(build)}.embedding_length", 0)
    projector_config, _ = projector.find(build.paths[0].parent, width)
    return config | projector_config


def _tokenizer_config(build: Build) -> dict[str, Any]:
    tokenizer = {
        key.removeprefix("tokenizer."): value for key, value in build.keys.items() if key.startswith("tokenizer.")
    }
    is_k3 = readers()[_architecture(build)] is k3
    stop_ids = [tokenizer.get(f"ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    return {"model_type": "kimi_k3" if is_k3 else None, "gguf_tokenizer": tokenizer, "eos_token_id": stop_ids}


def read(paths: list[Path], mmproj: Path | None = None) -> Checkpoint:
    """Opens the GGUF build made of `paths`. For Kimi K3, `mmproj` overrides the search for a vision projector file."""
    build = Build(paths)
    build.require_whole()
    architecture = _architecture(build)
    folder = paths[0].parent
    with files.parsing(paths[0]):
        tensors = dict(build.tensors)
        banks = common.take_banks(tensors)
        if not banks:
            raise KeyError("blk.N.ffn_gate_exps.weight")
        config, trunk = readers()[architecture].read(common.Keys(build, architecture), tensors, banks)
    if architecture == "kimi-k31" and config["model_type"] != "kimi_k31":
        raise UnsupportedError(f"{paths[0]} is K3.1 without its indexer.attn_k tensors. Choose another build.")
    if mmproj and not is_kimi(config):
        raise InputError(f"{paths[0]} is not Kimi K3, and takes no projector. Leave out mmproj.")
    projector_config: dict[str, Any] = {}
    vision: dict[str, Tensor] = {}
    if is_kimi(config):
        width = config["text_config"]["hidden_size"]
        projector_config, vision = projector.read(mmproj, width) if mmproj else projector.find(folder, width)
    config = _tokenizer_config(build) | config | projector_config
    return Checkpoint(folder, config, trunk, vision, banks, entry=paths[0])
