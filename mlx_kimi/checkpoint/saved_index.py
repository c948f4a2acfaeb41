"""Saves a large checkpoint's `TensorTable` in the user's cache folder, so that its headers are parsed only once.

A saved index is used only after the safetensors index and every header have been read again, and their digests found
unchanged. Paths and timestamps play no part, so it holds for a copy of the model and on any filesystem. The config is
not saved, and is applied to the table each time.

The file has three parts: a line with the digest of all that follows, a line of JSON, and the table's rows.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.checkpoint import files, shards
from mlx_kimi.checkpoint.tensor_table import ROW, TensorTable
from mlx_kimi.errors import CheckpointError
from mlx_kimi.utils import user_cache

FORMAT_VERSION = 1
MIN_TENSORS = 10_000  # A checkpoint with fewer is parsed in about a tenth of a second.
MAX_FILES = 8  # K3's is 12 MB.
# A change to the code that parses or checks headers makes all saved indexes stale.
_PARSER_DIGEST = shards.digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))))


def tensor_table(folder: Path) -> TensorTable:
    """Returns the table of the checkpoint in `folder`: the saved one if that is valid, or else a newly parsed one."""
    path = _path_for(folder)
    with suppress(CheckpointError), files.parsing(path):  # If the fault is in the model, parsing it will report that.
        contents = files.read_small(path)
        if _is_valid(contents, folder):
            with suppress(OSError):
                os.utime(path)  # The least recently used files are the ones that get deleted.
            return _deserialize(contents, folder)
    digests: dict[Path, str] = {}
    table = shards.entries(folder, digests=digests)
    if len(table.rows) < MIN_TENSORS:
        return table
    contents = _serialize(table, digests, folder)
    user_cache.keep_newest(path.parent, "[0-9a-f]" * 32 + ".bin", MAX_FILES - 1)
    user_cache.write(path, contents)
    # The table's strings lie scattered among those that parsing has freed, and would keep 100 MB resident for K3.
    del table, digests
    return _deserialize(contents, folder)


def _path_for(folder: Path) -> Path:
    """Returns where a model's index is saved, going by the names and sizes of its files. Models may share a path."""
    sizes = {}
    for path in [folder / shards.INDEX, *sorted(folder.glob("[!.]*.safetensors"))]:
        with suppress(OSError):
            sizes[path.name] = path.stat().st_size
    return user_cache.folder() / "indexes" / f"{shards.digest(json.dumps(sizes).encode())}.bin"


def _serialize(table: TensorTable, digests: dict[Path, str], folder: Path) -> bytes:
    fields = {
        "format_version": FORMAT_VERSION,
        "parser": _PARSER_DIGEST,
        "index": digests.get(folder / shards.INDEX),
        "shards": {path.relative_to(folder).as_posix(): digests[path] for path in table.paths},
        "prefixes": table.prefixes,
        "suffixes": table.suffixes,
        "types": table.types,
    }
    parts = json.dumps(fields).encode(), b"\n", table.rows.data
    return b"".join([shards.digest(*parts).encode(), b"\n", *parts])


def _split(contents: bytes) -> tuple[dict[str, Any], memoryview]:
    """Returns the JSON fields of a saved index, and the bytes of its rows."""
    start = contents.index(b"\n") + 1
    end = contents.index(b"\n", start) + 1
    return json.loads(contents[start:end]), memoryview(contents)[end:]


def _is_valid(contents: bytes, folder: Path) -> bool:
    """Returns whether a saved index is intact, and was made by this code from the bytes that `folder` has now."""
    end_of_checksum = contents.index(b"\n")
    if contents[:end_of_checksum] != shards.digest(memoryview(contents)[end_of_checksum + 1 :]).encode():
        return False
    fields, _ = _split(contents)
    if fields["format_version"] != FORMAT_VERSION or fields["parser"] != _PARSER_DIGEST:
        return False
    header_digests = {folder / name: digest for name, digest in fields["shards"].items()}
    return shards.are_unchanged(folder, fields["index"], header_digests)


def _deserialize(contents: bytes, folder: Path) -> TensorTable:
    fields, rows = _split(contents)
    types = [(dtype, tuple(shape)) for dtype, shape in fields["types"]]
    paths = [folder / name for name in fields["shards"]]
    return TensorTable(fields["prefixes"], fields["suffixes"], types, paths, np.frombuffer(rows, ROW))
