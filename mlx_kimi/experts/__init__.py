"""Routed experts, streamed: the store reads them, the cache keeps them, and the layer multiplies them."""

from mlx_kimi.experts.cache import ExpertCache, Stats
from mlx_kimi.experts.layer import StreamedExperts, await_routes
from mlx_kimi.experts.store import ExpertStore, slot_bytes

__all__ = ["ExpertCache", "ExpertStore", "Stats", "StreamedExperts", "await_routes", "slot_bytes"]
