"""Reads GGUF builds. A build is one quantization of a model, stored in one file or in several parts.

The code that is specific to each model architecture is in `architectures/`.
"""

from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint.gguf import common, projector
from mlx_kimi.checkpoint.gguf.architectures import readers
from mlx_kimi.checkpoint.gguf.build import Build
from mlx_kimi.checkpoint.ranges import Checkpoint
from mlx_kimi.errors import InputError, UnsupportedError

# The architectures that have a chat format of their own in mlx_kimi.
_KIMI_TYPES = {"kimi-k3": "kimi_k3", "kimi-k31": "kimi_k3", "kimi-linear": "kimi_linear"}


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
    return _tokenizer_config(build) | projector.find(build)[0]


def _tokenizer_config(build: Build) -> dict[str, Any]:
    tokenizer = {
        key.removeprefix("tokenizer."): value for key, value in build.keys.items() if key.startswith("tokenizer.")
    }
    model_type = _KIMI_TYPES.get(_architecture(build))
    stop_ids = [tokenizer.get(f"ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    return {"model_type": model_type, "gguf_tokenizer": tokenizer, "eos_token_id": stop_ids}


def read(paths: list[Path], mmproj: Path | None = None) -> Checkpoint:
    """Opens the GGUF build made of `paths`. `mmproj` overrides the search for a vision projector file."""
    build = Build(paths)
    build.require_whole()
    architecture = _architecture(build)
    folder = paths[0].parent
    with common.interpreting(paths[0]):
        tensors = dict(build.tensors)
        banks = common.take_banks(tensors)
        if not banks:
            raise KeyError("blk.N.ffn_gate_exps.weight")
        config, trunk = readers()[architecture].read(common.Keys(build, architecture), tensors, banks)
    if architecture == "kimi-k31" and config["model_type"] != "kimi_k31":
        raise UnsupportedError(f"{paths[0]} is K3.1 without its indexer.attn_k tensors. Choose another build.")
    projector_config, vision = projector.read(mmproj, build) if mmproj else projector.find(build)
    config = _tokenizer_config(build) | config | projector_config
    return Checkpoint(folder, config, trunk, vision, banks, entry=paths[0])
