"""GGUF builds. What differs between architectures is in `architectures/`."""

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
    name = build.keys.get("general.architecture")
    if name == "clip":
        raise InputError(f"{build.paths[0]} is a projector. Give the model itself, and this as --mmproj.")
    if not isinstance(name, str) or name not in readers():
        raise UnsupportedError(
            f"{build.paths[0]} has the architecture {name!r}. mlx_kimi runs GGUFs of {', '.join(readers())}."
        )
    return name


def text_config(build: Build) -> dict[str, Any]:
    """All that its tokenizer needs, which the first part and the projector have."""
    config, width = _tokenizer(build), build.keys.get(f"{_architecture(build)}.embedding_length", 0)
    return config | (projector.find(build.paths[0].parent, width)[0] if is_kimi(config) else {})


def _tokenizer(build: Build) -> dict[str, Any]:
    tokenizer = {
        key.removeprefix("tokenizer."): value for key, value in build.keys.items() if key.startswith("tokenizer.")
    }
    kimi = readers()[_architecture(build)] is k3
    ends = [tokenizer.get(f"ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    return {"model_type": "kimi_k3" if kimi else None, "gguf_tokenizer": tokenizer, "eos_token_id": ends}


def read(paths: list[Path], mmproj: Path | None = None) -> Checkpoint:
    build = Build(paths)
    build.require_whole()
    name, folder = _architecture(build), paths[0].parent
    with files.parsing(paths[0]):
        tensors = dict(build.tensors)
        banks = common.take_banks(tensors)
        if not banks:
            raise KeyError("blk.N.ffn_gate_exps.weight")
        config, trunk = readers()[name].read(common.Keys(build, name), tensors, banks)
    if name == "kimi-k31" and config["model_type"] != "kimi_k31":
        raise UnsupportedError(f"{paths[0]} is K3.1 without its indexer.attn_k tensors. Choose another build.")
    if mmproj and not is_kimi(config):
        raise InputError(f"{paths[0]} is not Kimi K3, and takes no projector. Leave out mmproj.")
    seeing, vision = dict[str, Any](), dict[str, Tensor]()
    if is_kimi(config):
        width = config["text_config"]["hidden_size"]
        seeing, vision = projector.read(mmproj, width) if mmproj else projector.find(folder, width)
    return Checkpoint(folder, _tokenizer(build) | config | seeing, trunk, vision, banks, entry=paths[0])
