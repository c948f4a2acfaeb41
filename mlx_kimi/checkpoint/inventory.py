"""What a model's files hold, from their headers alone."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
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
_GROUPS = (  # the first that matches a tensor's name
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
    group: str
    type: str
    layer: int | None
    tensors: int
    weights: int
    size: int


def inspect(model: str) -> dict[str, Any]:
    if outline.is_remote(model) and not checkpoint.is_cached(model):
        with outline.fetched(model) as path:
            return _inspect(path)
    return _inspect(checkpoint.local_path(model) or checkpoint.require_local(model).folder)


def _inspect(path: Path) -> dict[str, Any]:
    if (path / quantized_trunk.MANIFEST).exists():
        report = _inspect(quantized_trunk.source_of(path))
        return report | {"name": f"{report['name']} (the source of this saved trunk)".lstrip()}
    paths = checkpoint.gguf_files(path)
    facts, items = _of_gguf(gguf_build.Build(paths)) if paths else _of_checkpoint(checkpoint.open_path(path))
    rows: dict[tuple[str, str], list[Item]] = defaultdict(list)
    for item in items:
        rows[item.group, item.type].append(item)
    order = [group for group, _ in _GROUPS]
    trunk, experts = (
        [item for item in items if item.group not in (EXPERTS, VISION)],
        [i for i in items if i.group == EXPERTS],
    )
    return {
        "format_version": 1,
        **facts,
        **_totals(items),
        **{
            f"{name}_{key}": value
            for name, own in (("trunk", trunk), ("expert", experts))
            for key, value in _totals(own).items()
        },
        "groups": [
            {
                "group": group,
                "type": kind,
                "layers": _ranges({i.layer for i in own if i.layer is not None}),
                **_totals(own),
            }
            for (group, kind), own in sorted(rows.items(), key=lambda row: (order.index(row[0][0]), row[0][1]))
        ],
    }


def _totals(items: list[Item]) -> dict[str, Any]:
    tensors, weights, size = (sum(getattr(item, name) for item in items) for name in ("tensors", "weights", "size"))
    return {"tensors": tensors, "weights": weights, "bytes": size, "bits_per_weight": 8 * size / max(weights, 1)}


def _ranges(layers: set[int]) -> str:
    """Such as 0-2, 5, or 3-91/4 for every fourth."""
    ordered = sorted(layers)
    if (
        len(ordered) > 3
        and (step := ordered[1] - ordered[0]) > 1
        and ordered == [*range(ordered[0], ordered[-1] + 1, step)]
    ):
        return f"{ordered[0]}-{ordered[-1]}/{step}"
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _items(tensors: dict[str, Tensor]) -> Iterator[Item]:
    for name, tensor in tensors.items():
        group, layer = (
            next(group for group, pattern in _GROUPS if re.search(pattern, name)),
            re.search(r"\.(\d{1,4})\.", name),
        )
        size = sum(extent.size for extent in tensor.extents)
        yield Item(group, tensor.encoding.name.upper(), layer and int(layer[1]), 1, math.prod(tensor.shape), size)


def _of_gguf(build: gguf_build.Build) -> tuple[dict[str, Any], list[Item]]:
    keys, problem, headers = build.keys, None, build.headers.values()
    try:
        build.require_whole()
    except CheckpointError as error:
        problem = str(error)
    size, listed = sum(map(files.size_of, build.paths)), sum(own.length for own in headers)
    listed += sum(round_up(entry.size, own.alignment) for own in headers for entry in own.tensors.values())
    architecture = str(keys.get("general.architecture"))
    width = keys.get(f"{architecture}.embedding_length", 0)
    seeing = projector.find(build.paths[0].parent, width)[0] if architecture.startswith("kimi") else {}
    return {
        "format": "GGUF",
        "architecture": architecture,
        "name": str(keys.get("general.name", "")),
        "layers": str(keys.get(f"{architecture}.block_count", "")),
        "files": len(build.paths),
        "tensors_in_all_parts": keys.get("split.tensors.count", len(build.tensors)),
        "imatrix": {
            key.split(".", 2)[2]: str(value) for key, value in keys.items() if key.startswith("quantize.imatrix.")
        },
        "projector": seeing.get("projector"),
        "file_bytes": size,
        "header_bytes": sum(own.length for own in headers),
        "listed_bytes": listed,
        "adds_up": not problem and 0 <= listed - size <= sum(own.alignment for own in headers),  # ends need no padding
        "problem": problem,
    }, list(_items(build.tensors))


def _of_checkpoint(source: Checkpoint) -> tuple[dict[str, Any], list[Item]]:
    items, paths = list(_items(source.trunk | source.vision)), source.files()
    for bank in source.banks.values():
        for encoding, rows, cols in bank.layout.matrices:
            sizes = bank.count * rows * cols, bank.count * encoding.nbytes(rows, cols)
            items.append(Item(EXPERTS, encoding.name.upper(), bank.layer, bank.count, *sizes))
    headers = sum(8 + len(shards.header_text(path)[0]) for path in paths if path.suffix == ".safetensors")
    headers += sum(bank.count * (bank.extent()[0] - bank.layout.nbytes) for bank in source.banks.values())
    size, listed = sum(map(files.size_of, paths)), headers + sum(item.size for item in items)
    return {
        "format": "container" if (source.folder / waste.MANIFEST).exists() else "safetensors",
        "architecture": str(source.config.get("model_type")),
        "name": source.folder.name,
        "layers": str(text_config(source.config).get("num_hidden_layers", "")),
        "files": len(paths),
        "tensors_in_all_parts": sum(item.tensors for item in items),
        "imatrix": {},
        "projector": "built in" if source.vision else None,
        "file_bytes": size,
        "header_bytes": headers,
        "listed_bytes": listed,
        "adds_up": listed == size,
        "problem": None,
    }, items
