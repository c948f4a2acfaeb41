"""Expands `~` in the paths that users give."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """Returns `path` with `~` expanded. As in a shell, an unknown `~name` stays; `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
