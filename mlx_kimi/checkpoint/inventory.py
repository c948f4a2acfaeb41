"""Builds the report of `mlx_kimi.inspect`: a model's tensors by role and encoding, from the file headers alone."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import Checkpoint, Tensor, files, quantized_trunk, shards, waste
from mlx_kimi.checkpoint.gguf import build as gguf_build
from mlx_kimi.checkpoint.gguf import projector
from mlx_kimi.checkpoint.hub import outline
from mlx_kimi.configs.common import text_config
from mlx_kimi.errors import CheckpointError
from mlx_kimi.utils.units import round_up

EXPERTS, VISION = "routed experts", "vision"
_GROUPS = (  # A tensor belongs to the first group whose pattern matches its name.
    (EXPERTS, r"_exps\."),
    (VISION, r"^(vision_tower|mm_projector|v|mm)\."),
    ("draft layers", r"\.nextn\."),
    ("indexer", r"indexer"),
    ("residual mixing", r"_res_|hc_"),
    ("norms", r"norm\."),
    ("embedding", r"embed_tokens|token_embd"),
    ("output head", r"lm_head|^output\."),
    ("shared experts", r"shared_expert|_shexp"),
    ("latent projections", r"routed_"),
    ("routers", r"\.gate\.|router|gate_inp|exp_probs|tid2eid"),
    ("attention", r"attn|ssm_"),
    ("dense layers", r"mlp|ffn_"),
    ("other", r""),
)


class Item(NamedTuple):
    """One entry of the inventory: a trunk or vision tensor, or one matrix (gate, up or down) of a layer's experts."""

    group: str
    type: str  # the encoding's name
    layer: int | None
    tensors: int  # the number of stored tensors
    weights: int  # the number of parameters
    size: int  # in bytes


def inspect(model: str) -> dict[str, Any]:
    """Returns the object that `inspect --json` prints. For a model on the Hub, no weights are downloaded."""
    if checkpoint.is_remote(model):
        with outline.fetched(model) as path:
            return _inspect(path)
    return _inspect(checkpoint.local_path(model) or checkpoint.require_local(model).folder)


def _inspect(path: Path) -> dict[str, Any]:
    if (path / quantized_trunk.MANIFEST).exists():
        report = _inspect(quantized_trunk.source_of(path))
        return report | {"name": f"{report['name']} (the source of this saved trunk)".lstrip()}
    if paths := checkpoint.gguf_files(path):
        facts, items = _describe_gguf(gguf_build.Build(paths))
    else:
        facts, items = _describe_checkpoint(checkpoint.open_path(path))
    trunk = [item for item in items if item.group not in (EXPERTS, VISION)]
    experts = [item for item in items if item.group == EXPERTS]
    return {
        "format_version": 1,
        **facts,
        **_totals(items),
        **{f"trunk_{key}": value for key, value in _totals(trunk).items()},
        **{f"expert_{key}": value for key, value in _totals(experts).items()},
        "groups": _group_rows(items),
    }


def _group_rows(items: list[Item]) -> list[dict[str, Any]]:
    """Returns one row of totals for each pair of group and encoding, in the order of `_GROUPS`."""
    grouped: dict[tuple[str, str], list[Item]] = defaultdict(list)
    for item in items:
        grouped[item.group, item.type].append(item)
    order = [group for group, _ in _GROUPS]
    rows = []
    for group, encoding in sorted(grouped, key=lambda key: (order.index(key[0]), key[1])):
        members = grouped[group, encoding]
        layers = {item.layer for item in members if item.layer is not None}
        rows.append({"group": group, "type": encoding, "layers": _format_layers(layers), **_totals(members)})
    return rows


def _totals(items: list[Item]) -> dict[str, Any]:
    tensors = sum(item.tensors for item in items)
    weights = sum(item.weights for item in items)
    size = sum(item.size for item in items)
    return {"tensors": tensors, "weights": weights, "bytes": size, "bits_per_weight": 8 * size / max(weights, 1)}


