"""Whether `mlx.launch` started this process, found without importing MLX."""

import os


def launched_rank() -> int | None:
    rank = os.environ.get("MLX_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or ""
    return int(rank) if rank.isdecimal() else None
