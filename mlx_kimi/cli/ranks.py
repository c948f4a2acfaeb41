"""Running a command on several Macs under `mlx.launch`. Rank 0 runs it, and the other ranks only serve experts."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_kimi.cli.common import flag_name
from mlx_kimi.errors import Error, RankError
from mlx_kimi.ranks.link import Answer, EndedError, Link, join

# These flags describe one machine, so they may differ between ranks. So may any flag whose value is a path.
_PER_MACHINE_FLAGS = (
    *("model", "mmproj", "mirror", "draft_model", "budget", "expert_cache", "backend", "io", "verify"),
    *("yes", "as_json", "host", "port", "api_key"),
)
GRACE_SECONDS = 5  # after a rank is lost, the command has this long to notice it and save its work


def join_ranks(flags: Mapping[str, Any], load_model: Callable[[], object]) -> None:
    """Checks that all ranks have the same flags. It returns only on rank 0, or on a single machine."""
    link = join()
    if link is None:
        return
    shared = {name: value for name, value in flags.items() if name not in _PER_MACHINE_FLAGS and not _has_path(value)}
    link.require_same({flag_name(name): value for name, value in shared.items()})
    if link.rank == 0:
        threading.Thread(target=_exit_when_a_rank_is_lost, args=(link,), daemon=True).start()
        return
    try:
        load_model()  # on this rank, loading serves experts until rank 0 ends
    except RankError:
        raise
    except Error as error:
        raise RankError(f"Rank {link.rank}: {error}") from error


def _has_path(value: object) -> bool:
    return any(isinstance(item, Path) for item in (value if isinstance(value, tuple) else [value]))


def _exit_when_a_rank_is_lost(link: Link) -> None:
    """Ends the process when another rank dies. A chat or a server that is waiting for its user would not notice."""
    try:
        with suppress(EndedError):
            link.wait(Answer())
    except RankError as error:
        time.sleep(GRACE_SECONDS)
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)
