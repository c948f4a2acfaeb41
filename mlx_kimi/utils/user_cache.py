"""The user's cache folder. What is in it may be deleted at any time, and it need not be writable."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from mlx_kimi.utils.paths import expanded


def folder() -> Path:
    return expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mlx_kimi"


def write_json(path: Path, value: object) -> None:
    """Whole or not at all."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (Path(scratch) / path.name).write_text(json.dumps(value), "utf-8")
            (Path(scratch) / path.name).replace(path)
