"""mlx_kimi's folder in the user's cache directory. Its files may vanish at any time, and it may be read-only."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from mlx_kimi.utils.paths import expanded


def folder() -> Path:
    return expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mlx_kimi"


def write(path: Path, data: bytes) -> None:
    """Atomically writes `data` to `path`. A failure to write is ignored, since this is only a cache."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=path.name, dir=path.parent) as scratch:
            (Path(scratch) / path.name).write_bytes(data)
            (Path(scratch) / path.name).replace(path)


def write_json(path: Path, value: object) -> None:
    """Writes `value` to `path` as JSON, in the way of `write`."""
    write(path, json.dumps(value).encode())


def keep_newest(subfolder: Path, pattern: str, count: int) -> None:
    """Deletes the files in `subfolder` that match the glob `pattern`, but for the `count` most recently modified.

    The scratch folder that a killed `write` leaves counts as such a file. A failure to delete is ignored.
    """
    with contextlib.suppress(OSError):
        newest_first = sorted(subfolder.glob(f"{pattern}*"), key=lambda path: path.lstat().st_mtime_ns, reverse=True)
        for path in newest_first[count:]:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()
