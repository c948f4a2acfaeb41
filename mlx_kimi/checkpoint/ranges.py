"""A checkpoint as byte ranges, whatever its file format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_kimi.errors import CheckpointError, InputError, UnsupportedError
from mlx_kimi.quants import Encoding, ExpertLayout


class Extent(NamedTuple):
    path: Path
    offset: int
    size: int


@dataclass(frozen=True)
class Tensor:
    """A trunk tensor. It is encoded as a matrix whose rows run along its last axis."""

    shape: tuple[int, ...]
    encoding: Encoding
    extents: tuple[Extent, ...]  # one for each part of the encoding
    restore: Callable[[Any], Any] | None = None  # undoes a writer's change, to a small tensor or to the rows' order

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return self.shape[-1] if self.shape else 1


class Record(NamedTuple):
    """One expert: what to read, and where each of its form's parts lies in that."""

    reads: tuple[Extent, ...]
    places: tuple[tuple[int, int], ...]  # (index into reads, offset within that read)


@dataclass
class Bank(ABC):
    """The routed experts of one layer."""

    layer: int
    count: int
    layout: ExpertLayout
    codebooks: tuple[np.ndarray, ...] = field(default=(), kw_only=True)  # of gate, up and down, for VQ

    @abstractmethod
    def record(self, expert: int) -> Record: ...

    @abstractmethod
    def extent(self) -> tuple[int, int]:
        """The most bytes, and the most reads, that one of the records takes."""

    def files(self) -> list[Path]:
        return [self.record(0).reads[0].path]

    def probe(self, expert: int) -> None:  # noqa: B027
        """Raises if a glance at one expert shows that the file is not this bank."""

    @abstractmethod
    def check(self, expert: int, data: list[np.ndarray], checksum: bool) -> None:
        """Raises if the bytes just read are not this expert's, where the format can tell."""


class Share(NamedTuple):
    """The experts of one of several ranks."""

    rank: int
    ranks: int

    def experts(self, count: int) -> range:
        return range(count * self.rank // self.ranks, count * (self.rank + 1) // self.ranks)


@dataclass
class Checkpoint:
    folder: Path
    config: dict[str, Any]  # as in the release's config.json
    trunk: dict[str, Tensor]  # the text model's, without K3's "language_model." prefix
    vision: dict[str, Tensor]
    banks: dict[int, Bank]
    has_checksums: bool = False
    entry: Path | None = None  # the first file, where a folder can hold several models
    share: Share | None = None  # if its files have holes for all other experts
    fingerprint: str | None = None  # of the whole model, once it is known
    config_file: str = "config.json"

    @contextmanager
    def naming_its_config(self) -> Iterator[None]:
        """The checks of a config know its keys, and not its file."""
        try:
            yield
        except (CheckpointError, UnsupportedError) as error:
            if str(self.folder) in str(error):
                raise
            raise type(error)(f"{self.entry or self.folder / self.config_file}: {error}") from error

    @property
    def origin(self) -> Path:
        """What opens it again."""
        return self.entry or self.folder

    def encodings(self) -> list[Encoding]:
        """All that its weights have."""
        of_experts = [encoding for bank in self.banks.values() for encoding, _, _ in bank.layout.matrices]
        return list(dict.fromkeys([*(t.encoding for t in (self.trunk | self.vision).values()), *of_experts]))

    def expert_files(self) -> set[Path]:
        return {path for bank in self.banks.values() for path in bank.files()}

    def files(self) -> set[Path]:
        """All that hold weights."""
        return self.expert_files() | {own.path for t in (self.trunk | self.vision).values() for own in t.extents}

    def require_whole(self) -> None:
        if self.share:
            raise InputError(
                f"{self.folder} holds only the share of rank {self.share.rank} of {self.share.ranks}. "
                "Give it to that rank of mlx.launch, or give the whole model."
            )

    @staticmethod
    def divide(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Stored tensors as (trunk, vision)."""
        vision = {name: t for name, t in tensors.items() if name.startswith(("vision_tower.", "mm_projector."))}
        trunk = {name.removeprefix("language_model."): t for name, t in tensors.items() if name not in vision}
        return trunk, vision
