"""Reads safetensors checkpoints: Moonshot's releases, and the models that mlx-lm runs."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.checkpoint import files, mlx_layout, quantized_parts, saved_index
from mlx_kimi.checkpoint.ranges import Bank, Checkpoint, Extent, Record, Tensor
from mlx_kimi.checkpoint.tensor_table import EXPERTS, TensorTable
from mlx_kimi.configs.common import text_config
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.quants import ExpertLayout

CONFIG = "config.json"
# An expert matrix's "role" is its position in `ExpertLayout.matrices`: 0 for gate, 1 for up and 2 for down. These are
# the roles of the matrices that a tensor of each name holds for an expert.
_ROLES = {
    **dict.fromkeys(("w1", "gate_proj"), (0,)),
    **dict.fromkeys(("w3", "up_proj"), (1,)),
    **dict.fromkeys(("w2", "down_proj", "output_linear"), (2,)),
    **dict.fromkeys(("gate_up_proj", "input_linear"), (0, 1)),
}
# How the name of every tensor in a layer of the text model begins. These patterns must match a whole name.
LAYER_PREFIX = r"(?:language_model\.model|model\.language_model|model)\.layers\.(\d{1,4})\."
DRAFTING_BLOCK = re.compile(r"(?:language_model\.|model\.)*mtp(?:_layers)?\..+")  # for multi-token prediction
_MOE_PREFIX = LAYER_PREFIX + r"(?:(?:mlp|block_sparse_moe|feed_forward|moe)\.)?"
_ROLE = f"({'|'.join(_ROLES)})"
# Experts are stored as a tensor for each matrix, or as a stack of a layer's matrices.
_SEPARATE_PREFIX = re.compile(_MOE_PREFIX + r"experts\.")
_SEPARATE = re.compile(rf"{_SEPARATE_PREFIX.pattern}(0|[1-9]\d{{0,8}})\.{_ROLE}\.weight")
_STACKED = re.compile(rf"{_MOE_PREFIX}(?:(?:switch_mlp|experts|experts\.switch_(?:glu|mlp))\.)?{_ROLE}(?:\.weight)?")
_Matrices = dict[tuple[int, int], tuple[str, Tensor]]  # one layer's experts, as {(expert, role): (name, matrix)}


@dataclass
class UncheckedBank(Bank):
    """A layer's experts in a format without checksums, where only an all-zero matrix is detected as damaged."""

    def check(self, expert: int, data: list[np.ndarray], checksum: bool) -> None:
        reads, places = self.record(expert)
        by_matrix = self.layout.by_matrix(list(zip(places, self.layout.parts, strict=True)))
        blank = {}
        for name, parts in zip(("gate", "up", "down"), by_matrix, strict=True):
            for (read, start), part in parts[:2]:  # its codes and its scales
                stored = data[read][start : start + part.nbytes]
                # Downloaders reserve space as zeros. Looking at the last bytes first usually saves scanning them all.
                if not (stored[-64:].any() or stored.any()):
                    blank[name] = reads[read].path
        if blank:
            which = "" if len(blank) == 3 else f" in its {' and '.join(blank)} weights"
            raise CheckpointError(
                f"{min(blank.values())} is unfinished: expert {expert} of layer {self.layer} is all zeros{which}. "
                + files.REDOWNLOAD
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
    config = files.read_json(folder / CONFIG)
    try:
        return assemble(folder, config, saved_index.tensor_table(folder))
    except UnsupportedError as error:
        if "quantization" in config or not (kind := quantized_parts.describe(config)):
            raise
        raise UnsupportedError(f"The model is quantized in {kind}. {error}") from error


def assemble(folder: Path, config: dict[str, Any], table: TensorTable) -> Checkpoint:
    """Builds a `Checkpoint` from a config and safetensors header entries, grouping the routed experts by layer."""
    quantization = config.get("quantization") or {}
    # The config can give single experts their own quantization, and then their layer is not uniform.
    overridden = {key.rpartition(EXPERTS)[0] + EXPERTS for key in quantization} if type(quantization) is dict else ()
    layers = table.uniform_layers().items()
    uniform = [rows for prefix, rows in layers if _SEPARATE_PREFIX.fullmatch(prefix) and prefix not in overridden]
    return _assemble(folder, config, table, uniform)


def _assemble(folder: Path, config: dict[str, Any], table: TensorTable, uniform: list[np.ndarray]) -> Checkpoint:
    """Does the work of `assemble`. Of the layers in `uniform`, only expert 0 is examined, since the rest are alike."""
    examined = np.ones(len(table.rows), bool)
    for indices in uniform:
        examined[indices[1:]] = False
    with files.parsing(folder / CONFIG):
        tensors = quantized_parts.join(table.entries(table.rows[examined]), config.get("quantization") or {})
    experts: dict[int, _Matrices] = defaultdict(dict)
    others = {}
    for name, tensor in tensors.items():
        pieces = _as_experts(name, tensor)
        for layer, expert, role, piece in pieces:
            other_name, other = experts[layer].setdefault((expert, role), (name, piece))
            if other is not piece:
                raise CheckpointError(f"{folder} has {other_name} and {name} for the same weights. {files.MISMATCH}")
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
    trunk, vision = Checkpoint.divide(others)
    if is_kimi(config):
        trunk = mlx_layout.as_released(trunk, banks)
        if any(name.endswith(".self_attn.k_b_proj.weight") for name in trunk):
            text = {**text_config(config), "split_kv_b": True}
            config = config | {"text_config": text} if config.get("text_config") else text
    shapes = {}
    for layer, matrices in experts.items():
        for name, _ in (matrices[0, role] for role in range(3)):
            count = () if len(tensors[name].shape) == 3 else (banks[layer].count,)
            shapes[name.replace(f"{EXPERTS}0.", f"{EXPERTS}*.")] = *count, *tensors[name].shape
    return Checkpoint(folder, config, trunk, vision, banks, expert_shapes=shapes)


def _as_experts(name: str, tensor: Tensor) -> list[tuple[int, int, int, Tensor]]:
    """Returns (layer, expert, role, matrix) for each routed expert matrix in a tensor; [] if it holds none."""
    if len(tensor.shape) == 2 and (match := _SEPARATE.fullmatch(name)):
        experts = range(int(match[2]), int(match[2]) + 1)
    elif len(tensor.shape) == 3 and (match := _STACKED.fullmatch(name)):
        experts = range(tensor.shape[0])
    else:
        return []
    places = list(product(experts, _ROLES[match.groups()[-1]]))
    matrices = tensor.split_rows(len(places))
    return [(int(match[1]), *place, matrix) for place, matrix in zip(places, matrices, strict=True)]


def _extents(matrices: _Matrices) -> list[Extent]:
    """Returns the extents of a layer's experts: by expert, and for each in the order of `ExpertLayout.parts`."""
    return [extent for key in sorted(matrices) for extent in matrices[key][1].extents]


def _bank(layer: int, matrices: _Matrices) -> ShardBank:
    """Builds a layer's bank. All experts must be complete and alike."""
    count = 1 + max(expert for expert, _ in matrices)
    if len(matrices) != 3 * count:
        expert = next(number for number in range(count) if any((number, role) not in matrices for role in range(3)))
        path = next(iter(matrices.values()))[1].extents[0].path
        raise CheckpointError(f"Expert {expert} of layer {layer} is incomplete in or near {path}. {files.MISMATCH}")
    (gate_name, gate), (up_name, up), (_, down) = (matrices[0, role] for role in range(3))
    if gate_name == up_name and (2 * down.rows, down.cols) == (gate.cols, 2 * gate.rows):
        raise UnsupportedError(
            f"{gate.extents[0].path} stores {gate_name} transposed, which mlx_kimi cannot multiply in place. "
            "Use an MLX build of this model, or make one with mlx_lm.convert."
        )
    layout = ExpertLayout(gate.cols, gate.rows, gate.encoding, up.encoding, down.encoding)
    wanted = layout.matrices
    for (_, role), (name, tensor) in matrices.items():
        if (tensor.encoding, *tensor.shape) != wanted[role]:
            raise CheckpointError(
                f"{tensor.extents[0].path}: {name} has the shape {list(tensor.shape)} in {tensor.encoding.name}, "
                f"but {gate_name} calls for {list(wanted[role][1:])} in {wanted[role][0].name}. {files.MISMATCH}"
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
