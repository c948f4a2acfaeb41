"""The format-independent description of a model: which bytes of which files hold each tensor and each expert."""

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
    """A range of bytes in a file."""

    path: Path
    offset: int
    size: int


class Checksum(NamedTuple):
    """The CRC-32 that mlx_kimi's converter recorded for a range of bytes. `what` names them in an error."""

    what: str
    extent: Extent
    crc32: int
    way_out: str


@dataclass(frozen=True)
class Tensor:
    """The shape, encoding and file location of a tensor that is not a routed expert.

    It is encoded as a matrix: the last axis gives the columns, and all other axes are flattened into rows.
    """

    shape: tuple[int, ...]
    encoding: Encoding
    extents: tuple[Extent, ...]  # one for each array of the encoding: codes, then any scales and biases
    # Undoes a transformation that the file's writer applied: to a small tensor's values, or to a matrix's row order.
    restore: Callable[[Any], Any] | None = None
    checksum: Checksum | None = None

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return self.shape[-1] if self.shape else 1

    def split_rows(self, count: int) -> list["Tensor"]:
        """Cuts the tensor into `count` matrices of equal size."""
        if self.rows % count:
            raise CheckpointError(f"{self.extents[0].path}: {self.rows} rows cannot be {count} matrices of one size.")
        shape = self.rows // count, self.cols
        return [
            Tensor(
                shape, self.encoding, tuple(Extent(p, at + i * (n // count), n // count) for p, at, n in self.extents)
            )
            for i in range(count)
        ]


class Record(NamedTuple):
    """The location of one expert on disk: the byte ranges to read, and where each of its arrays lies in them."""

    reads: tuple[Extent, ...]
    places: tuple[tuple[int, int], ...]  # for each of `ExpertLayout.parts`: (index into reads, offset in that read)


@dataclass
class Bank(ABC):
    """The routed experts of one layer, as stored on disk. Each file format has a subclass."""

    layer: int
    count: int  # the number of experts
    layout: ExpertLayout
    codebooks: tuple[np.ndarray, ...] = field(default=(), kw_only=True)  # VQ codebooks of gate, up and down
    codebooks_checksum: Checksum | None = field(default=None, kw_only=True)

    @abstractmethod
    def record(self, expert: int) -> Record:
        """Returns the location on disk of one expert."""

    @abstractmethod
    def max_bytes_and_reads(self) -> tuple[int, int]:
        """Returns the maximum number of bytes, and of separate reads, that it takes to load one expert."""

    def files(self) -> list[Path]:
        """Returns the files that hold this layer's experts."""
        return [self.record(0).reads[0].path]

    def probe(self, expert: int) -> None:  # noqa: B027
        """Raises if one expert's header shows that the file is the wrong one. Formats without headers do nothing."""

    @abstractmethod
    def check(self, expert: int, data: list[np.ndarray], checksum: bool) -> None:
        """Raises if `data`, the bytes just read for `expert`, are wrong, as far as the format can tell.

        `checksum` asks for the stored checksum to be verified too.
        """


class Share(NamedTuple):
    """The slice of every layer's experts that one rank holds, when a model is spread over `ranks` Macs."""

    rank: int
    ranks: int

    def experts(self, count: int) -> range:
        """Returns the numbers of this rank's experts in a layer of `count` experts."""
        return range(count * self.rank // self.ranks, count * (self.rank + 1) // self.ranks)


@dataclass
class Checkpoint:
    """A model on disk: its config and the locations of all its weights. No weights are loaded."""

    folder: Path
    config: dict[str, Any]  # laid out like config.json, whatever the file format
    trunk: dict[str, Tensor]  # the text model's tensors but for routed experts, without K3's "language_model." prefix
    vision: dict[str, Tensor]  # the vision tower's and the projector's tensors
    banks: dict[int, Bank]  # the routed experts, by layer
    has_checksums: bool = False  # whether each expert is stored with a checksum
    entry: Path | None = None  # the first file of a GGUF build, since one folder can hold several builds
    share: Share | None = None  # set if the files hold only one rank's experts, with holes for the others
    fingerprint: str | None = None  # the whole model's fingerprint, once it is known
    config_file: str = "config.json"  # the file that the config came from, for error messages
    # The names and shapes that the routed experts have in a safetensors source. A "*" in a name stands for an expert's
    # number, and the shape then begins with their count.
    expert_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @contextmanager
    def naming_config_in_errors(self) -> Iterator[None]:
        """Adds the config file's path to errors raised in the block, since config validation knows only the keys."""
        try:
            yield
        except (CheckpointError, UnsupportedError) as error:
            if str(self.folder) in str(error):
                raise
            raise type(error)(f"{self.entry or self.folder / self.config_file}: {error}") from error

    @property
    def origin(self) -> Path:
        """The path from which this model can be opened again: its first GGUF file, or else its folder."""
        return self.entry or self.folder

    def encodings(self) -> list[Encoding]:
        """Returns the distinct encodings that the model's weights use."""
        encodings = [tensor.encoding for tensor in (self.trunk | self.vision).values()]
        encodings += [encoding for bank in self.banks.values() for encoding, _, _ in bank.layout.matrices]
        return list(dict.fromkeys(encodings))

    def checksums(self) -> list[Checksum]:
        """Returns those of the codebooks, and of the trunk's and the vision tower's tensors."""
        of_tensors = (tensor.checksum for tensor in (self.trunk | self.vision).values())
        return list(filter(None, [*(bank.codebooks_checksum for bank in self.banks.values()), *of_tensors]))

    def expert_files(self) -> set[Path]:
        return {path for bank in self.banks.values() for path in bank.files()}

    def files(self) -> set[Path]:
        """Returns every file that holds weights."""
        tensors = (self.trunk | self.vision).values()
        return self.expert_files() | {extent.path for tensor in tensors for extent in tensor.extents}

    def require_whole(self) -> None:
        """Raises if the files hold only one rank's share of the experts."""
        if self.share:
            raise InputError(
                f"{self.folder} holds only the share of rank {self.share.rank} of {self.share.ranks}. "
                "Give it to that rank of mlx.launch, or give the whole model."
            )

    @staticmethod
    def divide(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Splits stored tensors by name into (trunk, vision), and drops the trunk's "language_model." prefix."""
        vision_prefixes = ("vision_tower.", "mm_projector.")
        vision = {name: tensor for name, tensor in tensors.items() if name.startswith(vision_prefixes)}
        trunk = {name.removeprefix("language_model."): tensor for name, tensor in tensors.items() if name not in vision}
        return trunk, vision
