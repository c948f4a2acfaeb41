"""Code that the GGUF architecture readers share: metadata look-up, tensor renaming and stacked experts."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.gguf.build import Build
from mlx_kimi.checkpoint.ranges import Bank, Extent, Record, Tensor
from mlx_kimi.checkpoint.release import UncheckedBank
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.quants import ExpertLayout

_OTHER_BUILD = "Its converter wrote it so. Choose another build."
_BLOCK = re.compile(r"((?:v\.)?blk)\.(\d{1,4})\.(.+)")
_STACK = re.compile(r"blk\.(\d{1,4})\.ffn_(gate|up|down)_exps\.weight")

# These tables map llama.cpp's tensor names to the original checkpoint's, without the `.weight` suffix.
# OUTER is for tensors outside the layers. LAYER is for tensors within a layer, without the `blk.N.` prefix.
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
    **{f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
}


def mixture(module: str) -> dict[str, str]:
    """Returns the renaming table for the router and shared experts of an MoE block whose module is named `module`."""
    shared = {f"ffn_{role}_shexp": f"{module}.shared_experts.{role}_proj" for role in ("gate", "up", "down")}
    return {"ffn_gate_inp": f"{module}.gate", "exp_probs_b.bias": f"{module}.gate.e_score_correction_bias", **shared}


def split_name(name: str) -> tuple[int | None, str]:
    """Splits a tensor name such as "blk.3.attn_q.weight" into its layer number (or None) and the rest."""
    match = _BLOCK.fullmatch(name)
    return (int(match[2]), match[3]) if match else (None, name)


def renamed(
    tensors: Mapping[str, Tensor], outer: Mapping[str, str], layer: Mapping[str, str], prefix: str
) -> dict[str, Tensor]:
    """Returns `tensors` under the original checkpoint's names. A tensor that is in neither table is an error.

    `outer` renames the tensors outside the layers. `layer` renames the others, which get `prefix` and the layer number.
    """
    result = {}
    for name, tensor in tensors.items():
        number, rest = split_name(name)
        table = outer if number is None else layer
        stem = rest if rest in table else re.sub(r"\.(weight|bias)$", "", rest)
        if stem not in table:
            raise unknown(name, tensor)
        layer_prefix = "" if number is None else f"{prefix}.{number}."
        result[layer_prefix + table[stem] + rest.removeprefix(stem)] = tensor
    return result


def without_whole_kv_b(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out each `attn_kv_b` whose two halves are stored too, as some converters do."""
    repeated = {
        name.replace(".attn_k_b.", ".attn_kv_b.") for name in tensors if split_name(name)[1] == "attn_k_b.weight"
    }
    return {name: tensor for name, tensor in tensors.items() if name not in repeated}


def unknown(name: str, tensor: Tensor) -> UnsupportedError:
    """Returns the error to raise for a tensor that the architecture's reader does not recognize."""
    return UnsupportedError(
        f"{tensor.extents[0].path} has the tensor {name}, which mlx_kimi does not know. "
        "Ignoring it would run a different model. Choose another build."
    )


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Turns the errors from a sound header whose contents are not as expected into one that says so."""
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"{path} lacks {error}. {_OTHER_BUILD}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise CheckpointError(f"{path} is not laid out as mlx_kimi expects ({error}). {_OTHER_BUILD}") from error


class Keys:
    """Looks up GGUF metadata under one prefix, such as "kimi-k3", with errors that name the file and the key."""

    def __init__(self, build: Build, prefix: str) -> None:
        self._keys = build.keys
        self.prefix = prefix
        self._path = build.paths[0]

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise CheckpointError(f"{self._path} lacks the key {self.prefix}.{key}. {_OTHER_BUILD}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self._keys.get(f"{self.prefix}.{key}", default)

    def count(self, key: str, maximum: int) -> int:
        """Returns the value of `key`, which must be an integer from 1 to `maximum`."""
        value = self[key]
        if type(value) is not int or not 0 < value <= maximum:
            raise CheckpointError(f"{self._path} has an unusable {self.prefix}.{key}: {value!r}. {_OTHER_BUILD}")
        return value

    def require(self, key: str, *supported: object) -> None:
        """Raises if `key` is present and has a value that is not among the `supported` ones."""
        if (value := self.get(key)) not in (None, *supported):
            raise UnsupportedError(
                f"{self._path} has {self.prefix}.{key} = {value!r}, which mlx_kimi does not compute."
            )


@dataclass
class StackedBank(UncheckedBank):
    """A layer's experts in a GGUF, which stacks all their gate matrices in one tensor, and likewise up and down.

    An expert is therefore three separate byte ranges, one in each stack.
    """

    stacks: tuple[Extent, ...]

    def record(self, expert: int) -> Record:
        reads = []
        for path, start, stack_size in self.stacks:
            size = stack_size // self.count
            reads.append(files.located(Extent(path, start + expert * size, size)))
        return Record(tuple(reads), ((0, 0), (1, 0), (2, 0)))

    def max_bytes_and_reads(self) -> tuple[int, int]:
        return self.layout.nbytes, 3

    def files(self) -> list[Path]:
        return sorted({piece.path for stack in self.stacks for piece in files.pieces(stack)})


def take_banks(tensors: dict[str, Tensor]) -> dict[int, Bank]:
    """Removes the stacked expert tensors from `tensors`, and returns them as banks by layer."""
    banks: dict[int, Bank] = {}
    for layer in sorted({int(match[1]) for match in map(_STACK.fullmatch, tensors) if match}):
        stacks = [tensors.pop(f"blk.{layer}.ffn_{role}_exps.weight") for role in ("gate", "up", "down")]
        gate, up, down = stacks
        count, inner, width = gate.shape
        if (up.shape, down.shape) != (gate.shape, (count, width, inner)):
            raise ValueError(f"the expert stacks of block {layer} differ in shape")
        layout = ExpertLayout(width, inner, gate.encoding, up.encoding, down.encoding)
        banks[layer] = StackedBank(layer, count, layout, tuple(stack.extents[0] for stack in stacks))
    return banks


def count_layers(keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank]) -> int:
    """Returns the number of layers, without the final multi-token prediction layers, which a build may omit."""
    blocks = keys.count("block_count", 1024)
    numbered = {name: split_name(name)[0] or 0 for name in tensors}
    drafting = {number for name, number in numbered.items() if ".nextn." in name}
    for name, number in numbered.items():
        if number >= blocks and number not in drafting:
            raise unknown(name, tensors[name])
    layers = min(drafting, default=max(banks) + 1)
    if not blocks - keys.get("nextn_predict_layers", 0) <= layers <= blocks:
        raise ValueError(f"it has {layers} layers, and its block_count is {blocks}")
    return layers
