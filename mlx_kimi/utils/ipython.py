"""Detects whether this process runs under IPython or in a notebook, without importing IPython."""

import sys
from typing import Any


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def cell_number() -> int | None:
    """Returns the execution count of the running IPython cell, or None outside IPython."""
    return getattr(_shell(), "execution_count", None)
