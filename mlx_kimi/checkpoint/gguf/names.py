"""Groups GGUF files into builds by their file names. A build is one quantization of a model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from mlx_kimi.errors import InputError

_NAME = re.compile(
    r"(?P<build>.*?)(?:-(?P<split>\d{5})-of-(?P<splits>\d{5}))?\.gguf"
    r"(?:[.-](?!(?:gz|xz|md|py|sh)$)(?:part|split)?[-_.]?(?P<part>\d+|[a-z]{1,2})(?:-?of-?(?P<parts>\d+))?)?",
    re.IGNORECASE,
)


class Name(NamedTuple):
    """The information in a GGUF file's name: which build the file belongs to, and which part of it the file is."""

    build: str  # the name without its part number and extension
    kind: str  # "whole" (a single file), "split" (a part with a GGUF header) or "raw" (a slice of one file's bytes)
    number: int  # this part's number
    # The number of parts, if the name states it.
    count: int | None  # type: ignore[assignment]


def parse(name: str) -> Name | None:
    """Parses a GGUF file's name. Returns None for other files, including the "._" files that macOS leaves on drives."""
    match = _NAME.fullmatch(name)
    if not match or PurePosixPath(name).name.startswith("."):
        return None
    if match["part"]:
        return Name(match["build"], "raw", _part_number(match["part"]), int(match["parts"] or 0) or None)
    if match["split"]:
        return Name(match["build"], "split", int(match["split"]), int(match["splits"]))
    return Name(match["build"], "whole", 1, 1)


def _part_number(suffix: str) -> int:
    """Converts a raw part's suffix to a number. Letters count as `split` writes them: "aa" is 0, "ab" is 1."""
    if suffix.isdigit():
        return int(suffix)
    number = 0
    for letter in suffix.lower():
        number = 26 * number + ord(letter) - ord("a")
    return number


def is_projector(name: str) -> bool:
    """Returns whether a file name is that of a vision projector ("mmproj") GGUF."""
    return "mmproj" in PurePosixPath(name).name.lower() and parse(name) is not None


def _is_importance_matrix(name: str) -> bool:
    """Returns whether a file name is that of an importance matrix (calibration data for quantization).

    A model's name often contains "imatrix" too, but then it also names an encoding, such as Q2.
    """
    name = PurePosixPath(name).name.lower()
    return "imatrix" in name and not re.search(r"q\d|fp4", name)


def builds(names: Iterable[str]) -> dict[str, list[str]]:
    """Returns each build's file names, in order. Vision projectors and importance matrices belong to no build."""
    found: dict[str, list[tuple[Name, str]]] = {}
    for name in names:
        parsed = parse(name)
        if parsed and not is_projector(name) and not _is_importance_matrix(name):
            found.setdefault(parsed.build, []).append((parsed, name))
    return {build: [name for _, name in sorted(parts)] for build, parts in sorted(found.items())}


def choose_build(names: Iterable[str], build: str | None, repo: str) -> list[str]:
    """Filters a repository's file names down to the build that matches `build`, plus the files of no build.

    `build` may be None if the repository has at most one build.
    """
    names = list(names)
    found = builds(names)
    if build is None and len(found) <= 1:
        return names
    if build:
        wanted = re.escape(build)
        # Try the strictest match first: a whole path component, then the end of a name, then any substring.
        for pattern in (rf"(^|/){wanted}(/|$)", rf"[-_.]{wanted}$", wanted):
            matching = [key for key in found if re.search(pattern, key, re.IGNORECASE)]
            if len(matching) == 1:
                others = {name for key, parts in found.items() if key != matching[0] for name in parts}
                return [name for name in names if name not in others]
    if not found:
        raise InputError(f"{repo} has no GGUF builds. Leave out the build.")
    problem = f"no single build called {build!r}" if build else "several builds"
    raise InputError(f"{repo} has {problem}. Write {repo}:BUILD, with one of: {', '.join(found)}.")
