"""What GGUF's architectures have in common: typed keys, renaming, and stacked experts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.gguf.build import Build
from mlx_kimi.checkpoint.ranges import Bank, Extent, Record, Tensor
from mlx_kimi.checkpoint.release import UncheckedBank
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.quants import ExpertLayout

_BLOCK = re.compile(r"((?:v\.)?blk)\.(\d{1,4})\.(.+)")
_STACK = re.compile(r"blk\.(\d{1,4})\.ffn_(gate|up|down)_exps\.weight")

# llama.cpp's names, and the checkpoint's. N stands for the block's number, and `.weight` is left out.
OUTER = {"token_embd": "model.embed_tokens", "output": "lm_head", "output_norm": "model.norm"}
LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.k_norm.bias": "self_attn.indexer.k_norm.bias",
    "indexer.proj": "self_attn.indexer.weights_proj",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def mixture(module: str) -> dict[str, str]:
    shared = {f"ffn_{x}_shexp": f"{module}.shared_experts.{x}_proj" for x in ("gate", "up", "down")}
    return {"ffn_gate_inp": f"{module}.gate", "exp_probs_b.bias": f"{module}.gate.e_score_correction_bias", **shared}


def split_name(name: str) -> tuple[int | None, str]:
    """Its block's number, if it has one, and the rest."""
    match = _BLOCK.fullmatch(name)
    return (int(match[2]), match[3]) if match else (None, name)


def renamed(
    tensors: Mapping[str, Tensor], outer: Mapping[str, str], layer: Mapping[str, str], prefix: str
) -> dict[str, Tensor]:
    result = {}
    for name, tensor in tensors.items():
        number, rest = split_name(name)
        stem, table = rest.removesuffix(".weight"), outer if number is None else layer
        if stem not in table:
            raise unknown(name, tensor)
        result[("" if number is None else f"{prefix}.{number}.") + table[stem] + rest[len(stem) :]] = tensor
    return result


def unknown(name: str, tensor: Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"{tensor.extents[0].path} has the tensor {name}, which mlx_kimi does not know. "
        "Ignoring it would run a different model. Choose another build."
    )


class Keys:
    """An architecture's keys, without their prefix."""

    def __init__(self, build: Build, prefix: str) -> None:
        self._keys, self._prefix, self._path = build.keys, prefix, build.paths[0]

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise CheckpointError(f"{self._path} lacks the key {self._prefix}.{key}. {files.AGAIN}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self._keys.get(f"{self._prefix}.{key}", default)

    def count(self, key: str, most: int) -> int:
        if type(value := self[key]) is not int or not 0 < value <= most:
            raise CheckpointError(f"{self._path} has an unusable {self._prefix}.{key}: {value!r}. {files.AGAIN}")
        return value

    def require(self, key: str, *computed: object) -> None:
        """If it is there, it must have one of these values."""
        if (value := self.get(key)) not in (None, *computed):
            raise UnsupportedError(
                f"{self._path} has {self._prefix}.{key} = {value!r}, which mlx_kimi does not compute."
            )


@dataclass
class StackedBank(UncheckedBank):
    """An expert is three distant byte ranges, one in each stack."""

    stacks: tuple[Extent, ...]

    def record(self, expert: int) -> Record:
        own = (Extent(path, at + expert * (size // self.count), size // self.count) for path, at, size in self.stacks)
        return Record(tuple(map(files.located, own)), ((0, 0), (1, 0), (2, 0)))

    def extent(self) -> tuple[int, int]:
        return self.layout.nbytes, 3

    def files(self) -> list[Path]:
        return sorted({piece.path for stack in self.stacks for piece in files.pieces(stack)})


def take_banks(tensors: dict[str, Tensor]) -> dict[int, Bank]:
    """Removes the stacks from `tensors`."""
    banks: dict[int, Bank] = {}
    for layer in sorted({int(match[1]) for match in map(_STACK.fullmatch, tensors) if match}):
        gate, up, down = stacks = [tensors.pop(f"blk.{layer}.ffn_{x}_exps.weight") for x in ("gate", "up", "down")]
        count, inner, width = gate.shape
        if (up.shape, down.shape) != (gate.shape, (count, width, inner)):
            raise ValueError(f"the expert stacks of block {layer} differ in shape")
        layout = ExpertLayout(width, inner, gate.encoding, up.encoding, down.encoding)
        banks[layer] = StackedBank(layer, count, layout, tuple(stack.extents[0] for stack in stacks))
    return banks
