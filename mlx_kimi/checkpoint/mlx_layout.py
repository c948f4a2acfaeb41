"""Gives the tensors of a Kimi model that mlx-lm has converted the names and shapes that they have in its release."""

import re
from collections.abc import Container, Iterator
from dataclasses import replace

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.ranges import Tensor
from mlx_kimi.errors import CheckpointError

_IN_LAYER = re.compile(r"(model\.layers\.(\d{1,4}))\.(\w+)\.(.+)")
_CONVOLUTION = re.compile(r"(q|k|v|qkv)_conv\.conv\.weight")
_PER_HEAD = {"embed_q.weight": "k_b_proj.weight", "unembed_out.weight": "v_b_proj.weight"}


def as_released(trunk: dict[str, Tensor], moe_layers: Container[int]) -> dict[str, Tensor]:
    """Returns the trunk under the release's names. A tensor that has such a name already is unchanged.

    mlx-lm's two halves of `kv_b_proj` cannot be joined without decoding them, and become `k_b_proj` and `v_b_proj`.
    """
    result: dict[str, Tensor] = {}
    for stored_name, stored in trunk.items():
        for name, tensor in _translate(stored_name, stored, moe_layers):
            if result.setdefault(name, tensor) is not tensor:
                raise CheckpointError(f"{stored.extents[0].path} has {name} under two names. {files.MISMATCH}")
    return result


def _translate(name: str, tensor: Tensor, moe_layers: Container[int]) -> Iterator[tuple[str, Tensor]]:
    match = _IN_LAYER.fullmatch(name)
    layer, number, module, rest = match.groups() if match else ("",) * 4
    if module == "mlp" and int(number) in moe_layers:
        owner = "gate." if rest == "e_score_correction_bias" else ""
        yield f"{layer}.block_sparse_moe.{owner}{rest}", tensor
    elif module != "self_attn":
        yield name, tensor
    elif rest in _PER_HEAD:
        yield f"{layer}.self_attn.{_PER_HEAD[rest]}", replace(tensor, shape=(tensor.rows, tensor.cols))
    elif rest == "qkv_proj.weight":
        for letter, part in zip("qkv", tensor.split_rows(3), strict=True):
            yield f"{layer}.self_attn.{letter}_proj.weight", part
    elif (convolution := _CONVOLUTION.fullmatch(rest)) and tensor.shape[2:] == (1,):
        letters = convolution[1]
        for letter, part in zip(letters, replace(tensor, shape=tensor.shape[:2]).split_rows(len(letters)), strict=True):
            yield f"{layer}.self_attn.{letter}_conv1d.weight", replace(part, shape=(part.rows, 1, part.cols))
    else:
        yield name, tensor
