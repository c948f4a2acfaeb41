"""Refusing work in a forked child. It has none of its parent's threads, so MLX would wait there for ever."""

import os

from mlx_kimi.errors import UnsupportedError

_first_pid: int | None = None


def is_forked() -> bool:
    """Whether this process was forked from one that had called `require_unforked`."""
    return _first_pid not in (None, os.getpid())


def require_unforked() -> None:
    """Call this before using MLX, or taking a lock that another thread may have held during a fork."""
    global _first_pid
    if is_forked():
        raise UnsupportedError(
            "This process was forked from one that had used mlx_kimi, and MLX does not work after a fork. Start it "
            'with multiprocessing.get_context("spawn") and load the model there, or use threads.'
        )
    _first_pid = os.getpid()
