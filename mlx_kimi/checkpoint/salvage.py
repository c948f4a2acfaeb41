"""Opening what can be opened of a damaged model, so that `verify` can list every fault and not only the first."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import Checkpoint, Tensor, files, quantized_parts, release, shards, waste
from mlx_kimi.checkpoint.gguf.build import Build
from mlx_kimi.checkpoint.tensor_table import TensorTable
from mlx_kimi.errors import CheckpointError


def sound_part(path: Path, on_fault: files.OnFault) -> Checkpoint:
    """Reports each file that is missing, short or malformed, and returns the weights that lie in the others.

    Outside a container, the experts are among the result's trunk tensors, since their layers may be incomplete.
    """
    folder = path if path.is_dir() else path.parent
    tensors: dict[str, Tensor] = {}
    with files.reporting(on_fault):
        if paths := checkpoint.gguf_files(path):
            tensors = _gguf_tensors(Build(paths), on_fault)
        elif checkpoint.is_release(folder):
            tensors = _release_tensors(folder, on_fault)
        elif (folder / waste.MANIFEST).exists():
            return waste.read(folder, on_fault)
    return Checkpoint(folder, {}, tensors, {}, {})


def _gguf_tensors(build: Build, on_fault: files.OnFault) -> dict[str, Tensor]:
    for fault in build.faults():
        on_fault(fault)
    if build.raw:  # Past a part that is short or missing, no offset is known.
        return {}
    sizes = {path: files.size_of(path) for path in build.headers}
    return {
        name: tensor
        for name, tensor in build.tensors.items()
        if all(offset + size <= sizes[path] for path, offset, size in tensor.extents)
    }


def _release_tensors(folder: Path, on_fault: files.OnFault) -> dict[str, Tensor]:
    quantization: dict[str, Any] = {}
    with files.reporting(on_fault):
        quantization = files.read_json(folder / release.CONFIG).get("quantization") or {}
    tensors: dict[str, Tensor] = {}
    for path in shards.listed(folder, ()):
        with files.reporting(on_fault):
            table = TensorTable.from_headers([shards.parse_header(path, *shards.header_text(path))])
            with suppress(CheckpointError), files.parsing(path):  # A matrix's scales may be in another shard.
                tensors |= quantized_parts.join(table.entries(table.rows), quantization)
    return tensors
