"""The memory planner: from a model's footprint and a machine to a `Plan`, with no weights loaded.

The loader allocates what the plan says and nothing else. Start with `budget.py`, which divides the memory.
"""

from importlib import import_module
from typing import Any

# The names that users import from here, and where each is defined. They are imported at their first use, so that
# `--help` can read `options.py` without waiting for MLX. The last four are version 0.1's names.
_EXPORTS = {
    "Machine": "machine.Machine",
    "Options": "options.Options",
    "Plan": "plan.Plan",
    "Demands": "footprint.ModelFootprint",
    "Tower": "footprint.VisionFootprint",
    "Usage": "footprint.ActivationCosts",
    "Weight": "footprint.TrunkWeight",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _EXPORTS[name].split(".")
    return getattr(import_module(f"{__name__}.{module}"), attribute)
