"""What differs under IPython or in a notebook. IPython itself is never imported."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def cell_number() -> int | None:
    """Returns the execution count of the running IPython cell, or None outside IPython."""
    return getattr(_shell(), "execution_count", None)


@contextmanager
def brief_interrupt(note: str = "Interrupted.") -> Iterator[None]:
    """Has IPython show an interrupt of this block as `note`, with no traceback. It still stops the cells after it."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt._render_traceback_ = functools.partial(list, [note])  # type: ignore[attr-defined]
        raise
