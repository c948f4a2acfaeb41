"""Reading a user's text file, however their editor saved it."""

import codecs
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_kimi.errors import InputError
from mlx_kimi.utils.launcher import launched_rank
from mlx_kimi.utils.paths import expanded

LARGEST = 2**28
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),  # first, since one of these starts with UTF-16's
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every kind of line end becomes \\n. "-" is standard input."""
    name = "Standard input" if str(path) == "-" else str(path)
    if str(path) == "-" and launched_rank() is not None:
        raise InputError("Under mlx.launch, standard input never ends. Give --prompt, or a file.")
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(LARGEST + 1)
        else:
            with expanded(path).open("rb") as file:
                data = file.read(LARGEST + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > LARGEST:
        raise InputError(f"{name} is larger than the limit of {LARGEST:,} bytes. Give a part of it.")
    try:
        text = data.decode(next((encoding for marks, encoding in _MARKS if data.startswith(marks)), "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 or UTF-16 text (see byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{name} holds zero bytes: it is not text, or is UTF-16 without a mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """For libraries that fail on a byte-order mark: the folder, or a stand-in whose text files have none."""

    def marked(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))

    paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if not (changed := {p for p in paths if p.suffix in (".json", ".jinja", ".txt") and p.is_file() and marked(p)}):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in paths:
            own = Path(scratch, path.name)
            own.write_text(read_text(path), "utf-8") if path in changed else own.symlink_to(path.absolute())
        yield Path(scratch)
