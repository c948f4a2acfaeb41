"""The interface through which a layer reaches the experts on other Macs. `ranks/helpers.py` implements it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import mlx.core as mx
import numpy as np

from mlx_kimi.experts.stats import Stats

if TYPE_CHECKING:
    from mlx_kimi.experts.layer import StreamedExperts


class RemoteExperts(Protocol):
    """The experts that other machines hold, when a model is spread over several Macs."""

    stats: list[Stats]  # each other machine's counters

    def submit(
        self, layer: "StreamedExperts", x: mx.array, routes: np.ndarray, predicted: Sequence[int]
    ) -> Callable[[mx.array], mx.array]:
        """Starts computing a layer's remote experts. Returns a function that fills in their rows of the output."""

    def submit_sums(
        self, layer: "StreamedExperts", x: mx.array, routes: np.ndarray, weights: np.ndarray
    ) -> Callable[[mx.array], mx.array]:
        """Starts computing the weighted sums of a layer's remote experts. Returns a function that adds those."""

    def close(self) -> None:
        """Tells the other machines to stop."""
