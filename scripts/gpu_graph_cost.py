"""Counts the dispatches and temporary arrays that MLX's Metal back end would make for a graph, for `gpu_census.py`."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

# Primitives whose output shares its input's memory. Views need no dispatch, but in-place updates do.
_VIEWS = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "View", "Slice", "Split", "Transpose"}
_VIEWS |= {"Broadcast", "StopGradient"}
_IN_PLACE = {"Scatter", "SliceUpdate"}
_NEED_CONTIGUOUS_INPUT = {"CustomKernel", "Reshape", "Flatten"}


class GraphCost(NamedTuple):
    dispatches: int
    temporary_bytes: int  # the total size of all arrays that the graph allocates
    peak_temporary_bytes: int  # the most of those bytes that are alive at once


def graph_cost(primitives: Sequence[dict[str, Any]], lasting: Sequence[str] = ()) -> GraphCost:
    """Returns the cost of running `primitives`, as `mx.export_function` reports them, in order.

    The arrays that `lasting` names stay alive to the end.
    """
    dispatches = 0
    base: dict[str, str] = {}  # for each view, the array that holds its memory
    strided: set[str] = set()  # views that are not contiguous, which a custom kernel or a reshape must first copy
    sizes: dict[str, int] = {}
    allocated_at: dict[str, int] = {}
    last_used_at: dict[str, int] = {}

    def allocate(name: str, shape: Sequence[int], dtype: mx.Dtype, step: int) -> None:
        sizes[name] = math.prod(shape) * dtype.size
        allocated_at[name] = last_used_at[name] = step

    for step, primitive in enumerate(primitives):
        name, inputs, outputs = primitive["name"], primitive["inputs"], primitive["outputs"]
        for key, shape, dtype in inputs:
            last_used_at[base.get(key, key)] = step
            if key in strided and name in _NEED_CONTIGUOUS_INPUT:
                dispatches += 1
                allocate(f"copy of {key} at {step}", shape, dtype, step)
        if name in _VIEWS | _IN_PLACE:
            source, source_shape, _ = inputs[0]
            for key, shape, _ in outputs:
                base[key] = base.get(source, source)
                if not is_contiguous(name, source_shape, shape) or (source in strided and name != "Reshape"):
                    strided.add(key)
            if name in _IN_PLACE:
                dispatches += 1
            continue
        dispatches += len(inputs) if name in ("Concatenate", "Pad") else 1
        for key, shape, dtype in outputs:
            allocate(key, shape, dtype, step)

    last_used_at |= {base.get(key, key): len(primitives) for key in lasting}
    changes = Counter[int]()  # the change in live bytes at each step
    for key, size in sizes.items():
        changes[allocated_at[key]] += size
        changes[last_used_at[key] + 1] -= size
    live_bytes = np.cumsum([changes[step] for step in sorted(changes)])
    return GraphCost(dispatches, sum(sizes.values()), int(live_bytes.max()))


def is_contiguous(name: str, before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether the view `name`, which takes a contiguous array from the shape `before` to `after`, is contiguous too."""
    if name in ("Slice", "Split"):
        first = next((axis for axis, size in enumerate(after) if size > 1), len(after))
        return tuple(after[first + 1 :]) == tuple(before[first + 1 :])
    if name in ("Transpose", "Broadcast"):
        return [size for size in before if size > 1] == [size for size in after if size > 1]
    return True
