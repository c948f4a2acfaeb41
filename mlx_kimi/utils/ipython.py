"""Whether IPython is running this, found without importing it."""

import sys
from typing import Any


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def cell_number() -> int | None:
    """None outside IPython."""
    return getattr(_shell(), "execution_count", None)
