"""Reads safetensors checkpoints: Moonshot's releases, and the models that mlx-lm runs."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint import files, saved_index
from mlx_kimi.checkpoint.ranges import Bank, Checkpoint, Extent, Record, Tensor
from mlx_kimi.checkpoint.tensor_table import EXPERTS, Entry, TensorTable
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.quants import Affine, Dense, Encoding, ExpertLayout, Mxfp4
from mlx_kimi.quants.affine import GROUPS

CONFIG = "config.json"
_FLOATS = (mx.float32, mx.float16, mx.bfloat16)
# An expert matrix's "role" is its position in `ExpertLayout.matrices`: 0 for gate, 1 for up and 2 for down.
_ROLES = {"w1": 0, "gate_proj": 0, "w3": 1, "up_proj": 1, "w2": 2, "down_proj": 2}
# Experts are stored as a tensor per matrix, stacked per layer, or (in Granite) stacked with gate and up fused.
_SEPARATE = re.compile(rf"layers\.(\d+)\.\w+\.experts\.(\d+)\.({'|'.join(_ROLES)})\.weight$")
_STACKED = re.compile(r"layers\.(\d+)\.\w+\.(?:switch_mlp|experts)\.((?:gate|up|down)_proj)\.weight$")
_FUSED = re.compile(r"layers\.(\d+)\.block_sparse_moe\.(input|output)_linear\.weight$")
_Matrices = dict[tuple[int, int], tuple[str, Tensor]]  # one layer's experts, as {(expert, role): (name, matrix)}


@dataclass
class UncheckedBank(Bank):
    """A layer's experts in a format without checksums, where only an all-zero expert is detected as damaged."""

    def check(self, expert: int, data: list[np.ndarray], checksum: bool) -> None:
        # Downloaders reserve space as zeros. Looking at the last bytes first usually saves scanning the whole read.
        if not any(read[-64:].any() or read.any() for read in data):
            path = self.record(expert).reads[0].path
            raise CheckpointError(
                f"{path} is unfinished: expert {expert} of layer {self.layer} is all zeros. {files.REDOWNLOAD}"
            )


@dataclass
class ShardBank(UncheckedBank):
    """A layer's experts in safetensors shards.

    Their byte ranges are kept in a NumPy table, because half a million `Extent` objects would take as much memory as
    several experts.
    """

    paths: list[Path]
    table: np.ndarray  # [expert, part, 3], where the last axis is (index into `paths`, offset, size)

    def record(self, expert: int) -> Record:
        return _merge_reads(
            [Extent(self.paths[file], offset, size) for file, offset, size in self.table[expert].tolist()]
        )

    @cached_property
    def _max_reads(self) -> int:
        # Experts whose parts have the same relative positions need the same number of reads, so try one of each kind.
        # A dict finds the kinds, because `np.unique` along an axis would turn a Ctrl-C into a TypeError.
        layouts = self.table - self.table[:, :1] * (1, 1, 0)
        as_bytes = np.frombuffer(layouts.tobytes(), f"V{layouts[0].nbytes}").tolist()
        examples = dict(zip(as_bytes, range(self.count), strict=True))
        return max(len(self.record(expert).reads) for expert in examples.values())

    def max_bytes_and_reads(self) -> tuple[int, int]:
        return self.layout.nbytes, self._max_reads

    def files(self) -> list[Path]:
        return self.paths


def read(folder: Path) -> Checkpoint:
    """Opens the safetensors checkpoint in `folder`."""
    return assemble(folder, files.read_json(folder / CONFIG), saved_index.tensor_table(folder))


def assemble(folder: Path, config: dict[str, Any], table: TensorTable) -> Checkpoint:
    """Builds a `Checkpoint` from a config and safetensors header entries, grouping the routed experts by layer."""
    quantization = config.get("quantization") or {}
    # The config can give single experts their own quantization, and then their layer is not uniform.
    overridden = {key.rpartition(EXPERTS)[0] + EXPERTS for key in quantization} if type(quantization) is dict else ()
    uniform = [indices for prefix, indices in table.uniform_layers().items() if prefix not in overridden]
    return _assemble(folder, config, table, uniform)


