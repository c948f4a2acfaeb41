"""Holds the entries of a checkpoint's safetensors headers as rows of integers.

K3 has 497,220 entries. Making Python objects for each would take many seconds and hundreds of megabytes.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint.ranges import Extent

DTYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16, "U8": mx.uint8, "U32": mx.uint32}
# All fields but the offset are indices into the lists of a `TensorTable`.
ROW = np.dtype([("prefix", "<i4"), ("suffix", "<i4"), ("type", "<i4"), ("path", "<i4"), ("offset", "<i8")])
EXPERTS = ".experts."  # Names are cut after this, because few distinct strings come before it and few after it.
_NUMBERED = re.compile(r"(0|[1-9][0-9]{0,8})\.(.+)")  # the suffix of one expert's array, such as "895.w1.weight_scale"
ArrayType = tuple[str, tuple[int, ...]]  # a key of `DTYPES`, and a shape
T = TypeVar("T", bound=Hashable)


class Entry(NamedTuple):
    """One array as a safetensors header describes it."""

    dtype: mx.Dtype
    shape: tuple[int, ...]
    extent: Extent


def nbytes(array_type: ArrayType) -> int:
    dtype, shape = array_type
    return math.prod(shape) * DTYPES[dtype].size


def _entry(array_type: ArrayType, path: Path, offset: int) -> Entry:
    dtype, shape = array_type
    return Entry(DTYPES[dtype], shape, Extent(path, offset, nbytes(array_type)))


class Numbering(defaultdict[T, int]):
    """Gives each distinct value an index, starting from 0. As a list, it is those values in order."""

    def __init__(self) -> None:
        super().__init__(count().__next__)

    def indices(self, values: Iterable[T]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, values), np.int32)


class Header(NamedTuple):
    """The arrays of one shard."""

    path: Path
    names: list[str]
    types: list[ArrayType]
    type_indices: np.ndarray  # for each name, an index into `types`
    offsets: np.ndarray  # for each name, where its bytes start in the file

    def items(self) -> Iterator[tuple[str, Entry]]:
        """Yields the name and the entry of each array."""
        for name, index, offset in zip(self.names, self.type_indices.tolist(), self.offsets.tolist(), strict=True):
            yield name, _entry(self.types[index], self.path, offset)


@dataclass
class TensorTable:
    """The arrays of all shards, with a row for each, in the headers' order. No two have the same name."""

    prefixes: list[str]  # names up to and including their last `EXPERTS`, and "" for the names without one
    suffixes: list[str]  # the rest of those names
    types: list[ArrayType]
    paths: list[Path]
    rows: np.ndarray  # of dtype `ROW`

    @classmethod
    def from_headers(cls, headers: Iterable[Header]) -> "TensorTable":
        """Builds the table a shard at a time, so that only one header need be in memory."""
        prefixes, suffixes = Numbering[str](), Numbering[str]()
        types, paths = Numbering[ArrayType](), Numbering[Path]()
        blocks = [np.empty(0, ROW)]
        for header in headers:
            tails = [name.rpartition(EXPERTS)[2] for name in header.names]
            block = np.empty(len(tails), ROW)
            block["prefix"] = prefixes.indices(map(str.removesuffix, header.names, tails))
            block["suffix"] = suffixes.indices(tails)
            block["type"] = types.indices(header.types)[header.type_indices]
            block["path"] = paths[header.path]
            block["offset"] = header.offsets
            blocks.append(block)
        return cls(list(prefixes), list(suffixes), list(types), list(paths), np.concatenate(blocks))

    def entries(self, rows: np.ndarray) -> dict[str, Entry]:
        """Returns the entries of some of `self.rows`, by name."""
        return {
            self.prefixes[prefix] + self.suffixes[suffix]: _entry(self.types[array_type], self.paths[path], offset)
            for prefix, suffix, array_type, path, offset in rows.tolist()
        }

    def uniform_layers(self) -> dict[str, np.ndarray]:
        """Finds the layers whose experts, numbered from 0 without a gap, all have the same arrays of the same types.

        Returns each such layer's prefix, with its indices into `self.rows` as a matrix of the shape [expert, array].
        """
        matches = [_NUMBERED.fullmatch(suffix) for suffix in self.suffixes]
        expert_of_suffix = np.array([int(match[1]) if match else -1 for match in matches], np.int32)
        array_of_suffix = Numbering[str]().indices(match[2] if match else "" for match in matches)
        experts = expert_of_suffix[self.rows["suffix"]]
        arrays = array_of_suffix[self.rows["suffix"]]
        order = np.lexsort((arrays, experts, self.rows["prefix"]))
        order = order[experts[order] >= 0]
        bounds = np.searchsorted(self.rows["prefix"][order], np.arange(1, len(self.prefixes)))
        layers = {}
        for prefix, indices in zip(self.prefixes, np.split(order, bounds), strict=False):
            if not prefix or not len(indices):
                continue
            expert_count = int(experts[indices[-1]]) + 1
            # Names are distinct, so the count is right only if every expert has every array.
            if len(indices) == expert_count * np.count_nonzero(np.bincount(arrays[indices])):
                matrix = indices.reshape(expert_count, -1)
                types = self.rows["type"][matrix]
                if (types == types[0]).all():
                    layers[prefix] = matrix
        return layers
