"""A command under `mlx.launch`. Rank 0 runs it, and the others only load the model, which serves their experts."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_kimi.errors import Error, RankError
from mlx_kimi.ranks.link import Answer, EndedError, Link, join

_OF_ONE_MACHINE = "model mmproj mirror draft_model budget expert_cache backend io verify yes as_json host port api_key"
_GRACE = 5  # seconds in which the command can notice a lost rank itself, and save its work


def take_part(flags: Mapping[str, Any], load: Callable[[], object]) -> None:
    """Returns on rank 0 alone."""
    if (link := join()) is None:
        return
    shared = {
        name: value for name, value in flags.items() if name not in _OF_ONE_MACHINE.split() and not _is_path(value)
    }
    link.require_same({f"--{name.replace('_', '-')}": value for name, value in shared.items()})
    if link.rank == 0:
        threading.Thread(target=_end_with_the_others, args=(link,), daemon=True).start()
        return
    try:
        load()
    except RankError:
        raise
    except Error as error:
        raise RankError(f"Rank {link.rank}: {error}") from error


def _is_path(value: object) -> bool:
    return any(isinstance(own, Path) for own in (value if isinstance(value, tuple) else [value]))


def _end_with_the_others(link: Link) -> None:
    """A chat or a server may be waiting for its user."""
    try:
        with suppress(EndedError):
            link.wait(Answer())
    except RankError as error:
        time.sleep(_GRACE)
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)