def _assemble(folder: Path, config: dict[str, Any], table: TensorTable, uniform: list[np.ndarray]) -> Checkpoint:
    """Does the work of `assemble`. Of the layers in `uniform`, only expert 0 is examined, since the rest are alike."""
    examined = np.ones(len(table.rows), bool)
    for indices in uniform:
        examined[indices[1:]] = False
    with files.parsing(folder / CONFIG):
        tensors = _join_parts(table.entries(table.rows[examined]), config.get("quantization") or {})
    experts: dict[int, _Matrices] = defaultdict(dict)
    others = {}
    for name, tensor in tensors.items():
        pieces = _as_experts(name, tensor)
        for layer, expert, role, piece in pieces:
            experts[layer][expert, role] = name, piece
        if not pieces:
            others[name] = tensor

    uniform_rows = {}
    layer_at = {matrices[0, 0][1].extents[0]: layer for layer, matrices in experts.items() if (0, 0) in matrices}
    for indices in uniform:
        columns = [entry.extent for entry in table.entries(table.rows[indices[0]]).values()]
        layers = [layer_at[extent] for extent in columns if extent in layer_at]
        parts = _extents(experts[layers[0]]) if layers else []
        if set(parts) != set(columns):
            # These experts have arrays besides their matrices, or share their layer's number with other experts.
            return _assemble(folder, config, table, [])
        uniform_rows[layers[0]] = indices[:, [columns.index(part) for part in parts]]

    banks: dict[int, Bank] = {}
    for layer in sorted(experts):
        bank = _bank(layer, experts[layer])
        banks[layer] = _with_all_experts(bank, table, uniform_rows[layer]) if layer in uniform_rows else bank
    return Checkpoint(folder, config, *Checkpoint.divide(others), banks)


def _join_parts(entries: dict[str, Entry], quantization: dict[str, Any]) -> dict[str, Tensor]:
    """Combines each quantized matrix's codes, scales and biases into one tensor named `….weight`.

    The entries' names decide which of them are quantized.
    """
    tensors = {}
    for name in list(entries):
        stem, _, suffix = name.rpartition(".")
        if suffix == "weight_packed":
            names = [name, f"{stem}.weight_scale"]
        elif suffix == "weight" and f"{stem}.scales" in entries:
            names = [part for part in (name, f"{stem}.scales", f"{stem}.biases") if part in entries]
        else:
            continue
        if names[1] not in entries:
            raise CheckpointError(f"{entries[name].extent.path} has {name} but no {names[1]}. {files.REDOWNLOAD}")
        override = quantization.get(stem)
        settings = override if isinstance(override, dict) else quantization
        tensors[f"{stem}.weight"] = _quantized_tensor(name, [entries.pop(part) for part in names], settings)
    for name, (dtype, shape, extent) in entries.items():
        if dtype not in _FLOATS:
            raise _unknown_encoding(name, extent.path)
        tensors[name] = Tensor(shape, Dense(dtype), (extent,))
    return tensors


def _quantized_tensor(name: str, parts: list[Entry], settings: dict[str, Any]) -> Tensor:
    """Infers the encoding (MXFP4 or affine) of a matrix's codes, scales and biases, and checks their shapes."""
    codes, scales = parts[:2]
    encoding: Encoding
    if len(parts) == 2 and scales.dtype == mx.uint8 and settings.get("mode", "mxfp4") == "mxfp4":
        encoding = Mxfp4()
        group = 32
    elif len(parts) == 3 and scales.dtype in _FLOATS and settings.get("group_size") in GROUPS:
        group = settings["group_size"]
        bits = 32 * codes.shape[-1] // (scales.shape[-1] * group)
        if bits not in (2, 3, 4, 5, 6, 8):
            raise _unknown_encoding(name, codes.extent.path)
        encoding = Affine(bits, group, scales.dtype)
    else:
        raise _unknown_encoding(name, codes.extent.path)
    tensor = Tensor((*scales.shape[:-1], scales.shape[-1] * group), encoding, tuple(part.extent for part in parts))
    sizes = [part.nbytes for part in encoding.parts(tensor.rows, tensor.cols)]
    if codes.shape[:-1] != scales.shape[:-1] or sizes != [extent.size for extent in tensor.extents]:
        raise CheckpointError(
            f"{codes.extent.path}: {name} has the shape {list(codes.shape)}, which does not match "
            f"its scales, {list(scales.shape)}. {files.REDOWNLOAD}"
        )
    return tensor


