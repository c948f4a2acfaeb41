"""Reads a user's text file, whichever Unicode encoding and line endings their editor saved it with."""

import codecs
import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from mlx_kimi.errors import InputError
from mlx_kimi.utils.launcher import launched_rank
from mlx_kimi.utils.paths import expanded

MAX_TEXT_BYTES = 2**28
MAX_CHARACTERS_PER_TOKEN = 64  # text that is longer than this times the context is refused without being tokenized
_BLOCK_BYTES = 2**20
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),  # first, since UTF-32 LE's mark starts like UTF-16 LE's
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: Path, max_characters: int = MAX_TEXT_BYTES) -> str:
    """Returns a file's text with every line ending turned into \\n. The path "-" means standard input.

    The file may be UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Past `max_characters` it is not read.
    """
    blocks = []
    for block in _blocks(path):
        blocks.append(block[:max_characters])
        max_characters -= len(block)
        if max_characters <= 0:
            break
    return "".join(blocks)


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines of the text that `read_text` would return, without their endings, and without holding it all."""
    unfinished: list[str] = []
    for block in _blocks(path):
        *ends, start = block.split("\n")
        for end in ends:
            yield "".join([*unfinished, end])
            unfinished = []
        unfinished.append(start)
    yield "".join(unfinished)


def _blocks(path: Path) -> Iterator[str]:
    name = "Standard input" if str(path) == "-" else str(path)
    if str(path) == "-" and launched_rank() is not None:
        raise InputError("Under mlx.launch, standard input never ends. Give --prompt, or a file.")
    size = 0
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else expanded(path).open("rb") as file:
            data = file.read(_BLOCK_BYTES)
            encoding = next((encoding for marks, encoding in _BYTE_ORDER_MARKS if data.startswith(marks)), "utf-8-sig")
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            while True:
                size += len(data)
                if size > MAX_TEXT_BYTES:
                    raise InputError(f"{name} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Give a part of it.")
                is_last = len(data) < _BLOCK_BYTES
                if "\0" in (text := decoder.decode(data, is_last)):
                    raise InputError(
                        f"{name} holds zero bytes: it is not text, or is UTF-16 without a mark. Save it as UTF-8."
                    )
                yield text
                if is_last:
                    return
                data = file.read(_BLOCK_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {'standard input' if str(path) == '-' else path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        position = size - len(error.object) + error.start
        raise InputError(f"{name} is not UTF-8 or UTF-16 text (see byte {position}). Save it as UTF-8.") from error


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """Yields a version of `folder` whose text files have no byte-order mark, for libraries that fail on one.

    That is the folder itself if no file has a mark, and otherwise a temporary folder of UTF-8 copies and symlinks.
    """
    paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    to_convert = set(filter(_is_text_with_byte_order_mark, paths))
    if not to_convert:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in paths:
            stand_in = Path(scratch, path.name)
            if path in to_convert:
                stand_in.write_text(read_text(path), "utf-8")
            else:
                stand_in.symlink_to(path.absolute())
        yield Path(scratch)


def _is_text_with_byte_order_mark(path: Path) -> bool:
    if path.suffix not in (".json", ".jinja", ".txt") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
