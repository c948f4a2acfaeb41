"""Reads and writes the expert records of a container, the WASTE engine's model format.

A record is a header, then the indices of the gate, up and down matrices, then the scales of those three.
"""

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
_MXFP4_FORMAT = 128  # a format code that only mlx_kimi uses: MXFP4 codes take the place of VQ indices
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
    """A layer's experts in a container: one file of equally sized records, each with a checksum."""

    path: Path
    stride: int  # bytes from the start of one record to the next
    codebook_base: int  # the number of this layer's first codebook in codebooks.bin

    @property
    def encoding(self) -> Encoding:
        return self.layout.down

    @cached_property
    def offsets(self) -> list[int]:
        """Byte offsets within a record: of the gate, up and down indices, of their three scales, and of the end."""
        parts = self.layout.parts
        return list(accumulate((part.nbytes for part in parts[0::2] + parts[1::2]), initial=HEADER.size))

    def record(self, expert: int) -> Record:
        places = tuple((0, self.offsets[i]) for i in (0, 3, 1, 4, 2, 5))
        return Record((Extent(self.path, expert * self.stride, self.max_bytes_and_reads()[0]),), places)

    def max_bytes_and_reads(self) -> tuple[int, int]:
        return round_up(self.offsets[-1], 4096), 1  # This equals the stride, unless a writer added more padding.

    def header_fields(self, expert: int) -> tuple[bytes | int, ...]:
        """Returns the values that this expert's header must have, without the checksum."""
        if not isinstance(self.encoding, VQ):
            format_code = _MXFP4_FORMAT
        elif self.encoding.index_bits == 6:
            format_code = 8
        else:
            format_code = 4
        return (
            b"WEXP",
            self.layer,
            expert,
            format_code,
            self.codebook_base,
            0,
            self.stride // 4096,
            *self.offsets[:4],
        )

    def pack(self, expert: int, parts: list[np.ndarray]) -> bytes:
        """Serializes one expert as a padded record. `parts` are its arrays, in the order of `ExpertLayout.parts`."""
        body = b"".join(part.tobytes() for part in parts[0::2] + parts[1::2])
        return (HEADER.pack(*self.header_fields(expert), zlib.crc32(body)) + body).ljust(self.stride, b"\0")

    def probe(self, expert: int) -> None:
        self.check_header(expert, files.read(Extent(self.path, expert * self.stride, HEADER.size)))

    def check_header(self, expert: int, record: np.ndarray) -> int:
        """Raises if a record's header is not this expert's. Returns the checksum that the header states."""
        *found, checksum = HEADER.unpack_from(record.data)
        for field, value, wanted in zip(_FIELDS, found, self.header_fields(expert), strict=True):
            if value != wanted and (field, value, wanted) != ("format", 5, 4):  # VQ2R may have format 4 or 5.
                raise self._damaged(expert, f"has a wrong header: its {field} is {value!r}, not {wanted!r}")
        return checksum

    def check(self, expert: int, data: list[np.ndarray], checksum: bool) -> None:
        (record,) = data
        stated = self.check_header(expert, record)
        # Zeros in the last scales suggest an unfinished download, so the checksum is then always verified.
        blank = not record[self.offsets[-1] - 16 : self.offsets[-1]].any()
        if (checksum or blank) and zlib.crc32(record[HEADER.size : self.offsets[-1]].data) != stated:
            raise self._damaged(expert, "fails its checksum")
        if not isinstance(self.encoding, VQ):
            return
        entries = self.encoding.entries
        if entries < 1 << self.encoding.index_bits and record[HEADER.size : self.offsets[3]].max() >= entries:
            raise self._damaged(expert, f"has an index beyond its codebook's {entries} entries")

    def _damaged(self, expert: int, how: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path}: the record of expert {expert} of layer {self.layer} {how}. {files.REDOWNLOAD}"
        )