def _unknown_encoding(name: str, path: Path) -> UnsupportedError:
    return UnsupportedError(
        f"{path} stores {name} in an encoding that mlx_kimi does not know. "
        "It reads floating-point weights, MXFP4 and MLX's affine quantization."
    )


def _as_experts(name: str, tensor: Tensor) -> list[tuple[int, int, int, Tensor]]:
    """Returns (layer, expert, role, matrix) for each routed expert matrix in a tensor; [] if it holds none."""
    if match := _SEPARATE.search(name):
        return [(int(match[1]), int(match[2]), _ROLES[match[3]], tensor)]
    if len(tensor.shape) != 3:
        return []
    if match := _STACKED.search(name):
        roles = [_ROLES[match[2]]]
    elif match := _FUSED.search(name):
        roles = [0, 1] if match[2] == "input" else [2]
    else:
        return []
    count = tensor.shape[0] * len(roles)
    shape = (tensor.shape[1] // len(roles), tensor.shape[2])
    pieces = []
    for i in range(count):
        expert, role_index = divmod(i, len(roles))
        extents = tuple(
            Extent(path, start + i * (size // count), size // count) for path, start, size in tensor.extents
        )
        pieces.append((int(match[1]), expert, roles[role_index], Tensor(shape, tensor.encoding, extents)))
    return pieces


def _extents(matrices: _Matrices) -> list[Extent]:
    """Returns the extents of a layer's experts: by expert, and for each in the order of `ExpertLayout.parts`."""
    return [extent for key in sorted(matrices) for extent in matrices[key][1].extents]


def _bank(layer: int, matrices: _Matrices) -> ShardBank:
    """Builds a layer's bank. All experts must be complete and alike."""
    count = 1 + max(expert for expert, _ in matrices)
    if len(matrices) != 3 * count:
        expert = next(number for number in range(count) if any((number, role) not in matrices for role in range(3)))
        path = next(iter(matrices.values()))[1].extents[0].path
        raise CheckpointError(f"Expert {expert} of layer {layer} is incomplete in or near {path}. {files.REDOWNLOAD}")
    gate, down = matrices[0, 0][1], matrices[0, 2][1]
    layout = ExpertLayout(gate.cols, gate.rows, gate.encoding, gate.encoding, down.encoding)
    wanted = layout.matrices
    for (_, role), (name, tensor) in matrices.items():
        if (tensor.encoding, *tensor.shape) != wanted[role]:
            raise CheckpointError(
                f"{tensor.extents[0].path}: {name} has the shape {list(tensor.shape)} in {tensor.encoding.name}, "
                f"but {matrices[0, 0][0]} calls for {list(wanted[role][1:])} in {wanted[role][0].name}. "
                + files.REDOWNLOAD
            )
    paths: dict[Path, int] = {}
    table = np.array([(paths.setdefault(path, len(paths)), offset, size) for path, offset, size in _extents(matrices)])
    return ShardBank(layer, count, layout, list(paths), table.reshape(count, -1, 3))


def _with_all_experts(first: ShardBank, table: TensorTable, indices: np.ndarray) -> ShardBank:
    """Extends the bank of a uniform layer's first expert. `indices` gives the table's row for each [expert, part]."""
    rows = table.rows[indices]
    used = list(dict.fromkeys(rows["path"].ravel().tolist()))
    renumbered = np.zeros(len(table.paths), np.int64)
    renumbered[used] = range(len(used))
    sizes = np.broadcast_to(first.table[..., 2], rows.shape)
    ranges = np.stack([renumbered[rows["path"]], rows["offset"], sizes], axis=-1)
    return replace(first, count=len(rows), paths=[table.paths[index] for index in used], table=ranges)


def _merge_reads(parts: list[Extent]) -> Record:
    """Builds an expert's record, merging adjacent parts into one read as long as each stays 4-byte aligned in it."""
    reads: list[Extent] = []
    places = [(0, 0)] * len(parts)
    for i in sorted(range(len(parts)), key=lambda i: parts[i].offset):
        path, offset, size = parts[i]
        last = reads[-1] if reads else None
        if last and last.path == path and last.offset + last.size == offset and last.size % 4 == 0:
            reads[-1] = Extent(path, last.offset, last.size + size)
        else:
            reads.append(parts[i])
        places[i] = len(reads) - 1, offset - reads[-1].offset
    return Record(tuple(reads), tuple(places))
