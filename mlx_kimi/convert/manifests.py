"""Building the manifest of a container or a saved trunk. It is written last, so only a finished folder has one."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from mlx_kimi.checkpoint import Checkpoint, quantized_trunk, waste
from mlx_kimi.configs.common import text_config
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.convert.expert_steps import ExpertStep
from mlx_kimi.convert.journal import Journal
from mlx_kimi.convert.settings import Settings
from mlx_kimi.convert.steps import Step
from mlx_kimi.convert.trunk_steps import TrunkItem, TrunkStep
from mlx_kimi.quants import VQ, Affine, Symmetric, symmetric, vq


def _expert_quant(encoding: VQ | None) -> dict[str, Any]:
    if encoding is None:
        return {"fmt": "MXFP4"}
    return {
        "fmt": encoding.name.upper(),
        "stages": encoding.stages,
        "vec_dim": vq.VECTOR,
        "entries": encoding.entries,
        "index_block": vq.BLOCK,
        "index_bits": encoding.index_bits,
        "bits_per_weight": encoding.stages,
    }


def _trunk_entries(steps: Sequence[Step], journal: Journal) -> Iterator[tuple[TrunkItem, dict[str, Any]]]:
    """Yield each trunk tensor, with the fields of its manifest entry that containers and saved trunks share."""
    for step in steps:
        if isinstance(step, TrunkStep):
            for item, piece in zip(step.items, journal.pieces(step.name), strict=True):
                yield item, {"name": item.name, "off": piece.offset, "bytes": piece.size, "crc32": piece.crc32}


def is_waste_compatible(source: Checkpoint, settings: Settings) -> bool:
    """Whether WASTE's engine can run a container that is made from `source` with these settings."""
    # WASTE would ignore the indexer of a model that has sparse attention, and does not know kv_b_proj in halves.
    text = text_config(source.config)
    supported_model = is_kimi(source.config) and not (text.get("dsa_config") or text.get("split_kv_b"))
    return supported_model and settings.vq is not None and settings.bits in (4, 8)


def container(source: Checkpoint, settings: Settings, steps: Sequence[Step], journal: Journal) -> dict[str, Any]:
    """The manifest of a container: the model's config, and the place and encoding of every weight."""
    config = {key: value for key, value in source.config.items() if key != "chat_defaults"}
    prefix = ""
    if is_kimi(config) and "text_config" in config:
        architecture: str | None = "kimi-k3"
        prefix = "language_model."
        outer = {key: value for key, value in config.items() if key != "text_config"}
        config = {**config["text_config"], "_outer": outer}
    else:
        architecture = "kimi-linear" if is_kimi(config) else config.get("model_type")
    format_codes = {encoding: code for code, encoding in waste.EXTENDED_TRUNK_FORMATS.items()}
    trunk = []
    for item, entry in _trunk_entries(steps, journal):
        target = item.target
        if item.name in source.trunk:  # The vision tower's tensors get no prefix.
            entry["name"] = prefix + item.name
        entry |= {"fmt": format_codes[target.encoding], "shape": target.shape}
        if isinstance(target.encoding, Symmetric):
            scales_offset = item.offset + target.encoding.parts(target.rows, target.cols)[0].nbytes
            entry |= {"group": symmetric.GROUP, "scale_off": scales_offset}
        trunk.append(entry)
    expert_steps = [step for step in steps if isinstance(step, ExpertStep)]
    manifest = {
        "format_version": 0 if is_waste_compatible(source, settings) else waste.EXTENDED_VERSION,
        "arch": architecture,
        "tensor_prefix": prefix,
        "config": config,
        "expert_quant": _expert_quant(settings.vq),
        "layers": {str(step.target.layer): _layer_entry(step, journal) for step in expert_steps},
        "trunk": sorted(trunk, key=lambda entry: entry["name"]),
        "converted_with": settings.as_dict(),
    }
    if not is_kimi(source.config):  # mlx-lm's `sanitize` needs them to tell how the trunk is stored
        manifest["expert_shapes"] = source.expert_shapes
    if "chat_defaults" in source.config:
        manifest["chat_defaults"] = source.config["chat_defaults"]
    return manifest


def _layer_entry(step: ExpertStep, journal: Journal) -> dict[str, Any]:
    bank = step.target
    entry = {
        "file": bank.path.name,
        "experts": bank.count,
        "bytes": step.size,
        "codebook_base": bank.codebook_base,
        "shape": [bank.layout.inner, bank.layout.width],
        "error": round(journal.error(step.name), 5),
    }
    _, *codebooks = journal.pieces(step.name)
    if codebooks:
        entry["codebooks_crc32"] = codebooks[0].crc32
    return entry


def trunk_only(source: Checkpoint, settings: Settings, steps: Sequence[Step], journal: Journal) -> dict[str, Any]:
    """The manifest of a saved trunk. It locates and identifies the source model, which keeps the other weights."""
    trunk = []
    for item, entry in _trunk_entries(steps, journal):
        assert isinstance(item.target.encoding, Affine)
        trunk.append(entry | {"bits": item.target.encoding.bits, "group": item.target.encoding.group})
    source_path = source.folder.resolve() / (source.entry.name if source.entry else "")
    return {
        "format_version": quantized_trunk.FORMAT_VERSION,
        "bits": settings.bits,
        "trunk_method": settings.trunk_method,
        "calibrate": settings.as_dict()["calibrate"],
        "source": [os.path.relpath(source_path, journal.out.resolve()), str(source_path)],
        "fingerprints": {name: journal.fingerprints[name] for step in steps for name in step.shards},
        "trunk": trunk,
    }
