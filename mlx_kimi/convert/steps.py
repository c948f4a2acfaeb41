"""A conversion is a list of steps. Each is done whole or not at all, and needs only its own shards."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlx_kimi.convert.calibration import Calibration
from mlx_kimi.convert.journal import Piece
from mlx_kimi.kernels import Kernels


@dataclass(frozen=True)
class Workshop:
    """What a step works with."""

    out: Path
    kernels: Kernels
    jobs: int
    calibration: Calibration
    advance: Callable[[int], None]  # by so many weights


@dataclass
class Step(ABC):
    name: str
    shards: list[str]
    size: int  # bytes that it writes
    weights: int

    @abstractmethod
    def run(self, shop: Workshop) -> tuple[list[Piece], float]:
        """What was written, and the relative error of its weights."""
