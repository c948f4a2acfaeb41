"""Rebuilds K3's release from its list of tensors: the real index and headers, in sparse files that take no disk."""

import gzip
import json
import os
import re
import shutil
from collections import defaultdict
from pathlib import Path

from synthetic import safetensors_header
from synthetic_shapes import Shape


def write_sparse_release(folder: Path, source: Path) -> None:
    """Fills `folder`. `source` is reference/kimi-k3 of the outside fixtures."""
    index = gzip.decompress((source / "model.safetensors.index.json.gz").read_bytes())
    (folder / "model.safetensors.index.json").write_bytes(index)
    for name in ("config.json", "tiktoken.model", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    rows = (line.split("\t") for line in (source / "tensors.tsv").read_text().splitlines()[1:])
    table = {name: (dtype, json.loads(shape)) for name, dtype, shape, _ in rows}
    shards: dict[str, dict[str, tuple[str, Shape]]] = defaultdict(dict)
    for name, shard in json.loads(index)["weight_map"].items():
        pattern = re.sub(r"experts\.\d+", "experts.{E}", re.sub(r"(layers|blocks)\.\d+", r"\1.{L}", name))
        shards[shard][name] = table[pattern]
    for shard, tensors in shards.items():
        order = sorted(tensors, key=lambda name: (["F32", "BF16", "U8"].index(tensors[name][0]), name))
        header, size = safetensors_header({name: tensors[name] for name in order})
        (folder / shard).write_bytes(header)
        os.truncate(folder / shard, size)
