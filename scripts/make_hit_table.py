"""Writes hit_rates.json, the planner's table of expert cache hit rates by cache size, for K3 and Kimi-Linear.

python scripts/make_hit_table.py K3_TRACE KIMI_LINEAR_TRACE

A trace records which experts each token chose. The rates come from replaying the cache policy on those choices.
"""

import json
import sys
from pathlib import Path
from typing import Any

from mlx_kimi.memplan import hit_rates, traces

# K3's trace has only twelve tokens, which fill only a small cache. For larger caches we use these hit rates, keyed by
# cached experts per layer. A fork of the colibri engine measured them over 320 tokens, with an LRU cache per layer.
# On Kimi-Linear, our policy does no worse than such a cache.
K3_PUBLISHED = {48: 0.537, 64: 0.584, 80: 0.618, 97: 0.647, 120: 0.680, 160: 0.729, 200: 0.766}


def curve(trace: Path, experts: int, replayed: list[int], published: dict[int, float]) -> dict[str, Any]:
    """Returns one model's hit rate by cache size, from an empty cache up to one that holds all `experts` of each layer.

    The sizes in `replayed` are simulated on the trace, and `published` gives larger ones. Both count experts per layer.
    """
    routes = traces.read(trace)
    _, layers, top_k = routes.shape
    rates = {size: round(traces.warm_hit_rate(routes, experts, size * layers), 3) for size in replayed}
    points = {0: 0.0, **rates, **published, experts: 1.0}
    return {
        "shape": [layers, experts, top_k],
        "replayed_up_to": layers * (replayed[-1] if published else experts),
        "slots": [size * layers for size in points],
        "hit_rates": list(points.values()),
    }


def table(k3: Path, linear: Path) -> dict[str, Any]:
    """Returns the contents of hit_rates.json, given the traces of K3 and Kimi-Linear."""
    models = {
        "kimi-k3": curve(k3, 896, [1, 2, 4, 8, 12, 16, 24], K3_PUBLISHED),
        "kimi-linear": curve(linear, 256, [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128], {}),
    }
    return {"format_version": 1, "models": models}


if __name__ == "__main__":
    hit_rates.TABLE.write_text(json.dumps(table(*map(Path, sys.argv[1:3]))) + "\n")
