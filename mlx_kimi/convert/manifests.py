"""The file that is written last, and that makes a folder a finished container or trunk."""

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
from mlx_kimi.convert.trunk_steps import Item, TrunkStep
from mlx_kimi.quants import Affine, Symmetric, symmetric, vq

_VQ3R = {
    "fmt": "VQ3R",
    "stages": 3,
    "vec_dim": vq.VECTOR,
    "entries": 256,
    "index_block": vq.BLOCK,
    "index_bits": 8,
    "bits_per_weight": 3,
}


def _entries(steps: Sequence[Step], journal: Journal) -> Iterator[tuple[Item, dict[str, Any]]]:
    for step in steps:
        if isinstance(step, TrunkStep):
            for item, piece in zip(step.items, journal.pieces(step.name), strict=True):
                yield item, {"name": item.name, "off": piece.offset, "bytes": piece.size, "crc32": piece.crc32}


def waste_reads(source: Checkpoint, settings: Settings) -> bool:
    plain = is_kimi(source.config) and not text_config(source.config).get("dsa_config")  # it would ignore an indexer
    return plain and settings.experts == "vq3r" and settings.bits in (4, 8)


def container(source: Checkpoint, settings: Settings, steps: Sequence[Step], journal: Journal) -> dict[str, Any]:
    config = {key: value for key, value in source.config.items() if key != "chat_defaults"}
    nested = is_kimi(config) and "text_config" in config
    prefix, trunk, layers = "language_model." * nested, [], {}
    codes = {encoding: code for code, encoding in waste.OWN_TRUNK_FORMATS.items()}
    for item, entry in _entries(steps, journal):
        target = item.target
        entry |= {
            "name": prefix * (item.name in source.trunk) + item.name,
            "fmt": codes[target.encoding],
            "shape": target.shape,
        }
        if isinstance(target.encoding, Symmetric):
            scales = item.offset + target.encoding.parts(target.rows, target.cols)[0].nbytes
            entry |= {"group": symmetric.GROUP, "scale_off": scales}
        trunk.append(entry)
    for step in (step for step in steps if isinstance(step, ExpertStep)):
        bank, (_, *books) = step.target, journal.pieces(step.name)
        layers[str(bank.layer)] = {
            "file": bank.path.name,
            "experts": bank.count,
            "bytes": step.size,
            "codebook_base": bank.codebook_base,
            "shape": [bank.layout.inner, bank.layout.width],
            "error": round(journal.error(step.name), 5),
            **({"codebooks_crc32": books[0].crc32} if books else {}),
        }
    outer = {key: value for key, value in config.items() if key != "text_config"}
    return {
        "format_version": 0 if waste_reads(source, settings) else waste.OWN_VERSION,
        "arch": "kimi-k3" if nested else "kimi-linear" if is_kimi(config) else config.get("model_type"),
        "tensor_prefix": prefix,
        "config": {**config["text_config"], "_outer": outer} if nested else config,
        "expert_quant": _VQ3R if settings.experts == "vq3r" else {"fmt": "MXFP4"},
        "layers": layers,
        "trunk": sorted(trunk, key=lambda entry: entry["name"]),
        "converted_with": settings.as_dict(),
        **{key: value for key, value in source.config.items() if key == "chat_defaults"},
    }


def trunk_only(source: Checkpoint, settings: Settings, steps: Sequence[Step], journal: Journal) -> dict[str, Any]:
    trunk = []
    for item, entry in _entries(steps, journal):
        assert isinstance(item.target.encoding, Affine)
        trunk.append(entry | {"bits": item.target.encoding.bits, "group": item.target.encoding.group})
    folder = source.folder.resolve() / (source.entry.name if source.entry else "")
    return {
        "format_version": quantized_trunk.FORMAT_VERSION,
        "bits": settings.bits,
        "source": [os.path.relpath(folder, journal.out.resolve()), str(folder)],
        "fingerprints": {name: journal.source[name] for step in steps for name in step.shards},
        "trunk": trunk,
    }
