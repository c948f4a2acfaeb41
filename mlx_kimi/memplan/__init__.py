"""From a model's shapes and a machine to a `Plan`, with no weights loaded. The loader allocates what it says."""

from mlx_kimi.memplan.footprint import ActivationCosts, ModelFootprint, TrunkWeight, VisionFootprint
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.options import Options
from mlx_kimi.memplan.plan import Plan

__all__ = ["ActivationCosts", "Machine", "ModelFootprint", "Options", "Plan", "TrunkWeight", "VisionFootprint"]
