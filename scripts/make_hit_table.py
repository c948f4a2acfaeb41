"""Writes the presets' hit rates, by replaying the cache policy on recorded routes.

python scripts/make_hit_table.py K3_TRACE KIMI_LINEAR_TRACE
"""

import json
import sys
from pathlib import Path
from typing import Any

from mlx_kimi.memplan import hit_rates, traces

# K3's trace has twelve tokens, which fill only a small cache. Beyond that, these are the rates that a fork of
# colibri measured for per-layer LRU over 320 tokens, by slots a layer. On Kimi-Linear our policy does no worse.
K3_PUBLISHED = {48: 0.537, 64: 0.584, 80: 0.618, 97: 0.647, 120: 0.680, 160: 0.729, 200: 0.766}


def curve(trace: Path, experts: int, replayed: list[int], published: dict[int, float]) -> dict[str, Any]:
    routes = traces.read(trace)
    _, layers, top_k = routes.shape
    rates = {each: round(traces.warm_hit_rate(routes, experts, each * layers), 3) for each in replayed}
    points = {0: 0.0, **rates, **published, experts: 1.0}
    return {
        "shape": [layers, experts, top_k],
        "replayed_up_to": layers * (replayed[-1] if published else experts),
        "slots": [each * layers for each in points],
        "hit_rates": list(points.values()),
    }


def table(k3: Path, linear: Path) -> dict[str, Any]:
    models = {
        "kimi-k3": curve(k3, 896, [1, 2, 4, 8, 12, 16, 24], K3_PUBLISHED),
        "kimi-linear": curve(linear, 256, [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128], {}),
    }
    return {"format_version": 1, "models": models}


if __name__ == "__main__":
    hit_rates.TABLE.write_text(json.dumps(table(*map(Path, sys.argv[1:3]))) + "\n")
