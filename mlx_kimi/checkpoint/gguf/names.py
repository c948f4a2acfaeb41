"""Which files make up a GGUF build, going by their names."""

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
    build: str
    kind: str  # "whole"; "split", a GGUF of its own; or "raw", a slice of one GGUF's bytes
    number: int
    count: int | None  # type: ignore[assignment]


def parse(name: str) -> Name | None:
    """None for any other file, such as those that macOS leaves on other systems' drives."""
    if PurePosixPath(name).name.startswith(".") or not (match := _NAME.fullmatch(name)):
        return None
    if part := match["part"]:
        number = int(part) if part.isdigit() else sum((ord(c) - 97) * 26**i for i, c in enumerate(part.lower()[::-1]))
        return Name(match["build"], "raw", number, int(match["parts"] or 0) or None)
    if match["split"]:
        return Name(match["build"], "split", int(match["split"]), int(match["splits"]))
    return Name(match["build"], "whole", 1, 1)


def is_projector(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower() and parse(name) is not None


def _is_importance_matrix(name: str) -> bool:
    """Builds that were made with one often say so too, beside their encoding."""
    name = PurePosixPath(name).name.lower()
    return "imatrix" in name and not re.search(r"q\d|fp4", name)


def builds(names: Iterable[str]) -> dict[str, list[str]]:
    """Each build's files, in order. Projectors and importance matrices belong to none."""
    found: dict[str, list[tuple[Name, str]]] = {}
    for name in names:
        if (own := parse(name)) and not is_projector(name) and not _is_importance_matrix(name):
            found.setdefault(own.build, []).append((own, name))
    return {build: [name for _, name in sorted(own)] for build, own in sorted(found.items())}


def choose_build(names: Iterable[str], build: str | None, repo: str) -> list[str]:
    """The files of one of a repository's builds, and all that belong to none."""
    names = list(names)
    found, wanted = builds(names), re.escape(build or "")
    if build is None and len(found) <= 1:
        return names
    for pattern in (rf"(^|/){wanted}(/|$)", rf"[-_.]{wanted}$", wanted) if build else ():
        if len(matching := [key for key in found if re.search(pattern, key, re.IGNORECASE)]) == 1:
            others = {name for key, own in found.items() if key != matching[0] for name in own}
            return [name for name in names if name not in others]
    if not found:
        raise InputError(f"{repo} has no GGUF builds. Leave out --build.")
    problem = f"no single build called {build!r}" if build else "several builds"
    raise InputError(f"{repo} has {problem}. Give --build with one of: {', '.join(found)}.")
