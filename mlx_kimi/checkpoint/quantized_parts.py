"""Joins the codes, scales and biases that safetensors store apart into one `Tensor`, and infers its encoding."""

import math
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.ranges import Tensor
from mlx_kimi.checkpoint.tensor_table import Entry
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.quants import Affine, Dense, Encoding, Mxfp4, Mxfp8, Nvfp4
from mlx_kimi.quants.affine import GROUPS

_FLOATS = (mx.float32, mx.float16, mx.bfloat16)
_DEFAULT_GROUP = 64  # MLX's, which a `group_size` of null stands for
# The encodings whose scales are bytes, with the weights under a scale, by the bytes of codes under a scale.
_BY_CODE_BYTES: dict[int, tuple[Encoding, int]] = {8: (Nvfp4(), 16), 16: (Mxfp4(), 32), 32: (Mxfp8(), 32)}
READABLE = "mlx_kimi reads floating-point weights, and MLX's quantizations: affine, mxfp4, mxfp8 and nvfp4."


def join(entries: dict[str, Entry], quantization: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors, given a config's `quantization`. The entries' names decide which of them are quantized."""
    tensors = {}
    for name in list(entries):
        stem, _, suffix = name.rpartition(".")
        joined = f"{stem}.weight"
        if suffix == "weight_packed":  # compressed-tensors' names, which K3's release has
            names = [name, f"{stem}.weight_scale"]
        elif suffix == "weight" and f"{stem}.scales" in entries:
            names = [part for part in (name, f"{stem}.scales", f"{stem}.biases") if part in entries]
        elif suffix in ("gate_up_proj_blocks", "down_proj_blocks"):  # gpt-oss's release
            joined = name.removesuffix("_blocks")
            names = [name, f"{joined}_scales"]
        else:
            continue
        if names[1] not in entries:
            raise CheckpointError(f"{entries[name].extent.path} has {name} but no {names[1]}. {files.MISMATCH}")
        if joined != name and joined in entries:
            raise CheckpointError(f"{entries[name].extent.path} has both {name} and {joined}. {files.MISMATCH}")
        override = quantization.get(stem)
        settings = override if isinstance(override, dict) else quantization
        tensors[joined] = _quantized_tensor(name, [entries.pop(part) for part in names], settings)
    for name, (dtype, shape, extent) in entries.items():
        if dtype not in _FLOATS:
            raise _unknown_encoding(name, extent.path)
        tensors[name] = Tensor(shape, Dense(dtype), (extent,))
    return tensors


def _quantized_tensor(name: str, parts: list[Entry], settings: dict[str, Any]) -> Tensor:
    """Infers the encoding of a matrix's codes, scales and biases, and checks their shapes."""
    codes, scales = parts[:2]
    code_bytes = codes.extent.size // math.prod(scales.shape)
    group = settings.get("group_size") or _DEFAULT_GROUP
    encoding: Encoding
    if settings.get("mode") not in (None, "affine", "mxfp4", "mxfp8", "nvfp4"):
        raise _unknown_encoding(name, codes.extent.path)
    if len(parts) == 2 and scales.dtype == mx.uint8 and code_bytes in _BY_CODE_BYTES:
        encoding, group = _BY_CODE_BYTES[code_bytes]
    elif len(parts) == 3 and scales.dtype in _FLOATS and group in GROUPS:
        encoding = Affine(8 * code_bytes // group, group, scales.dtype)
    else:
        raise _unknown_encoding(name, codes.extent.path)
    tensor = Tensor((*scales.shape[:-1], scales.shape[-1] * group), encoding, tuple(part.extent for part in parts))
    if tensor.cols % 32 or getattr(encoding, "bits", 4) not in (2, 3, 4, 5, 6, 8):
        raise _unknown_encoding(name, codes.extent.path)
    sizes = [part.nbytes for part in encoding.parts(tensor.rows, tensor.cols)]
    outer_axes = scales.shape[:-1]
    if codes.shape[: len(outer_axes)] != outer_axes or sizes != [extent.size for extent in tensor.extents]:
        raise CheckpointError(
            f"{codes.extent.path}: {name} has the shape {list(codes.shape)}, which does not match "
            f"its scales, {list(scales.shape)}. {files.MISMATCH}"
        )
    return tensor


def _unknown_encoding(name: str, path: Path) -> UnsupportedError:
    return UnsupportedError(f"{path} stores {name} in an encoding that mlx_kimi does not know. {READABLE}")


def describe(config: dict[str, Any]) -> str | None:
    """Says which of other engines' quantizations a config names, if any."""
    nested = config.get("text_config")
    settings = config.get("quantization_config") or (isinstance(nested, dict) and nested.get("quantization_config"))
    if not isinstance(settings, dict) or not isinstance(method := settings.get("quant_method"), str):
        return None
    if method == "fp8":
        return "block FP8" if settings.get("weight_block_size") else "FP8"
    if method == "compressed-tensors":
        kind = str(settings.get("format"))
        return "compressed-tensors' " + ("packed integers" if kind == "pack-quantized" else f"{kind:.40}")
    return {"modelopt": "NVIDIA's ModelOpt format"}.get(method, f"{method.upper():.40}")