def _format_layers(layers: set[int]) -> str:
    """Formats layer numbers as ranges, such as "0-2, 5", or "3-91/4" for every fourth layer from 3 to 91."""
    ordered = sorted(layers)
    if len(ordered) > 3:
        step = ordered[1] - ordered[0]
        if step > 1 and ordered == list(range(ordered[0], ordered[-1] + 1, step)):
            return f"{ordered[0]}-{ordered[-1]}/{step}"
    runs: list[list[int]] = []
    for layer in ordered:
        if runs and layer == runs[-1][-1] + 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _items(tensors: dict[str, Tensor]) -> Iterator[Item]:
    for name, tensor in tensors.items():
        group = next(group for group, pattern in _GROUPS if re.search(pattern, name))
        layer_match = re.search(r"\.(\d{1,4})\.", name)
        layer = int(layer_match[1]) if layer_match else None
        size = sum(extent.size for extent in tensor.extents)
        yield Item(group, tensor.encoding.name.upper(), layer, 1, math.prod(tensor.shape), size)


def _describe_gguf(build: gguf_build.Build) -> tuple[dict[str, Any], list[Item]]:
    """Returns the report's general fields and its items for a GGUF build, which may be incomplete."""
    keys = build.keys
    headers = build.headers.values()
    problem = None
    try:
        build.require_whole()
    except CheckpointError as error:
        problem = str(error)
    file_bytes = sum(map(files.size_of, build.paths))
    header_bytes = sum(header.length for header in headers)
    listed_bytes = header_bytes
    for header in headers:
        listed_bytes += sum(round_up(entry.size, header.alignment) for entry in header.tensors.values())
    optional_padding = sum(header.alignment for header in headers)  # A file's last tensor need not be padded.
    architecture = str(keys.get("general.architecture"))
    projector_config, _ = projector.find(build)
    imatrix = {key.split(".", 2)[2]: str(value) for key, value in keys.items() if key.startswith("quantize.imatrix.")}
    facts = {
        "format": "GGUF",
        "architecture": architecture,
        "name": str(keys.get("general.name", "")),
        "layers": str(keys.get(f"{architecture}.block_count", "")),
        "files": len(build.paths),
        "tensors_in_all_parts": keys.get("split.tensors.count", len(build.tensors)),
        "imatrix": imatrix,
        "projector": projector_config.get("projector"),
        "file_bytes": file_bytes,
        "header_bytes": header_bytes,
        "listed_bytes": listed_bytes,
        "adds_up": not problem and 0 <= listed_bytes - file_bytes <= optional_padding,
        "problem": problem,
    }
    return facts, list(_items(build.tensors))


def _describe_checkpoint(source: Checkpoint) -> tuple[dict[str, Any], list[Item]]:
    """Returns the report's general fields and its items for a safetensors checkpoint or a WASTE container."""
    items = list(_items(source.trunk | source.vision))
    paths = source.files()
    for bank in source.banks.values():
        for encoding, rows, cols in bank.layout.matrices:
            weights = bank.count * rows * cols
            size = bank.count * encoding.nbytes(rows, cols)
            items.append(Item(EXPERTS, encoding.name.upper(), bank.layer, bank.count, weights, size))
    header_bytes = sum(8 + len(shards.header_text(path)[0]) for path in paths if path.suffix == ".safetensors")
    header_bytes += sum(
        bank.count * (bank.max_bytes_and_reads()[0] - bank.layout.nbytes) for bank in source.banks.values()
    )
    file_bytes = sum(map(files.size_of, paths))
    listed_bytes = header_bytes + sum(item.size for item in items)
    return {
        "format": "container" if (source.folder / waste.MANIFEST).exists() else "safetensors",
        "architecture": str(source.config.get("model_type")),
        "name": source.folder.name,
        "layers": str(text_config(source.config).get("num_hidden_layers", "")),
        "files": len(paths),
        "tensors_in_all_parts": sum(item.tensors for item in items),
        "imatrix": {},
        "projector": "built in" if source.vision else None,
        "file_bytes": file_bytes,
        "header_bytes": header_bytes,
        "listed_bytes": listed_bytes,
        "adds_up": listed_bytes == file_bytes,
        "problem": None,
    }, items
