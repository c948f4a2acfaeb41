"""Lets the sequences of a batch share the matrix products of one of mlx-lm's mixers.

A mixer runs for one sequence at a time, and would read all its weights again for each. Most of those weights are in the
projections of its input and in its output projection, which treat each token alone. So they run once for all the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.model.layers import Linear

_OUTPUT_NAMES = ("o_proj", "out_proj", "dense")


@dataclass
class SharedRows:
    """The input of a mixer that is running for several sequences, and what has been computed for all of it."""

    x: mx.array
    part: mx.array | None = None  # the very array that the mixer is now running on
    rows: slice = field(default_factory=lambda: slice(None))  # its place in `x`
    products: dict[int, mx.array] = field(default_factory=dict)  # by the `id` of their projection
    finish: Callable[[mx.array], mx.array] | None = None  # the output projection, if the mixer's outputs still need it


class Projection(Linear):
    """A linear layer inside a mixer. `shared` returns the `SharedRows` of a pass with several sequences, or None."""

    shared: Callable[[], SharedRows | None]
    is_output = False

    def __call__(self, x: mx.array) -> mx.array:
        shared = self.shared()
        if shared and self.is_output:
            shared.finish = super().__call__
            return x
        if shared and x is shared.part:
            if id(self) not in shared.products:
                shared.products[id(self)] = super().__call__(shared.x)
            return shared.products[id(self)][:, shared.rows]
        return super().__call__(x)


def output_projection_name(mixer: nn.Module, num_arguments: int) -> str | None:
    """Returns the name of the linear layer whose result one of mlx-lm's unchanged mixers returns as it is, if any."""
    name = next((name for name in _OUTPUT_NAMES if isinstance(mixer.get(name), nn.Linear)), None)
    if name is None:
        return None
    projection = mixer[name]
    result = mx.zeros((1, 1, len(projection.weight)))  # This graph is never evaluated.
    try:
        mixer[name] = lambda _: result
        return name if mixer(mx.zeros_like(result), *[None] * num_arguments) is result else None
    except (TypeError, ValueError, AttributeError, KeyError):  # The mixer cannot run without a cache.
        return None
    finally:
        mixer[name] = projection
