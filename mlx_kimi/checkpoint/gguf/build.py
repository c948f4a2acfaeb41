"""Reads the files of one GGUF build (one quantization of a model) as if they were a single file.

A build is one file, or llama.cpp's "splits", which each have a header, or "raw parts", which are plain slices of one
file. Raw parts are read in place and never concatenated on disk.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.gguf import header, names
from mlx_kimi.checkpoint.gguf.header import Header
from mlx_kimi.checkpoint.ranges import Extent, Tensor
from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.quants import Ggml
from mlx_kimi.utils.units import round_up

_MAX_MISSING_PARTS = 1000  # that are named
_ORDER_ADVICE = "Give the parts back their own names, or download them again."


def find(path: Path) -> list[Path]:
    """Returns the existing files of a build, in order, given one of them or their folder. A folder may have none."""
    if path.is_dir():
        return _find_in_folder(path)
    given = names.parse(path.name)
    if not given or given.kind == "whole":
        return [path]
    parts = []
    for sibling in path.parent.iterdir():
        name = names.parse(sibling.name)
        if name and (name.build, name.kind, name.count) == (given.build, given.kind, given.count):
            parts.append(sibling)
    return sorted(parts, key=_name)


def _find_in_folder(folder: Path) -> list[Path]:
    """Returns the files of the only build in `folder`, or else in its subfolders. A whole file wins over its parts."""
    with files.reading(folder):
        builds = names.builds(path.name for path in folder.iterdir() if path.is_file())
        if not builds:
            builds = names.builds(f"{path.parent.name}/{path.name}" for path in folder.glob("*/*.gguf*"))
    if len(builds) > 1:
        listed = ", ".join(file_names[0] for file_names in builds.values())
        raise InputError(f"{folder} holds several GGUF builds. Give --model one of their files: {listed}.")
    paths = [folder / name for file_names in builds.values() for name in file_names]
    whole_files = [path for path in paths if _name(path).kind == "whole"]
    return whole_files or [path for path in paths if _name(path).kind == _name(paths[0]).kind]


def _name(path: Path) -> names.Name:
    """Parses a file's name. A name that does not look like a GGUF's counts as that of a whole file."""
    return names.parse(path.name) or names.Name(path.name, "whole", 1, 1)


@dataclass
class Build:
    """The parsed headers of a GGUF build's files, which `paths` lists in order.

    Only the first part must be present, so that an unfinished download can be inspected. Call `require_whole` before
    reading weights.
    """

    paths: list[Path]

    def __post_init__(self) -> None:
        first = _name(self.paths[0])
        self.raw = first.kind == "raw"
        self._first_number = 0 if self.raw and first.number == 0 else 1  # Raw parts may be numbered from 0.
        if first.number > 1:
            raise self._missing(self._first_number)
        first_path = files.joined(self.paths) if self.raw else self.paths[0]
        self.headers = {first_path: header.read(first_path)}
        self.keys: dict[str, Any] = self.headers[first_path].keys
        self._header_errors: list[CheckpointError] = []
        if not self.raw:
            for path in self.paths[1:]:
                try:
                    self.headers[path] = header.read(path)
                except CheckpointError as error:
                    self._header_errors.append(error)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that the readable headers list, by their GGUF names."""
        tensors: dict[str, Tensor] = {}
        for path, file_header in self.headers.items():
            for name, (shape, encoding, offset, size) in file_header.tensors.items():
                if name in tensors:
                    raise CheckpointError(f"{path} has {name}, which another split has too. {_ORDER_ADVICE}")
                tensors[name] = Tensor(shape, encoding, (files.located(Extent(path, offset, size)),))
        return tensors

    def require_whole(self) -> None:
        """Raises if any part of the build is missing, truncated or out of order."""
        for fault in self.faults():
            raise fault
        if self.raw:
            self._check_raw_parts(*self.headers.values())
        else:
            self._check_splits()

    def faults(self) -> Iterator[CheckpointError]:
        """Yields an error for each part that is missing, and for each split that is unreadable or truncated."""
        numbers = [_name(path).number for path in self.paths]
        count = min(_name(self.paths[0]).count or len(self.paths), len(self.paths) + _MAX_MISSING_PARTS)
        for number in range(self._first_number, self._first_number + count):
            if number not in numbers:
                yield self._missing(number)
        yield from self._header_errors
        for path, split_header in () if self.raw else self.headers.items():
            if (size := files.size_of(path)) < split_header.end:
                yield files.too_short(path, size, split_header.end)

    def _check_splits(self) -> None:
        """Checks each split's position against its header, and the total number of tensors."""
        for i, (path, split_header) in enumerate(self.headers.items()):
            stated_index = split_header.keys.get("split.no", 0)
            stated_count = split_header.keys.get("split.count") or 1
            if (stated_index, stated_count) != (i, len(self.paths)):
                stated_number = stated_index + 1 if isinstance(stated_index, int) else stated_index
                raise CheckpointError(
                    f"{path} is named as split {i + 1} of {len(self.paths)}, but its header says "
                    f"{stated_number!r} of {stated_count!r}. {_ORDER_ADVICE}"
                )
        promised = self.keys.get("split.tensors.count", len(self.tensors))
        if promised != len(self.tensors):
            raise CheckpointError(
                f"{self.paths[0]} promises {promised} tensors, and its splits have {len(self.tensors)}. "
                + files.REDOWNLOAD
            )

    def _missing(self, number: int) -> CheckpointError:
        """Returns the error for a missing part, with that part's file name if it can be inferred."""
        path = self.paths[0]
        name = _name(path)
        digits = str(name.number).zfill(5 if name.kind == "split" else 1)
        before, found, after = path.name.rpartition(f"{digits}-of-")
        file_name = f" ({before}{number:0{len(digits)}}-of-{after})" if found else ""
        of_count = f" of {name.count}" if name.count else ""
        return CheckpointError(
            f"Part {number}{of_count} of {path.parent / name.build} is missing{file_name}. Finish the download."
        )

    def _check_raw_parts(self, file_header: Header) -> None:
        """Checks that raw parts are complete and in order, although they have no headers to say so.

        All parts but the last are cut to one size, and a part in the wrong position has implausible scales.
        """
        sizes = list(map(files.size_of, self.paths))
        full_size = max(sizes)
        short_parts = [(path, size) for path, size in zip(self.paths[:-1], sizes, strict=False) if size < full_size]
        missing_bytes = file_header.end - sum(sizes)
        if missing_bytes > 0:
            if short_parts:
                path, size = short_parts[0]
                raise files.too_short(path, size, min(full_size, size + missing_bytes))
            if not _name(self.paths[0]).count and sizes[-1] == sizes[0]:
                raise self._missing(self._first_number + len(sizes))
            raise files.too_short(self.paths[-1], sizes[-1], sizes[-1] + missing_bytes)
        if sum(sizes) > round_up(file_header.end, file_header.alignment):
            extra = sum(sizes) - file_header.end
            raise CheckpointError(f"The parts of {self.paths[0]} have {extra:,} bytes too many. {_ORDER_ADVICE}")
        if len(short_parts) == 1 and len(sizes) > 2 and sizes[-1] == full_size:
            path, _ = short_parts[0]
            if path != self.paths[0]:
                raise CheckpointError(f"{path} is out of order: it has the size of the last part. {_ORDER_ADVICE}")
        for path in self.paths[1:]:
            quantized = [
                (name, tensor)
                for name, tensor in self.tensors.items()
                if tensor.extents[0].path == path and isinstance(tensor.encoding, Ggml)
            ]
            for name, tensor in quantized[:: len(quantized) // 8 + 1]:  # Sample at most eight tensors per part.
                if not _has_plausible_scales(tensor):
                    raise CheckpointError(f"{path} is out of order or damaged: {name} is not there. {_ORDER_ADVICE}")


def _has_plausible_scales(tensor: Tensor) -> bool:
    """Returns whether the scales in a quantized tensor's first 256 blocks are small enough to be real ones."""
    encoding = tensor.encoding
    assert isinstance(encoding, Ggml)
    extent = tensor.extents[0]
    blocks = files.read(extent._replace(size=min(extent.size, 256 * encoding.size))).reshape(-1, encoding.size)
    if encoding.label == "MXFP4":
        return bool((blocks[:, 0] < 127 + 14).all())  # The first byte is an exponent with a bias of 127.
    if not encoding.halves:
        return True
    offset = encoding.halves[0]
    scales = blocks[:, offset : offset + 2].copy().view(np.float16)
    return bool((np.abs(scales) < 1e4).all())
