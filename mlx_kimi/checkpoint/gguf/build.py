"""The files of one GGUF build, read as one: a single file, llama.cpp's splits, or raw parts that are never joined."""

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

_IN_ORDER = "Give the parts back their own names, or download them again."


def find(path: Path) -> list[Path]:
    """The files that are there of the build that a file belongs to, or that a folder holds. It may hold none."""
    if path.is_dir():
        with files.reading(path):
            found = names.builds(own.name for own in path.iterdir() if own.is_file())
            found = found or names.builds(f"{own.parent.name}/{own.name}" for own in path.glob("*/*.gguf*"))
        if len(found) > 1:
            listed = ", ".join(own[0] for own in found.values())
            raise InputError(f"{path} holds several GGUF builds. Give --model one of their files: {listed}.")
        paths = [path / name for own in found.values() for name in own]
        wholes = [own for own in paths if _name(own).kind == "whole"]
        return wholes or [own for own in paths if _name(own).kind == _name(paths[0]).kind]
    if not (given := names.parse(path.name)) or given.kind == "whole":
        return [path]
    beside = {own: names.parse(own.name) for own in path.parent.iterdir()}
    return sorted(
        (
            own
            for own, name in beside.items()
            if name and (name.build, name.kind, name.count) == (given.build, given.kind, given.count)
        ),
        key=_name,
    )


def _name(path: Path) -> names.Name:
    return names.parse(path.name) or names.Name(path.name, "whole", 1, 1)


@dataclass
class Build:
    """Opens with any parts that follow the first in order, so that it can be inspected. See `require_whole`."""

    paths: list[Path]

    def __post_init__(self) -> None:
        first = _name(self.paths[0])
        self.raw = first.kind == "raw"
        self._start = 0 if self.raw and first.number == 0 else 1
        if first.number > 1:
            raise self._missing(self._start)
        lead = files.joined(self.paths) if self.raw else self.paths[0]
        self.headers = {lead: header.read(lead)}
        self.keys: dict[str, Any] = self.headers[lead].keys
        self._unreadable: list[CheckpointError] = []
        for path in () if self.raw else self.paths[1:]:
            try:
                self.headers[path] = header.read(path)
            except CheckpointError as error:
                self._unreadable.append(error)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path, own in self.headers.items():
            for name, (shape, encoding, offset, size) in own.tensors.items():
                if name in tensors:
                    raise CheckpointError(f"{path} has {name}, which another split has too. {_IN_ORDER}")
                tensors[name] = Tensor(shape, encoding, (files.located(Extent(path, offset, size)),))
        return tensors

    def require_whole(self) -> None:
        numbers, count = [_name(path).number for path in self.paths], _name(self.paths[0]).count or len(self.paths)
        for number in range(self._start, self._start + min(count, len(numbers) + 1)):
            if number not in numbers:
                raise self._missing(number)
        if self._unreadable:
            raise self._unreadable[0]
        if self.raw:
            self._require_sound_parts(*self.headers.values())
            return
        for i, (path, own) in enumerate(self.headers.items()):
            place = own.keys.get("split.no", 0), own.keys.get("split.count") or 1
            if place != (i, len(self.paths)):
                own_number = place[0] + 1 if isinstance(place[0], int) else place[0]
                raise CheckpointError(
                    f"{path} is named as split {i + 1} of {len(self.paths)}, but its header says "
                    f"{own_number!r} of {place[1]!r}. {_IN_ORDER}"
                )
            if own.end > (size := files.size_of(path)):
                raise files.too_short(path, size, own.end)
        if (promised := self.keys.get("split.tensors.count", len(self.tensors))) != len(self.tensors):
            raise CheckpointError(
                f"{self.paths[0]} promises {promised} tensors, and its splits have {len(self.tensors)}. {files.AGAIN}"
            )

    def _missing(self, number: int) -> CheckpointError:
        path, count = self.paths[0], _name(self.paths[0]).count
        own = f"{_name(path).number:0{5 if _name(path).kind == 'split' else 1}}"
        before, found, after = path.name.rpartition(f"{own}-of-")
        name = f" ({before}{number:0{len(own)}}-of-{after})" if found else ""
        return CheckpointError(
            f"Part {number}{f' of {count}' if count else ''} of {path.parent / _name(path).build} is missing{name}. "
            "Finish the download."
        )

    def _require_sound_parts(self, whole: Header) -> None:
        """Raw parts have no headers. They are cut to one size, and a part in the wrong place has senseless scales."""
        sizes = list(map(files.size_of, self.paths))
        odd = [(path, size) for path, size in zip(self.paths[:-1], sizes, strict=False) if size < max(sizes)]
        if sum(sizes) < whole.end:
            if odd:
                raise files.too_short(*odd[0], min(max(sizes), odd[0][1] + whole.end - sum(sizes)))
            if not _name(self.paths[0]).count and sizes[-1] == sizes[0]:
                raise self._missing(self._start + len(sizes))
            raise files.too_short(self.paths[-1], sizes[-1], sizes[-1] + whole.end - sum(sizes))
        if sum(sizes) > round_up(whole.end, whole.alignment):
            extra = sum(sizes) - whole.end
            raise CheckpointError(f"The parts of {self.paths[0]} have {extra:,} bytes too many. {_IN_ORDER}")
        if len(odd) == 1 and len(sizes) > 2 and sizes[-1] == max(sizes) and odd[0][0] != self.paths[0]:
            raise CheckpointError(f"{odd[0][0]} is out of order: it has the size of the last part. {_IN_ORDER}")
        for path in self.paths[1:]:
            own = [
                (name, t)
                for name, t in self.tensors.items()
                if t.extents[0].path == path and isinstance(t.encoding, Ggml)
            ]
            for name, tensor in own[:: len(own) // 8 + 1]:
                if not _has_sane_scales(tensor):
                    raise CheckpointError(f"{path} is out of order or damaged: {name} is not there. {_IN_ORDER}")


def _has_sane_scales(tensor: Tensor) -> bool:
    assert isinstance(tensor.encoding, Ggml)
    extent, size, halves = tensor.extents[0], tensor.encoding.size, tensor.encoding.halves
    blocks = files.read(extent._replace(size=min(extent.size, 256 * size))).reshape(-1, size)
    if tensor.encoding.label == "MXFP4":
        return bool((blocks[:, 0] < 127 + 14).all())
    return not halves or bool((np.abs(blocks[:, halves[0] : halves[0] + 2].copy().view(np.float16)) < 1e4).all())
