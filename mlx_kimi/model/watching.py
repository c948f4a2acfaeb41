"""Watches a module's calls for a while, without changing its code. This is how hidden states are recorded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.nn as nn


@contextmanager
def watching(
    module: nn.Module, after_call: Callable[[Callable[[], Any], tuple[Any, ...], Any], None]
) -> Iterator[None]:
    """`after_call` gets a function that would repeat the call unwatched, the call's arguments, and its result."""
    original = type(module)

    class Watched(original):  # type: ignore[misc,valid-type]
        def __call__(self, *arguments: Any, **options: Any) -> Any:
            def call() -> Any:
                return original.__call__(self, *arguments, **options)

            result = call()
            after_call(call, arguments, result)
            return result

    try:
        object.__setattr__(module, "__class__", Watched)
        yield
    finally:
        object.__setattr__(module, "__class__", original)
