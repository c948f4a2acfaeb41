"""The expert records of a WASTE container: a header, three sets of indices, then three sets of scales."""

import struct
import zlib
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.ranges import Bank, Extent, Record
from mlx_kimi.errors import CheckpointError
from mlx_kimi.quants import VQ, Encoding
from mlx_kimi.utils.units import round_up

HEADER = struct.Struct("<4sHHBxHH2xI4II8x")
_OWN_MXFP4 = 128  # a format that WASTE does not have, with codes in the place of indices
_FIELDS = (
    "magic",
    "layer",
    "expert",
    "format",
    "first codebook",
    "low-rank id",
    "size in blocks",
    "gate offset",
    "up offset",
    "down offset",
    "scales offset",
)


@dataclass
class WasteBank(Bank):
    path: Path
    stride: int
    codebook_base: int

    @property
    def encoding(self) -> Encoding:
        return self.layout.down

    @cached_property
    def offsets(self) -> list[int]:
        """Of the gate, up and down indices, of their scales, and of the end."""
        parts = self.layout.parts
        return list(accumulate((part.nbytes for part in parts[0::2] + parts[1::2]), initial=HEADER.size))

    def record(self, expert: int) -> Record:
        places = tuple((0, self.offsets[i]) for i in (0, 3, 1, 4, 2, 5))
        return Record((Extent(self.path, expert * self.stride, self.extent()[0]),), places)

    def extent(self) -> tuple[int, int]:
        return round_up(self.offsets[-1], 4096), 1  # the stride, unless a writer padded it further

    def header_fields(self, expert: int) -> tuple[bytes | int, ...]:
        """All of a correct header but its checksum."""
        code = _OWN_MXFP4 if not isinstance(self.encoding, VQ) else 8 if self.encoding.index_bits == 6 else 4
        return (
            b"WEXP",
            self.layer,
            expert,
            code,
            self.codebook_base,
            0,
            self.stride // 4096,
            *self.offsets[:4],
        )

    def pack(self, expert: int, parts: list[np.ndarray]) -> bytes:
        """The record, from the parts of its form."""
        body = b"".join(part.tobytes() for part in parts[0::2] + parts[1::2])
        return (HEADER.pack(*self.header_fields(expert), zlib.crc32(body)) + body).ljust(self.stride, b"\0")

    def probe(self, expert: int) -> None:
        self.check_header(expert, files.read(Extent(self.path, expert * self.stride, HEADER.size)))

    def check_header(self, expert: int, record: np.ndarray) -> int:
        """Returns the checksum that the header states."""
        *found, checksum = HEADER.unpack_from(record.data)
        for field, value, wanted in zip(_FIELDS, found, self.header_fields(expert), strict=True):
            if value != wanted and (field, value, wanted) != ("format", 5, 4):  # VQ2R has both codes
                raise self._damaged(expert, f"has a wrong header: its {field} is {value!r}, not {wanted!r}")
        return checksum

    def check(self, expert: int, data: list[np.ndarray], checksum: bool) -> None:
        (record,) = data
        stated = self.check_header(expert, record)
        blank = not record[self.offsets[-1] - 16 : self.offsets[-1]].any()  # its last scales
        if (checksum or blank) and zlib.crc32(record[HEADER.size : self.offsets[-1]].data) != stated:
            raise self._damaged(expert, "fails its checksum")
        if not isinstance(self.encoding, VQ):
            return
        entries = self.encoding.entries
        if entries < 1 << self.encoding.index_bits and record[HEADER.size : self.offsets[3]].max() >= entries:
            raise self._damaged(expert, f"has an index beyond its codebook's {entries} entries")

    def _damaged(self, expert: int, how: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: the record of expert {expert} of layer {self.layer} {how}. {files.AGAIN}")
