"""The routed experts, streamed from disk: the store reads them, the cache keeps them, and the layer multiplies them.

A *slot* is the memory for one cached expert. A layer's *routes* are the experts that it chose, [tokens, top_k].
"""

from mlx_kimi.experts.cache import ExpertCache
from mlx_kimi.experts.layer import RoutedBlock, StreamedExperts, await_routes, evaluate_router
from mlx_kimi.experts.stats import Stats
from mlx_kimi.experts.store import ExpertStore, slot_bytes

__all__ = [
    "ExpertCache",
    "ExpertStore",
    "RoutedBlock",
    "Stats",
    "StreamedExperts",
    "await_routes",
    "evaluate_router",
    "slot_bytes",
]
