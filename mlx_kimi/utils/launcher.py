"""Detects what started this process, `mlx.launch` or `scripts/run`, without importing MLX."""

import os
import shlex


def launched_rank() -> int | None:
    """Returns the rank that `mlx.launch` or MPI gave this process, or None if it was started in another way."""
    rank = os.environ.get("MLX_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or ""
    return int(rank) if rank.isdecimal() else None


def command_line(arguments: str) -> str:
    """Returns a command of ours for the user to paste. After `scripts/run`, it is on no PATH but that script's."""
    runner = os.environ.get("MLX_KIMI_RUNNER")
    return f"{shlex.quote(runner)} mlx_kimi {arguments}" if runner else f"mlx_kimi {arguments}"
