"""Detects whether `mlx.launch` started this process, without importing MLX."""

import os


def launched_rank() -> int | None:
    """Returns the rank that `mlx.launch` or MPI gave this process, or None if it was started in another way."""
    rank = os.environ.get("MLX_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or ""
    return int(rank) if rank.isdecimal() else None
