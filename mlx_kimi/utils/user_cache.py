"""mlx_kimi's folder in the user's cache directory. Its files may vanish at any time, and it may be read-only."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from mlx_kimi.utils.paths import expanded


def folder() -> Path:
    return expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mlx_kimi"


def write_json(path: Path, value: object) -> None:
    """Atomically writes `value` to `path` as JSON. A failure to write is ignored, since this is only a cache."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (Path(scratch) / path.name).write_text(json.dumps(value), "utf-8")
            (Path(scratch) / path.name).replace(path)
