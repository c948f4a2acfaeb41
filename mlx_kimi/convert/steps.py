"""The steps that a conversion is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlx_kimi.convert.calibration import Calibration
from mlx_kimi.convert.journal import Piece
from mlx_kimi.kernels import Kernels


@dataclass(frozen=True)
class StepContext:
    """The resources that all the steps of a conversion share."""

    out: Path
    kernels: Kernels
    jobs: int  # the number of worker threads
    calibration: Calibration
    advance: Callable[[int], None]  # moves the progress bar on by a number of converted weights


@dataclass
class Step(ABC):
    """A unit of conversion that reads only the shards it lists. An interrupted step is redone from its start."""

    name: str
    shards: list[str]  # the source files that the step reads, sorted by name
    size: int  # the number of bytes that the step writes
    weight_count: int  # the number of weights that the step converts

    @abstractmethod
    def run(self, context: StepContext) -> tuple[list[Piece], float]:
        """Write the step's output. Returns the byte ranges written, and the relative error of their weights."""
