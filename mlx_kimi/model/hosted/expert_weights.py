"""Finds the weights with which one of mlx-lm's MoE modules sums its experts' outputs, whatever its code is.

The module's output is linear in those outputs. So it is called again with output k replaced by the k-th unit vector,
and the weights are then the first values of its result.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.experts import StreamedExperts
from mlx_kimi.model.watching import watching

_LENGTH = 2.0**40  # of those vectors: so large that whatever else the module adds is rounded away


@contextmanager
def reporting_weights(model: nn.Module) -> Iterator[None]:
    """Within this block, each layer's routed experts are told their weights."""
    with ExitStack() as stack:
        for module in model.modules():
            for name, child in module.items():
                if isinstance(child, StreamedExperts):
                    stack.enter_context(watching(module, partial(_report, module, name)))
        yield


def _report(module: nn.Module, name: str, call: Callable[[], Any], arguments: tuple[Any, ...], _: Any) -> None:
    experts = module[name]
    top_k = 0

    def unit_vectors(x: mx.array, routes: mx.array) -> mx.array:
        nonlocal top_k
        top_k = routes.shape[-1]
        vectors = mx.broadcast_to(_LENGTH * mx.eye(top_k, experts.width), (*routes.shape, experts.width))
        if any(kind.__module__.endswith("llama4") for kind in type(module).__mro__):
            # Llama 4 weights its one expert's input.
            vectors *= (mx.linalg.norm(x, axis=-1) / mx.linalg.norm(arguments[0], axis=-1))[..., None, None]
        return vectors

    try:
        module[name] = unit_vectors
        result = call()
    finally:
        module[name] = experts
    weights = result.reshape(-1, result.shape[-1])[:, :top_k].astype(mx.float32) / _LENGTH
    experts.on_weights(mx.where(mx.abs(weights) < 1e-9, 0, weights))  # Beside a weight of 0, nothing is rounded away.
