"""A fast path for safetensors headers that are valid and laid out as the safetensors package writes them.

It makes a few strings for each array, where a JSON parser makes a dict and two lists, and checks all offsets at once.
It never reports a fault. `shards.parse_header` defines what is valid, and parses every header that is declined here.
"""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.tensor_table import DTYPES, ArrayType, Header, Numbering, nbytes

METADATA = "__metadata__"  # the one key of a header that is not an array
_POSITIVE = "[1-9][0-9]{0,17}"  # at most 18 digits, which fit in 64 bits
_ARRAY = re.compile(
    r'"([a-zA-Z0-9_./-]+)": ?\{'  # the name
    r'"dtype": ?"([^\]]{0,200})\], ?'  # the dtype and the shape, of which `_TYPE` checks each distinct text
    rf'"data_offsets": ?\[((?:{_POSITIVE}|0), ?{_POSITIVE})\]\}}'
)
_TYPE = re.compile(rf'({"|".join(DTYPES)})", ?"shape": ?\[({_POSITIVE}(?:, ?{_POSITIVE}){{0,7}})?')


def scan(path: Path, text: bytes, size: int) -> Header | None:
    """Returns the header whose JSON is `text`, for a file of `size` bytes, or None if it is unusual or faulty."""
    with suppress(ValueError, OverflowError):
        files.require_few_values(text)
        pieces = _ARRAY.split(text.decode("ascii"))
        names = pieces[1::4]
        if not names or not _is_whole_header(pieces[::4], names):
            return None
        type_texts = Numbering[str]()
        type_indices = type_texts.indices(pieces[2::4])
        types = [_parse_type(type_text) for type_text in type_texts]
        sizes = np.array([nbytes(array_type) for array_type in types], np.int64)[type_indices]
        starts, ends = 8 + len(text) + np.fromstring(",".join(pieces[3::4]), np.int64, sep=",").reshape(-1, 2).T
        files.require_no_overlap(starts, ends)
        if np.array_equal(ends - starts, sizes) and ends.max() <= size:
            return Header(path, names, types, type_indices, starts)
    return None


def _is_whole_header(gaps: list[str], names: list[str]) -> bool:
    """Returns whether the arrays are all of a JSON object but for leading metadata. `gaps` is the text around them."""
    before, *between, after = gaps
    distinct = set(names)
    if len(distinct) < len(names) or METADATA in distinct or not set(between) <= {",", ", "} or after.strip(" ") != "}":
        return False
    keys = list(files.parse_json(f'{before}"{names[0]}":0}}'.encode()))
    return keys in ([names[0]], [METADATA, names[0]])


def _parse_type(text: str) -> ArrayType:
    if not (match := _TYPE.fullmatch(text)):
        raise ValueError(f"{text} is not a dtype and a shape")
    return match[1], tuple(map(int, match[2].split(","))) if match[2] else ()
